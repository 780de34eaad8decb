//! What it costs to keep activations: four growing sets of sites.

use serde::{Deserialize, Serialize};

use crate::{
    geometry::Geometry,
    site::{Part, Site},
    study::{Store, Tier},
};

/// Each part, the first tier that has it, and whether the original study's table counts it.
const PARTS: [(Part, Tier, bool); 12] = [
    (Part::Resid, Tier::A, true),
    (Part::Q, Tier::B, false),
    (Part::K, Tier::B, true),
    (Part::V, Tier::B, true),
    (Part::AttnOut, Tier::B, true),
    (Part::Gate, Tier::C, true),
    (Part::Up, Tier::C, true),
    (Part::Act, Tier::C, true),
    (Part::AttnInNorm, Tier::D, true),
    (Part::MlpInNorm, Tier::D, true),
    (Part::AttnOutNorm, Tier::D, false),
    (Part::MlpOutNorm, Tier::D, false),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TierBudget {
    pub name: Tier,
    pub holds: String,
    pub bytes_per_token: u64,
    pub bytes: u64,
    /// As mild-rgb's study of Ouro counts it: without q, and with two norms per layer.
    pub original_bytes_per_token: u64,
    pub original_bytes: u64,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::A, Self::B, Self::C, Self::D];

    pub fn sites(self, model: &Geometry) -> Vec<Site> {
        self.counted_sites(model).map(|(site, _)| site).collect()
    }

    pub fn budget(self, model: &Geometry, tokens: u64, store: Store) -> TierBudget {
        let bytes = |(site, _): (Site, bool)| model.stored_bytes(site, store) as u64;
        let bytes_per_token = self.counted_sites(model).map(bytes).sum();
        let original_bytes_per_token =
            self.counted_sites(model).filter(|(_, counted)| *counted).map(bytes).sum();
        let holds = match self {
            Self::A => "each layer's output",
            Self::B => "+ q, k, v and attention's output",
            Self::C => "+ the MLP's gate, up and activation",
            Self::D => "+ the output of each norm in a layer",
        };
        TierBudget {
            name: self,
            holds: holds.into(),
            bytes_per_token,
            bytes: tokens.saturating_mul(bytes_per_token),
            original_bytes_per_token,
            original_bytes: tokens.saturating_mul(original_bytes_per_token),
        }
    }

    fn counted_sites(self, model: &Geometry) -> impl Iterator<Item = (Site, bool)> {
        let parts = PARTS.into_iter().filter(move |(_, tier, _)| *tier <= self);
        let sites = parts.flat_map(|(part, _, counted)| {
            // A layer's output is the next one's `resid`.
            (0..model.layers).map(move |layer| {
                (part.at(layer + usize::from(part == Part::Resid)).into(), counted)
            })
        });
        sites.filter(|&(site, _)| model.check(site).is_ok())
    }
}

/// A size in the largest binary unit that it fills.
pub fn size_text(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1024);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    format!("{:.*} {unit}", usize::from(power > 0), bytes as f64 / 1024f64.powi(power as i32))
}
