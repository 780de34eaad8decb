//! The steering vector that the link asks for.

use std::sync::Arc;

use shared::{
    npy::Array,
    request::{Change, Edit, Spans},
    results::steering::{ConceptVectors, vector_path},
    site::{Loop, Part, Site},
    vector,
};

use crate::{link::Link, source::Source};

pub const ALPHA: f64 = 0.2;

pub fn name(concept: &ConceptVectors, depth: usize) -> String {
    format!("{} at resid.{depth}", concept.concept)
}

/// One of the run's vectors, as the link asks for it.
pub struct Push {
    concept: String,
    depth: usize,
    /// Per loop.
    lengths: Vec<f64>,
    into: Option<usize>,
}

impl Push {
    pub fn of(link: Link, concepts: Arc<Vec<ConceptVectors>>) -> Option<Self> {
        let (wanted, alpha) =
            (link.value::<String>("vector"), link.value("alpha").unwrap_or(ALPHA));
        let mut all = concepts
            .iter()
            .flat_map(|concept| concept.depths.iter().map(move |vectors| (concept, vectors)));
        let (concept, vectors) = all.find(|(concept, vectors)| {
            wanted.as_ref().is_none_or(|wanted| *wanted == name(concept, vectors.depth))
        })?;
        Some(Self {
            concept: concept.concept.clone(),
            depth: vectors.depth,
            lengths: vectors.state_norms.iter().map(|norm| alpha * norm).collect(),
            into: link.value("into"),
        })
    }

    /// A loop past those that the run had takes the last one's vector.
    pub async fn edits(&self, run: &Source, loops: usize) -> Result<Vec<Edit>, String> {
        let mut edits = Vec::new();
        for index in self.into.map_or(0..loops, |only| only.saturating_sub(1)..only) {
            let (site, own) = (
                |index| Site {
                    point: Part::Resid.at(self.depth),
                    only: Some(Loop::from_index(index)),
                },
                index.min(self.lengths.len() - 1),
            );
            let file = run.bytes(&vector_path(&self.concept, site(own))).await?;
            let direction: Vec<_> = Array::parse(&file)
                .map_err(|error| error.to_string())?
                .values()
                .map(|x| x as f32)
                .collect();
            edits.push(Edit {
                site: site(index),
                positions: Spans::all(),
                change: Change::Add(vector::with_norm(&direction, self.lengths[own] as f32)),
            });
        }
        Ok(edits)
    }
}
