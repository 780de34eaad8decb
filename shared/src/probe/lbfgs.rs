//! Limited-memory BFGS for a smooth convex function whose value carries f32 rounding noise.

use std::collections::VecDeque;

use crate::results::probes::Solved;

/// No component of the gradient is larger at a solution: a tenth of scikit-learn's default.
const TOLERANCE: f64 = 1e-5;

const MEMORY: usize = 40;
const MAX_BACKTRACKS: usize = 30;

/// A past step, and the change of gradient along it.
struct Secant {
    step: Vec<f64>,
    change: Vec<f64>,
    curvature: f64,
}

/// What has been learnt of a function's curvature. It carries over to a similar function.
#[derive(Default)]
pub struct History(VecDeque<Secant>);

/// Moves `point` to the minimum of a function that returns its value and gradient.
pub fn minimise(
    point: &mut Vec<f64>,
    History(history): &mut History,
    most: usize,
    function: impl Fn(&[f64]) -> (f64, Vec<f64>),
    tick: &mut dyn FnMut(),
) -> Solved {
    let (mut value, mut gradient) = function(point);
    let is_flat = |gradient: &[f64]| gradient.iter().all(|g| g.abs() <= TOLERANCE);
    let mut iterations = 0;
    while !is_flat(&gradient) && iterations < most && value.is_finite() {
        let direction = descent(&gradient, history);
        let slope = dot(&gradient, &direction);
        let accepted = (0..MAX_BACKTRACKS).find_map(|halvings| {
            let length = 0.5f64.powi(halvings as i32);
            let mut next = point.clone();
            add(&mut next, length, &direction);
            let (next_value, next_gradient) = function(&next);
            // By convexity a slope that still points down proves a decrease, even one lost in noise.
            let fell = next_value <= value + 1e-4 * length * slope
                || dot(&next_gradient, &direction) <= 0.0;
            fell.then_some((next, next_value, next_gradient))
        });
        let Some((next, next_value, next_gradient)) = accepted else { break };
        let (step, change) = (difference(&next, point), difference(&next_gradient, &gradient));
        let curvature = dot(&step, &change);
        if curvature > 0.0 {
            history.truncate(MEMORY - 1);
            history.push_front(Secant { step, change, curvature });
        }
        (*point, value, gradient) = (next, next_value, next_gradient);
        iterations += 1;
        tick();
    }
    Solved { converged: is_flat(&gradient), iterations, objective: value }
}

/// The two-loop recursion: minus the gradient, times an estimate of the inverse Hessian.
fn descent(gradient: &[f64], newest_first: &VecDeque<Secant>) -> Vec<f64> {
    let mut direction: Vec<_> = gradient.iter().map(|g| -g).collect();
    let mut shares = Vec::new();
    for past in newest_first {
        let share = dot(&past.step, &direction) / past.curvature;
        add(&mut direction, -share, &past.change);
        shares.push(share);
    }
    let scale = match newest_first.front() {
        Some(last) => last.curvature / dot(&last.change, &last.change),
        None => 1.0 / dot(gradient, gradient).sqrt().max(1.0),
    };
    direction.iter_mut().for_each(|x| *x *= scale);
    for (past, share) in newest_first.iter().zip(shares).rev() {
        let back = dot(&past.change, &direction) / past.curvature;
        add(&mut direction, share - back, &past.step);
    }
    direction
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    // Several sums, as one would wait for each addition in turn.
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    a_rest.iter().zip(b_rest).map(|(a, b)| a * b).chain(sums).sum()
}

fn add(to: &mut [f64], scale: f64, vector: &[f64]) {
    to.iter_mut().zip(vector).for_each(|(x, v)| *x += scale * v);
}

fn difference(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_bottom_of_a_narrow_bowl() {
        let curvatures: Vec<_> = (0..20).map(|i| 1.6f64.powi(i)).collect();
        let bowl = |at: &[f64]| {
            let gradient: Vec<_> = at.iter().zip(&curvatures).map(|(x, c)| c * (x - 3.0)).collect();
            (at.iter().zip(&gradient).map(|(x, g)| 0.5 * g * (x - 3.0)).sum(), gradient)
        };
        let mut point = vec![0.0; 20];
        assert!(minimise(&mut point, &mut History::default(), 3000, bowl, &mut || {}).converged);
        assert!(point.iter().all(|x| (x - 3.0).abs() < 1e-4), "{point:?}");
    }
}
