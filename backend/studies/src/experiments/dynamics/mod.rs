//! What happens between loops: whether they converge, which does the work, and when to stop.

mod answer_lens;
mod attention;
mod continuation;
mod convergence;
mod excerpts;
mod exit_gate;
mod label_probes;
mod patching;

use shared::site::Site;

use super::{Context, Experiment};
use crate::Result;
use excerpts::OnExcerpts;

/// `recorded` are the sites of the study's activations.
pub(super) fn of(context: &Context, recorded: &[Site]) -> Result<Vec<Box<dyn Experiment>>> {
    let (study, mut experiments) = (context.study, Vec::<Box<dyn Experiment>>::new());
    if let Some(settings) = &study.convergence {
        experiments.push(Box::new(convergence::new(settings, context)?));
    }
    if let Some(settings) = study.exit_gate {
        experiments.push(Box::new(OnExcerpts::new(exit_gate::Gate, settings, context)?));
    }
    if let Some(settings) = study.attention {
        experiments.push(Box::new(OnExcerpts::new(attention::Heads, settings, context)?));
    }
    if let Some(settings) = &study.answer_lens {
        experiments.push(Box::new(answer_lens::Answers::new(settings, context)?));
    }
    if !study.patching.is_empty() {
        experiments.push(Box::new(patching::Patching::new(&study.patching, context)?));
    }
    if let Some(settings) = &study.label_probes {
        experiments.push(Box::new(label_probes::LabelProbes::new(settings, recorded, context)?));
    }
    Ok(experiments)
}

/// At most `count` of some items, spread evenly, so that every bank has its share.
fn spread<T: Clone>(items: &[T], count: usize) -> Vec<T> {
    let count = count.min(items.len());
    (0..count).map(|index| items[index * items.len() / count].clone()).collect()
}
