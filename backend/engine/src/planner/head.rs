//! Packs what positions ask of the head into steps.

use crate::plan::{Action, Draw, HEAD_ROWS, HeadStep, Hook, ReadoutJob};

/// What one position asks of the head.
#[derive(Default)]
pub struct HeadWork {
    /// The slot of the model's own output, if the last exit runs.
    pub output: Option<usize>,
    /// Each with the slot that it reads.
    pub reads: Vec<(usize, HeadRead)>,
}

#[derive(Clone, Copy)]
pub enum HeadRead {
    Draw(Draw),
    Readout(ReadoutJob),
    Hook(Action),
}

pub fn steps(positions: &[HeadWork]) -> Vec<HeadStep> {
    positions.chunks(HEAD_ROWS).flat_map(round).filter(|step| !step.slots.is_empty()).collect()
}

/// One step for the outputs of some positions, and then as many as their other slots need.
fn round(positions: &[HeadWork]) -> Vec<HeadStep> {
    let mut steps = vec![HeadStep { is_output: true, ..HeadStep::default() }];
    for work in positions {
        let output_row = steps[0].slots.len();
        steps[0].slots.extend(work.output);
        for &(slot, read) in &work.reads {
            let mut index = 0;
            if Some(slot) != work.output {
                if steps.len() == 1 || steps[steps.len() - 1].slots.len() == HEAD_ROWS {
                    steps.push(HeadStep::default());
                }
                index = steps.len() - 1;
                steps[index].slots.push(slot);
            }
            let step = &mut steps[index];
            let row = step.slots.len() - 1;
            match read {
                HeadRead::Draw(draw) => step.draws.push(Draw { row, ..draw }),
                HeadRead::Readout(job) => step.readouts.push(ReadoutJob { row, output_row, ..job }),
                HeadRead::Hook(action) => step.hooks.push(Hook { row, action }),
            }
        }
    }
    steps
}
