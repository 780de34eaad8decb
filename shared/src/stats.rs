//! Estimates with 95% intervals.

use serde::{Deserialize, Serialize};

const RESAMPLES: usize = 2000;
/// The fewest random directions that make a band.
pub const BAND: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub value: f64,
    /// None when a single question leaves nothing to resample.
    pub interval: Option<[f64; 2]>,
}

impl Estimate {
    pub fn exact(value: f64) -> Self {
        Self { value, interval: None }
    }

    /// A share of `count` independent trials, with Wilson's interval.
    pub fn wilson(share: f64, count: usize) -> Self {
        const Z: f64 = 1.959_963_985;
        let pull = Z * Z / count as f64;
        let (centre, half) =
            (share + pull / 2.0, (pull * (share * (1.0 - share) + pull / 4.0)).sqrt());
        Self {
            value: share,
            interval: Some(
                [centre - half, centre + half].map(|end| (end / (1.0 + pull)).clamp(0.0, 1.0)),
            ),
        }
    }

    /// The median of some values, with their middle 95%.
    pub fn spread(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let (last, tail) = (values.len().checked_sub(1)?, values.len() / 40);
        Some(Self {
            value: (values[last / 2] + values[last.div_ceil(2)]) / 2.0,
            interval: Some([values[tail], values[last - tail]]),
        })
    }

    /// The same for random directions, of which too few give only their median.
    pub fn band(values: Vec<f64>) -> Option<Self> {
        let is_enough = values.len() >= BAND;
        Self::spread(values)
            .map(|spread| if is_enough { spread } else { Self::exact(spread.value) })
    }

    /// A number and its interval, as in `0.73 (0.70 to 0.76)`.
    pub fn plain(&self) -> String {
        let interval = self.interval.map(|[low, high]| format!(" ({low:.2} to {high:.2})"));
        format!("{:.2}{}", self.value, interval.unwrap_or_default())
    }

    /// A share and its interval, as in `73.1% (70.2–75.8)`.
    pub fn percent(&self) -> String {
        let interval = self.interval.map(|[a, b]| format!(" ({:.1}–{:.1})", 100.0 * a, 100.0 * b));
        format!("{:.1}%{}", 100.0 * self.value, interval.unwrap_or_default())
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// A mean over tokens that come in groups, such as the tokens of one question.
#[derive(Clone, Debug, Default)]
pub struct GroupedMean {
    /// The sum and count of each group.
    groups: Vec<(f64, f64)>,
}

impl GroupedMean {
    pub fn add(&mut self, group: usize, value: f64) {
        if self.groups.len() <= group {
            self.groups.resize(group + 1, (0.0, 0.0));
        }
        self.groups[group].0 += value;
        self.groups[group].1 += 1.0;
    }

    pub fn value(&self) -> Option<f64> {
        pooled(&self.groups, &vec![1.0; self.groups.len()])
    }

    /// The mean, with an interval from resampling whole groups. None if it is empty.
    pub fn estimate(&self, seed: u64) -> Option<Estimate> {
        let groups: Vec<_> = self.groups.iter().copied().filter(|group| group.1 > 0.0).collect();
        bootstrap(groups.len(), seed, |weights| pooled(&groups, weights))
    }
}

/// The mean of values that come in groups, with an interval from resampling the groups.
pub fn grouped_mean<V: IntoIterator<Item = f64>>(
    groups: impl IntoIterator<Item = V>,
    seed: u64,
) -> Option<Estimate> {
    let mut mean = GroupedMean::default();
    for (group, values) in groups.into_iter().enumerate() {
        values.into_iter().for_each(|value| mean.add(group, value));
    }
    mean.estimate(seed)
}

fn pooled(groups: &[(f64, f64)], weights: &[f64]) -> Option<f64> {
    let (sum, count) = groups
        .iter()
        .zip(weights)
        .fold((0.0, 0.0), |all, (g, w)| (all.0 + w * g.0, all.1 + w * g.1));
    (count > 0.0).then_some(sum / count)
}

/// A statistic with its percentile interval. It is given how often each group was drawn.
pub fn bootstrap(
    groups: usize,
    seed: u64,
    statistic: impl Fn(&[f64]) -> Option<f64>,
) -> Option<Estimate> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let resample = |_| {
        let mut weights = vec![0.0; groups];
        // u32, not usize, so that wasm32 draws the same groups.
        (0..groups).for_each(|_| weights[rng.u32(..groups as u32) as usize] += 1.0);
        statistic(&weights)
    };
    let resampled = Estimate::spread(
        (0..if groups > 1 { RESAMPLES } else { 0 }).filter_map(resample).collect(),
    );
    Some(Estimate {
        value: statistic(&vec![1.0; groups])?,
        interval: resampled.and_then(|spread| spread.interval),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wilson_s_interval_is_the_textbook_one() {
        assert_eq!(Estimate::wilson(16.0 / 24.0, 24).percent(), "66.7% (46.7–82.0)");
        assert_eq!(Estimate::wilson(0.0, 10).percent(), "0.0% (0.0–27.8)");
    }

    #[test]
    fn repeating_a_question_s_tokens_adds_no_certainty() {
        let with_copies = |copies: usize| {
            let mut mean = GroupedMean::default();
            (0..100 * copies).for_each(|i| mean.add(i % 100, (i % 2) as f64));
            mean.estimate(0).unwrap()
        };
        assert_eq!(with_copies(1), with_copies(50));
        // 0.5 ± 1.96 · 0.5 / √100
        let [low, high] = with_copies(50).interval.unwrap();
        assert!((low - 0.402).abs() < 0.015 && (high - 0.598).abs() < 0.015, "{low} {high}");
    }
}
