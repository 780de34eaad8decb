use std::io;

use anyhow::Result;
use clap::Args;
use console::style;
use shared::{
    positions::Positions,
    request::{Request, Sampling},
    results::{
        evals::Sequence,
        lens::{Cell, SequenceLens, visible},
    },
};
use studies::{experiments::lens::Reader, positions};

use crate::{
    options::{self, Input, Opened},
    progress::in_order,
    terminal::{self, row},
};

#[derive(Args)]
pub struct Lens {
    /// Go on with this many greedy tokens, unless the text has a reply already
    #[arg(long, value_name = "N", default_value_t = 1)]
    max_tokens: usize,
    /// Also read after every layer of the core. The terminal shows this for the last token
    #[arg(long)]
    layers: bool,
    /// Candidates per readout, with --json
    #[arg(long, value_name = "N", default_value_t = 5)]
    top: usize,
    /// Read only at prompt, reply, last-prompt, A..B or before:REGEX
    #[arg(long)]
    positions: Option<Positions>,
    #[command(flatten)]
    input: Input,
}

impl Lens {
    pub fn run(self, json: bool) -> Result<()> {
        let Opened { settings, checkpoint, geometry, sequences } = self.input.open()?;
        let (reader, tokenizer) = (
            Reader { model: geometry, top: self.top, by_layer: self.layers },
            &checkpoint.tokenizer,
        );
        let request = |sequence: &Sequence| -> Result<Request> {
            let spans = match &self.positions {
                Some(named) => positions::to_edit(
                    named,
                    &sequence.tokens(),
                    sequence.prompt_ids.len(),
                    tokenizer,
                )?,
                None => Reader::default_positions(sequence),
            };
            let named = self.positions.clone().unwrap_or_default();
            positions::require_any(
                &spans,
                sequence.tokens().len().saturating_add(self.max_tokens.max(1)) - 1,
                &named,
                &sequence.question.id,
            )?;
            let sampling = Sampling {
                stop: checkpoint.stop_tokens.clone(),
                ..Sampling::greedy(self.max_tokens)
            };
            let goes_on = sequence.ids.is_empty() && self.max_tokens > 0;
            Ok(Request {
                sampling: goes_on.then_some(sampling),
                ..reader.request(sequence.tokens(), &spans)
            })
        };
        let requests = sequences.iter().map(request).collect::<Result<_>>()?;
        in_order(&mut options::load(&checkpoint, &settings)?, requests, |index, outcome| {
            let lens = reader.reduce(&sequences[index], &outcome, tokenizer);
            if json { terminal::json(&lens) } else { print(&lens, reader.model.loops) }
        })
    }
}

fn print(lens: &SequenceLens, loops: usize) -> io::Result<()> {
    let text = |id: u32| visible(&lens.vocabulary[&id]);
    let guess = |cell: &Cell| {
        let guess = style(format!(
            "{:3.0}% {}",
            100.0 * cell.top[0].1.unwrap_or_default(),
            text(cell.best())
        ));
        if cell.rank == 1 { guess.bold() } else { guess.dim() }.to_string()
    };
    let with_loops =
        |first: Vec<String>| [first, (1..=loops).map(|n| format!("loop {n}")).collect()].concat();
    let with_guesses =
        |first: Vec<String>, cells: &[Cell]| [first, cells.iter().map(guess).collect()].concat();

    terminal::line(format!("\nWhat each loop expected, after {:?}", lens.context))?;
    let mut rows = vec![with_loops(row!["pos", "token"])];
    rows.extend(
        lens.tokens.iter().map(|token| with_guesses(row![token.pos, text(token.id)], &token.loops)),
    );
    terminal::table(&rows)?;
    if let Some(last) = lens.tokens.last().filter(|last| !last.layers.is_empty()) {
        terminal::line(format!("\nBy layer, for position {}", last.pos))?;
        let mut rows = vec![with_loops(row!["site"])];
        rows.extend(
            lens.layers
                .iter()
                .zip(&last.layers)
                .map(|(k, cells)| with_guesses(row![format!("resid.{k}")], cells)),
        );
        terminal::table(&rows)?;
    }
    Ok(())
}
