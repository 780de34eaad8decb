//! The edits of one cell of a patching map.

use shared::{
    request::{Change, Edit},
    site::Site,
    study::Grain,
    vector,
};

/// A site in one loop, with its values by position.
pub struct Patch<'a> {
    pub site: Site,
    pub before: &'a [Vec<f32>],
    /// The last also stands for every position after it.
    pub donated: &'a [Vec<f32>],
    pub head_dim: usize,
}

impl Patch<'_> {
    /// Given a seed and a purpose, each position instead moves as far in a random direction.
    pub fn edits(&self, by: Grain, column: usize, random: Option<(u64, [usize; 4])>) -> Vec<Edit> {
        let (all, width) = (0..self.before.len(), 0..self.before[0].len());
        let (positions, columns) = match by {
            Grain::Layer => (all, width),
            Grain::Position => (column..column + 1, width),
            Grain::Head => (all, column * self.head_dim..(column + 1) * self.head_dim),
        };
        let edit = |position: usize| {
            let mut value = self.before[position].clone();
            let (own, new) = (
                &mut value[columns.clone()],
                &self.donated[position.min(self.donated.len() - 1)][columns.clone()],
            );
            match random {
                _ if own == new => return None,
                None => own.copy_from_slice(new),
                Some((seed, purpose)) => {
                    let direction =
                        vector::random(own.len(), seed, &[&purpose[..], &[position]].concat());
                    vector::add(
                        own,
                        vector::distance(own, new),
                        &vector::with_norm(&direction, 1.0),
                    );
                }
            }
            Some(Edit {
                site: self.site,
                positions: (position..position + 1).into(),
                change: Change::Replace(value),
            })
        };
        positions.filter_map(edit).collect()
    }
}
