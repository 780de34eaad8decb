use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use shared::{
    positions::Positions,
    study::{ActivationSettings, Store, Study, Tier},
};
use studies::run::{Run, Scope};

use super::study::{finish, prepare};
use crate::{
    options::{Input, choice},
    progress::Stages,
};

#[derive(Args)]
pub struct Capture {
    /// Such as resid.12,q.3@2,loop_out. A * stands for every layer
    #[arg(long, required_unless_present = "tier", value_delimiter = ',')]
    sites: Vec<String>,
    /// A set of sites, as `looplens budget` lists them
    #[arg(long, ignore_case = true, value_parser = choice::<Tier>())]
    tier: Option<Tier>,
    /// The run folder
    #[arg(long, value_name = "RUN")]
    out: PathBuf,
    #[arg(long, default_value_t, value_parser = choice::<Store>())]
    store: Store,
    /// Record only prompt, reply, last-prompt, A..B or before:REGEX
    #[arg(long, default_value_t)]
    positions: Positions,
    #[command(flatten)]
    input: Input,
}

impl Capture {
    pub fn run(self, json: bool) -> Result<()> {
        let Self { sites, tier, out, store, positions, input } = self;
        let (model, chat, text) = input.settings()?;
        let activations = ActivationSettings {
            sites: Some(sites),
            tier,
            positions,
            store,
            ..ActivationSettings::default()
        };
        let study = Study {
            name: "capture".into(),
            model,
            chat,
            text: Some(text),
            activations: Some(activations),
            ..Study::default()
        };
        finish(
            Run::start(prepare(study, false, &out)?, Scope::default(), &mut Stages::default())?,
            json,
        )
    }
}
