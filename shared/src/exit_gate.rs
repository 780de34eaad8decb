//! Ouro's exit rule. The gate only chooses the loop that the head reads: every loop runs.

pub fn probability(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// The probability of leaving after each loop, from the gates of all but the last, which takes
/// what remains.
pub fn distribution(gates: &[f32]) -> Vec<f32> {
    let (mut shares, mut left) = (Vec::new(), 1.0);
    for gate in gates.iter().chain(&[1.0]) {
        shares.push(gate * left);
        left *= 1.0 - gate;
    }
    shares
}

/// The index of the first loop by which `threshold` of the probability has left, or of the last.
pub fn exit(distribution: &[f32], threshold: f32) -> usize {
    let mut gone = 0.0;
    let first = distribution.iter().position(|share| {
        gone += share;
        gone >= threshold
    });
    first.unwrap_or(distribution.len().saturating_sub(1))
}
