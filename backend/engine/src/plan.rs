//! One pass as plain tables: all that a device needs to run it without asking the host.
//!
//! Tables point into three buffers that live on the device. *States* has a slot for each residual
//! that outlives a step, *operands* holds the vectors of edits and taps, and *readings* is all
//! that comes back.

use std::{collections::HashMap, ops::Range};

use shared::{geometry::Section, site::Point};

/// Positions in a page of the cache.
pub const PAGE: usize = 32;
/// The most rows in a step.
pub const MAX_ROWS: usize = 384;
/// The most rows whose logits exist at once.
pub const HEAD_ROWS: usize = 96;

#[derive(Default)]
pub struct Plan {
    /// Token i is embedded into slot i.
    pub tokens: Vec<u32>,
    /// Then these slots are filled from the operands.
    pub imports: Vec<Transfer>,
    pub steps: Vec<Step>,
    pub heads: Vec<HeadStep>,
    /// Last, these slots are copied to the readings.
    pub exports: Vec<Transfer>,
    pub operands: Vec<f32>,
    pub slots: usize,
    pub readings: usize,
}

/// A state that crosses between the host and a slot.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub slot: usize,
    pub offset: usize,
}

/// Some layers of one section, over rows of any sequences, positions and loops.
pub struct Step {
    pub section: Section,
    pub layers: Range<usize>,
    /// Whether it ends its section.
    pub closes: bool,
    pub rows: Vec<Row>,
    /// The page tables of the rows, end to end.
    pub pages: Vec<u32>,
    /// For each row, the cosines and then the sines of its RoPE angles.
    pub rotations: Vec<f32>,
    /// Within a point, hooks are in row order, and a row's run in the order given.
    pub hooks: HashMap<Point, Vec<Hook>>,
}

impl Step {
    pub fn new(section: Section, layers: Range<usize>) -> Self {
        Self {
            section,
            layers,
            closes: true,
            rows: Vec::new(),
            pages: Vec::new(),
            rotations: Vec::new(),
            hooks: HashMap::new(),
        }
    }

    /// The pages of a row, up to the one that holds its own position.
    pub fn pages_of(&self, row: &Row) -> &[u32] {
        &self.pages[row.table..][..=row.position / PAGE]
    }
}

/// A (sequence, position, loop). Rows that share a table stand together, in order of position.
#[derive(Clone, Copy)]
pub struct Row {
    pub position: usize,
    /// Where its page table starts in [`Step::pages`].
    pub table: usize,
    /// The slots that it is read from and written to.
    pub from: usize,
    pub to: usize,
    /// The slot of its loop's input.
    pub origin: usize,
    /// The share of the core's change that is kept.
    pub damping: f32,
}

#[derive(Clone, Copy)]
pub struct Hook {
    pub row: usize,
    pub action: Action,
}

/// What a hook does with a row's activation h. `v` is an offset in operands, `to` in readings.
#[derive(Clone, Copy)]
pub enum Action {
    /// h += v
    Add {
        v: usize,
    },
    /// h += ‖h‖ v
    AddScaled {
        v: usize,
    },
    /// h -= (h·v / v·v) v
    ProjectOut {
        v: usize,
    },
    Replace {
        v: usize,
    },
    Zero,
    Copy {
        to: usize,
    },
    Norm {
        to: usize,
    },
    /// h·v + bias
    Project {
        v: usize,
        bias: f32,
        to: usize,
    },
    /// Puts h through the final norm into a slot, for the head.
    Stash {
        slot: usize,
    },
}

/// The head over some slots.
#[derive(Default)]
pub struct HeadStep {
    /// Whether these are the model's own outputs. Their logits are kept for the steps that follow.
    pub is_output: bool,
    pub slots: Vec<usize>,
    pub draws: Vec<Draw>,
    pub readouts: Vec<ReadoutJob>,
    pub hooks: Vec<Hook>,
}

/// Samples a token from a row of logits into readings. NaN stands for logits that are not finite.
#[derive(Clone, Copy)]
pub struct Draw {
    pub row: usize,
    pub temperature: f32,
    pub top_p: f32,
    /// With a token's id, this fixes the token's Gumbel noise.
    pub key: u64,
    pub to: usize,
}

/// Summarises a row of logits into readings: [`Self::FIELDS`] numbers (log-sum-exp, KL, and the
/// target's logit and rank, which is 0 with no target), then `top` pairs of id and logit.
#[derive(Clone, Copy)]
pub struct ReadoutJob {
    pub row: usize,
    /// The row of the same position in the last output step.
    pub output_row: usize,
    pub target: Target,
    pub top: usize,
    pub to: usize,
}

impl ReadoutJob {
    pub const FIELDS: usize = 4;

    pub fn length(top: usize) -> usize {
        Self::FIELDS + 2 * top
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    None,
    Token(u32),
    /// The token that a [`Draw`] of this pass left at this offset.
    Drawn(usize),
}
