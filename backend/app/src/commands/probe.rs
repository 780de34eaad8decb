use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use shared::{npy::Array, probe::trial::Trial, study::ProbeSettings};
use studies::files::arrays;

use crate::{
    report,
    terminal::{self, row},
};

#[derive(Args)]
pub struct Probe {
    /// Activations of shape [tokens, loops, width]
    #[arg(value_name = "ARRAY.npy")]
    array: PathBuf,
    /// seq_id for each token, and if it has them pos and token_id [default: meta.npz beside the array]
    #[arg(long, value_name = "META.npz")]
    meta: Option<PathBuf>,
    /// Minimise mean cross-entropy + X/2 times the squared weights
    #[arg(long, value_name = "X", default_value_t = ProbeSettings::default().l2, allow_negative_numbers = true)]
    l2: f64,
    /// Keep position 0 and the openings that sequences share
    #[arg(long)]
    keep_prefix: bool,
    /// Skip the norm-only and shuffled-label probes
    #[arg(long)]
    no_controls: bool,
    /// For the shuffled labels and the intervals
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

impl Probe {
    pub fn run(self, json: bool) -> Result<()> {
        let (file, name) = (arrays::map(&self.array)?, self.array.display().to_string());
        let array = Array::parse(&file).context(name.clone())?;
        let tokens =
            arrays::read_tokens(&self.meta.unwrap_or(self.array.with_file_name("meta.npz")))?;
        let settings = ProbeSettings {
            l2: self.l2,
            keep_prefix: self.keep_prefix,
            controls: !self.no_controls,
        };
        let bar = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("{pos} iterations, {per_sec}")?);
        let trained =
            Trial::of_loops(&array, &tokens, &settings, self.seed).run(&mut |_| bar.inc(1));
        bar.finish_and_clear();
        let result = trained.context(name)?.result;
        if json {
            return Ok(terminal::json(&result)?);
        }
        report::print_probes([(
            self.array.file_stem().unwrap_or_default().display().to_string(),
            &result,
        )])?;
        let loops = (1..=result.confusion.len()).map(|n| format!("said {n}"));
        let rows =
            (1..).zip(result.confusion.iter().zip(&result.recall)).map(|(n, (counts, recall))| {
                [row![n], counts.iter().map(u64::to_string).collect(), row![recall.percent()]]
                    .concat()
            });
        Ok(terminal::titled(
            "Confusion",
            [row!["true loop"], loops.collect(), row!["recall"]].concat(),
            rows,
        )?)
    }
}
