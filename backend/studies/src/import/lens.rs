//! The lens of one reply. It has each loop's best token, but no other and no KL divergence.

use serde::Deserialize;
use shared::results::{
    evals::Question,
    lens::{Cell, SequenceLens, TokenLens},
};

use super::Published;
use crate::{Result, experiments::lens::Store, folder::Desk};

#[derive(Deserialize)]
struct Example {
    question: String,
    tokens: Vec<Token>,
}

#[derive(Deserialize)]
struct Token {
    pos: usize,
    actual: u32,
    actual_str: String,
    loops: Vec<Readout>,
}

#[derive(Deserialize)]
struct Readout {
    top: u32,
    top_str: String,
    p_actual: f32,
    rank: u32,
    gate: f32,
}

pub fn import(published: &Published, desk: &mut Desk) -> Result<()> {
    let Some(Example { question, tokens }) = published.json("logit_lens_example.json")? else {
        return Ok(());
    };
    let named = tokens.iter().flat_map(|t| {
        t.loops.iter().map(|r| (r.top, r.top_str.clone())).chain([(t.actual, t.actual_str.clone())])
    });
    let cell = |r: &Readout| Cell {
        top: vec![(r.top, (r.rank == 1).then_some(r.p_actual))],
        p: r.p_actual,
        rank: r.rank,
        kl: None,
    };
    let token = |t: &Token| TokenLens {
        pos: t.pos,
        id: t.actual,
        loops: t.loops.iter().map(cell).collect(),
        layers: Vec::new(),
        gates: t.loops.iter().map(|readout| readout.gate).collect(),
    };
    let lens = SequenceLens {
        seq_id: 0,
        context: question.clone(),
        vocabulary: named.collect(),
        layers: Vec::new(),
        tokens: tokens.iter().map(token).collect(),
    };
    let mut store = Store::new(desk.folder.manifest.model.geometry.loops);
    store.add(desk, Question { id: "example".into(), question, ..Question::default() }, &lens)?;
    store.finish(desk, 0)
}
