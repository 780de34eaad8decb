//! Every edit and tap of one site.

use cubecl::prelude::*;

use super::*;
use crate::plan::Action;

const ADD: u32 = 0;
const ADD_SCALED: u32 = 1;
const PROJECT_OUT: u32 = 2;
const REPLACE: u32 = 3;
const ZERO: u32 = 4;
const COPY: u32 = 5;
const NORM: u32 = 6;
const PROJECT: u32 = 7;
const STASH: u32 = 8;

/// An action in the table: its kind, its operand, its destination and its bias.
pub fn encode(action: Action) -> [u32; 4] {
    let (kind, v, to, bias) = match action {
        Action::Add { v } => (ADD, v, 0, 0.0),
        Action::AddScaled { v } => (ADD_SCALED, v, 0, 0.0),
        Action::ProjectOut { v } => (PROJECT_OUT, v, 0, 0.0),
        Action::Replace { v } => (REPLACE, v, 0, 0.0),
        Action::Zero => (ZERO, 0, 0, 0.0),
        Action::Copy { to } => (COPY, 0, to, 0.0),
        Action::Norm { to } => (NORM, 0, to, 0.0),
        Action::Project { v, bias, to } => (PROJECT, v, to, bias),
        Action::Stash { slot } => (STASH, 0, slot, 0.0),
    };
    [kind, v as u32, to as u32, f32::to_bits(bias)]
}

/// A cube per row, which does that row's actions in order. A thread keeps to its own columns.
///
/// Table: rows, the stride of `x`, the site's first column and its width, the stride of `states`,
/// eps, where the actions start, and where their bounds start, a row's first and one past its last.
#[cube(launch_unchecked)]
pub fn hook(
    x: &mut [f32],
    norm_weight: &[f32],
    states: &mut [f32],
    operands: &[f32],
    readings: &mut [f32],
    table: &[u32],
    at: u32,
) {
    let (at, row, thread) = (at as usize, CUBE_POS_X as usize, UNIT_POS as usize);
    let mut scratch = Shared::<[f32]>::new_slice(SCRATCH);
    if row < word(table, at) {
        let (h, width) = (row * word(table, at + 1) + word(table, at + 2), word(table, at + 3));
        let bounds = word(table, at + 7) + row;
        for index in word(table, bounds)..word(table, bounds + 1) {
            let action = word(table, at + 6) + 4 * index;
            let (kind, v, to) = (table[action], word(table, action + 1), word(table, action + 2));

            // `along` is h·v, and `squares` is v·v; or, where there is no direction, h·h.
            let projects = kind == PROJECT_OUT || kind == PROJECT;
            let mut along = 0.0f32;
            let mut squares = 0.0f32;
            if projects || kind == ADD_SCALED || kind == NORM || kind == STASH {
                for i in range_stepped(thread, width, THREADS) {
                    let mut other = x[h + i];
                    if projects {
                        other = operands[v + i];
                    }
                    along += x[h + i] * other;
                    squares += other * other;
                }
                along = reduce(along, &mut scratch, false);
                squares = reduce(squares, &mut scratch, false);
            }

            if kind == NORM || kind == PROJECT {
                if thread == 0 {
                    readings[to] =
                        select(kind == NORM, squares.sqrt(), along + float(table, action + 3));
                }
            } else {
                for i in range_stepped(thread, width, THREADS) {
                    if kind == COPY {
                        readings[to + i] = x[h + i];
                    } else if kind == STASH {
                        let scale = norm_scale(squares, width, float(table, at + 5));
                        states[to * word(table, at + 4) + i] = norm_weight[i] * (x[h + i] * scale);
                    } else if kind == ZERO {
                        x[h + i] = 0.0f32;
                    } else if kind == REPLACE {
                        x[h + i] = operands[v + i];
                    } else if kind == ADD {
                        x[h + i] += operands[v + i];
                    } else {
                        x[h + i] +=
                            select(projects, -along / squares, squares.sqrt()) * operands[v + i];
                    }
                }
            }
        }
    }
}
