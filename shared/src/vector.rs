//! Arithmetic on directions.

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

pub fn norm(vector: &[f32]) -> f32 {
    vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt() as f32
}

pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt() as f32
}

/// Zero if either has no direction.
pub fn cosine(a: &[f32], b: &[f32]) -> f32 {
    dot(&with_norm(a, 1.0), &with_norm(b, 1.0))
}

/// A vector of zeros stays so.
pub fn with_norm(vector: &[f32], length: f32) -> Vec<f32> {
    let scale = Some(length / norm(vector)).filter(|scale| scale.is_finite()).unwrap_or(0.0);
    vector.iter().map(|x| scale * x).collect()
}

pub fn add(to: &mut [f32], scale: f32, vector: &[f32]) {
    to.iter_mut().zip(vector).for_each(|(x, v)| *x += scale * v);
}

/// A stream of random numbers of its own for each `purpose`.
pub fn rng(seed: u64, purpose: &[usize]) -> fastrand::Rng {
    let purpose: Vec<_> =
        purpose.iter().flat_map(|&number| (number as u64).to_le_bytes()).collect();
    fastrand::Rng::with_seed(xxhash_rust::xxh3::xxh3_64_with_seed(&purpose, seed))
}

/// Gaussian, so that every direction is as likely as any other.
pub fn random(width: usize, seed: u64, purpose: &[usize]) -> Vec<f32> {
    let mut rng = rng(seed, purpose);
    let mut normal =
        || (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
    (0..width).map(|_| normal() as f32).collect()
}
