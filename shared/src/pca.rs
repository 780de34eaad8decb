//! The first two principal components, by power iteration.

use crate::{probe::Table, vector};

/// Bounds the multiplications for a component, so that only a small table gets many iterations.
const WORK: usize = 1 << 24;

/// Each row's coordinates along them.
pub fn project(Table { width, mut values }: Table) -> Vec<[f32; 2]> {
    let mut mean = vec![0.0; width];
    let count = (values.len() / width) as f32;
    values.chunks(width).for_each(|row| vector::add(&mut mean, 1.0 / count, row));
    values.chunks_mut(width).for_each(|row| vector::add(row, -1.0, &mean));
    let mut points = vec![[0.0; 2]; values.len() / width];
    for component in 0..2 {
        let mut direction = vector::random(width, 0, &[component]);
        for _ in 0..(WORK / values.len().max(1)).clamp(24, 400) {
            let mut next = vec![0.0; width];
            values
                .chunks(width)
                .for_each(|row| vector::add(&mut next, vector::dot(row, &direction), row));
            let before = std::mem::replace(&mut direction, vector::with_norm(&next, 1.0));
            if vector::distance(&before, &direction) < 1e-5 {
                break;
            }
        }
        for (row, point) in values.chunks_mut(width).zip(&mut points) {
            point[component] = vector::dot(row, &direction);
            vector::add(row, -point[component], &direction);
        }
    }
    points
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_widest_axes_come_first() {
        let corners = [[9.0, 1.0, 5.0], [9.0, -1.0, 5.0], [9.0, 1.0, -5.0], [9.0, -1.0, -5.0]];
        for [first, second] in project(Table { width: 3, values: corners.concat() }) {
            assert!((first.abs() - 5.0).abs() < 1e-4 && (second.abs() - 1.0).abs() < 1e-4);
        }
    }
}
