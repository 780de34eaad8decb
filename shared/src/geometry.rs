//! The shape of a looped model, and which sites it has.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    site::{Loop, Part, Point, Site, SiteError},
    study::Store,
};

/// The most loops that a model may run.
pub const MAX_LOOPS: usize = 64;

/// A model is a prelude, then a core that runs once per loop, then a coda.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Prelude,
    Core,
    Coda,
}

impl Section {
    pub const ALL: [Self; 3] = [Self::Prelude, Self::Core, Self::Coda];
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "name", rename_all = "snake_case")]
pub enum Family {
    /// Four norms per layer; the final norm and an exit gate follow each loop.
    Ouro,
    /// Two norms per layer; a loop moves the state by `step` (default 1/loops) of its change.
    Llama { step: Option<f32> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Geometry {
    pub family: Family,
    pub layers: usize,
    pub core: Range<usize>,
    pub loops: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    /// The most tokens in one sequence.
    pub context: usize,
}

impl Geometry {
    pub fn is_ouro(&self) -> bool {
        self.family == Family::Ouro
    }

    /// The share of a loop's change that is kept.
    pub fn step(&self) -> f32 {
        match self.family {
            Family::Ouro => 1.0,
            Family::Llama { step } => step.unwrap_or(1.0 / self.loops as f32),
        }
    }

    /// How the model loops, in a few words.
    pub fn describe(&self) -> String {
        let Self { layers, core, loops, .. } = self;
        match self.family {
            _ if *loops == 1 && self.step() == 1.0 => format!("{layers} layers, run once"),
            Family::Ouro => format!("{layers} layers, looped {loops} times"),
            Family::Llama { .. } => format!(
                "layers {core:?} of {layers} replayed {loops} times with step {}",
                self.step()
            ),
        }
    }

    /// The K of the `resid.K` that is this many quarters of the way through the core.
    pub fn quarter(&self, quarters: usize) -> usize {
        self.core.start + (quarters * self.core.len() + 2) / 4
    }

    pub fn each_loop(&self) -> impl Iterator<Item = Loop> + use<> {
        (0..self.loops).map(Loop::from_index)
    }

    pub fn last_loop(&self) -> Loop {
        Loop::from_index(self.loops - 1)
    }

    pub fn layers_of(&self, section: Section) -> Range<usize> {
        match section {
            Section::Prelude => 0..self.core.start,
            Section::Core => self.core.clone(),
            Section::Coda => self.core.end..self.layers,
        }
    }

    /// The section that computes a point. The core owns both its input and its output.
    pub fn section_of(&self, point: Point) -> Section {
        match point {
            Point::Logits => Section::Coda,
            Point::LoopOut | Point::ExitGate => Section::Core,
            Point::Layer(Part::Resid, layer) if layer == self.core.end => Section::Core,
            Point::Layer(_, layer) if layer < self.core.start => Section::Prelude,
            Point::Layer(_, layer) if layer < self.core.end => Section::Core,
            Point::Layer(..) => Section::Coda,
        }
    }

    /// Whether a point has a value in each loop, rather than one in all.
    pub fn is_looped(&self, point: Point) -> bool {
        point == Point::Logits || self.section_of(point) == Section::Core
    }

    /// The loop and layer in which a site is first computed. These sort in the order of computation.
    pub fn depth_of(&self, site: Site) -> (Loop, usize) {
        let is_late = self.section_of(site.point) == Section::Coda && !self.is_looped(site.point);
        let first = if is_late { self.last_loop() } else { Loop::from_index(0) };
        (site.only.unwrap_or(first), site.point.layer().unwrap_or(self.layers))
    }

    /// The length of a site's loop axis.
    pub fn entries(&self, site: Site) -> usize {
        if site.only.is_none() && self.is_looped(site.point) { self.loops } else { 1 }
    }

    /// Values per token and loop. `attn_probs` has this many for each token attended to.
    pub fn width(&self, point: Point) -> usize {
        use Part::*;
        match point {
            Point::Layer(Q | QRope | AttnHeads, _) => self.heads * self.head_dim,
            Point::Layer(K | KRope | V, _) => self.kv_heads * self.head_dim,
            Point::Layer(Gate | Up | Act, _) => self.intermediate,
            Point::Layer(AttnProbs, _) => self.heads,
            Point::Layer(..) | Point::LoopOut => self.hidden,
            Point::ExitGate => 1,
            Point::Logits => self.vocab,
        }
    }

    /// The bytes of one token in a site's array.
    pub fn stored_bytes(&self, site: Site, store: Store) -> usize {
        self.entries(site) * self.width(site.point) * if store == Store::F16 { 2 } else { 4 }
    }

    /// Refuses a site that this model does not have.
    pub fn check(&self, site: Site) -> Result<(), SiteError> {
        let problem = match (site.point, site.only) {
            (Point::Layer(part, layer), _) if layer >= self.layer_count(part) => {
                format!("is past the end: the last is {part}.{}", self.layer_count(part) - 1)
            }
            (Point::ExitGate | Point::Layer(Part::AttnOutNorm | Part::MlpOutNorm, _), _)
                if !self.is_ouro() =>
            {
                "exists only in Ouro".into()
            }
            (point, Some(_)) if !self.is_looped(point) => {
                format!("names a loop, but only layers {:?} are looped", self.core)
            }
            (_, Some(only)) if only.index() >= self.loops => {
                format!("names loop {only}, but the model runs {}", self.loops)
            }
            _ => return Ok(()),
        };
        Err(SiteError::new(site, problem))
    }

    /// The sites that some names stand for, once each. `*` is every layer.
    pub fn expand(&self, names: &[String]) -> Result<Vec<Site>, SiteError> {
        let mut sites = Vec::new();
        for name in names {
            let first: Site = name.trim().replace(".*", ".0").parse()?;
            let mut named = vec![first];
            if let (true, Point::Layer(part, _)) = (name.contains(".*"), first.point) {
                let points = (0..self.layer_count(part)).map(|layer| part.at(layer));
                let points = points.filter(|&point| first.only.is_none() || self.is_looped(point));
                named = points.map(|point| Site { point, ..first }).collect();
            }
            for site in named {
                self.check(site)?;
                if !sites.contains(&site) {
                    sites.push(site);
                }
            }
        }
        Ok(sites)
    }

    /// `resid` also follows the last layer.
    fn layer_count(&self, part: Part) -> usize {
        self.layers + usize::from(part == Part::Resid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replayed() -> Geometry {
        Geometry {
            family: Family::Llama { step: None },
            layers: 6,
            core: 2..4,
            loops: 3,
            hidden: 8,
            intermediate: 16,
            heads: 2,
            kv_heads: 1,
            head_dim: 4,
            vocab: 32,
            context: 64,
        }
    }

    #[test]
    fn only_the_core_has_an_entry_per_loop() {
        let model = replayed();
        let entries = |name: &str| -> Vec<_> {
            model.expand(&[name.into()]).unwrap().into_iter().map(|s| model.entries(s)).collect()
        };
        assert_eq!(entries("resid.*"), [1, 1, 3, 3, 3, 1, 1]);
        assert_eq!(entries("q.*"), [1, 1, 3, 3, 1, 1]);
        assert_eq!(entries("q.*@2"), [1, 1]);
    }

    #[test]
    fn missing_sites_are_refused() {
        for name in ["resid.7", "q.6", "q.0@1", "q.2@4", "exit_gate", "input_layernorm_2.2"] {
            let error = replayed().expand(&[name.into()]).unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
        }
    }
}
