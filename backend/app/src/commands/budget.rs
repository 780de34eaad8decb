use anyhow::Result;
use clap::Args;
use engine::checkpoint::Config;
use serde_json::json;
use shared::{
    study::{Store, Tier},
    tiers::size_text,
};

use crate::{
    options::{ModelOptions, choice},
    progress,
    terminal::{self, row},
};

#[derive(Args)]
pub struct Budget {
    #[arg(long, value_name = "N", default_value_t = 1000)]
    tokens: u32,
    #[arg(long, default_value_t, value_parser = choice::<Store>())]
    store: Store,
    #[command(flatten)]
    model: ModelOptions,
}

impl Budget {
    pub fn run(self, json: bool) -> Result<()> {
        let settings = self.model.alone(None)?;
        let model = Config::open(&settings, progress::downloads())?.looped(&settings)?;
        let tiers = Tier::ALL.map(|tier| tier.budget(&model, self.tokens.into(), self.store));
        if json {
            return Ok(terminal::json(
                &json!({"tokens": self.tokens, "store": self.store, "tiers": tiers}),
            )?);
        }
        terminal::line(format!(
            "{}: {}, stored in {}\n",
            settings.id,
            model.describe(),
            self.store
        ))?;
        let mut rows = vec![row![
            "tier",
            "holds",
            "KiB per token",
            format!("{} tokens", self.tokens),
            "original count, KiB"
        ]];
        let kib = |bytes: u64| bytes as f64 / 1024.0;
        rows.extend(tiers.map(|t| {
            row![
                t.name,
                t.holds,
                kib(t.bytes_per_token),
                size_text(t.bytes),
                kib(t.original_bytes_per_token)
            ]
        }));
        terminal::table(&rows)?;
        Ok(terminal::line(
            "\nThe original count is mild-rgb's, which leaves out q and counts two norms per layer.",
        )?)
    }
}
