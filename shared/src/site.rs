//! Names for activations. One name serves flags, study files, file names and requests.

use std::{fmt, num::NonZeroUsize, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use strum::{Display, EnumIter, EnumString, IntoEnumIterator};

/// One of a model's loops, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Loop(NonZeroUsize);

impl Loop {
    pub fn from_index(index: usize) -> Self {
        Self(NonZeroUsize::MIN.saturating_add(index))
    }

    /// Where this loop stands along an array's loop axis.
    pub fn index(self) -> usize {
        self.0.get() - 1
    }
}

impl fmt::Display for Loop {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An activation inside a layer, in the order of computation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumIter, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Part {
    /// The layer's input.
    Resid,
    #[strum(serialize = "input_layernorm")]
    AttnInNorm,
    Q,
    K,
    V,
    QRope,
    KRope,
    AttnProbs,
    AttnHeads,
    AttnOut,
    #[strum(serialize = "input_layernorm_2")]
    AttnOutNorm,
    ResidMid,
    #[strum(serialize = "post_attention_layernorm")]
    MlpInNorm,
    Gate,
    Up,
    Act,
    MlpOut,
    #[strum(serialize = "post_attention_layernorm_2")]
    MlpOutNorm,
}

impl Part {
    pub fn at(self, layer: usize) -> Point {
        Point::Layer(self, layer)
    }
}

/// A place in the forward pass, whichever loop is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Point {
    /// A part of a layer, counted from 0.
    Layer(Part, usize),
    /// The state that feeds the next loop or the coda.
    LoopOut,
    /// Ouro's exit gate, before the sigmoid.
    ExitGate,
    /// What the model would predict if it left after this loop.
    Logits,
}

impl Point {
    pub fn layer(self) -> Option<usize> {
        if let Self::Layer(_, layer) = self { Some(layer) } else { None }
    }

    /// Whether nothing downstream would see a change made here.
    pub fn is_read_only(self) -> bool {
        use Part::{AttnProbs, KRope, QRope};
        matches!(self, Self::ExitGate | Self::Logits | Self::Layer(QRope | KRope | AttnProbs, _))
    }
}

/// A point in every loop (`resid.12`) or in one (`resid.12@2`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, SerializeDisplay, DeserializeFromStr)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(with = "String"))]
pub struct Site {
    pub point: Point,
    pub only: Option<Loop>,
}

impl From<Point> for Site {
    fn from(point: Point) -> Self {
        Self { point, only: None }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("`{site}` {problem}")]
pub struct SiteError {
    site: String,
    problem: String,
}

impl SiteError {
    pub fn new(site: impl ToString, problem: impl ToString) -> Self {
        Self { site: site.to_string(), problem: problem.to_string() }
    }
}

impl FromStr for Site {
    type Err = SiteError;

    fn from_str(text: &str) -> Result<Self, SiteError> {
        let wrong = |problem: &str| SiteError::new(text, problem);
        let (point, only) = text.split_once('@').map_or((text, None), |(p, l)| (p, Some(l)));
        let only = only.map(|number| number.parse().map(Loop)).transpose();
        let only = only.map_err(|_| wrong("needs a loop after the @, counted from 1"))?;
        let point = match point {
            "loop_out" => Point::LoopOut,
            "exit_gate" => Point::ExitGate,
            "logits" => Point::Logits,
            _ => {
                let (name, layer) = point.split_once('.').unwrap_or((point, ""));
                let part: Part = name.parse().map_err(|_| {
                    let names = Part::iter().map(|part| part.to_string()).collect::<Vec<_>>();
                    wrong(&format!(
                        "is not a site. Use loop_out, exit_gate, logits, or NAME.LAYER with one of: {}",
                        names.join(", ")
                    ))
                })?;
                let layer = layer.parse();
                part.at(layer.map_err(|_| wrong(&format!("needs a layer, as in {name}.0")))?)
            }
        };
        Ok(Self { point, only })
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.point {
            Point::Layer(part, layer) => write!(f, "{part}.{layer}")?,
            Point::LoopOut => f.write_str("loop_out")?,
            Point::ExitGate => f.write_str("exit_gate")?,
            Point::Logits => f.write_str("logits")?,
        }
        self.only.map_or(Ok(()), |only| write!(f, "@{only}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn every_name_reads_back() {
        let in_layers = Part::iter().map(|part| part.at(7));
        for point in in_layers.chain([Point::LoopOut, Point::ExitGate, Point::Logits]) {
            for only in [None, Some(Loop::from_index(2))] {
                let site = Site { point, only };
                assert_eq!(site.to_string().parse::<Site>().unwrap(), site);
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn any_text_is_a_site_that_reads_back_or_is_refused_by_name(text in "(q|resid|logits|é)?[.@0-9+-]{0,24}") {
            match text.parse::<Site>() {
                Ok(site) => prop_assert_eq!(site.to_string().parse::<Site>().unwrap(), site),
                Err(error) => prop_assert!(error.to_string().contains(&text)),
            }
        }
    }

    #[test]
    fn loops_count_from_one() {
        assert_eq!("q.0@1".parse::<Site>().unwrap().only.unwrap().index(), 0);
        assert!("q.0@0".parse::<Site>().unwrap_err().to_string().contains("counted from 1"));
    }
}
