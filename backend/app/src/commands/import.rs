use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::{
    progress::{self, Stages},
    report,
};

#[derive(Args)]
pub struct Import {
    /// The published folder or any part of it, or its data set's id on the hub
    #[arg(value_name = "FOLDER")]
    source: String,
    /// A new run folder
    #[arg(long, value_name = "RUN")]
    out: PathBuf,
}

impl Import {
    pub fn run(self, json: bool) -> Result<()> {
        report::print(
            &studies::import::import(
                &self.source,
                &self.out,
                progress::downloads(),
                &mut Stages::default(),
            )?,
            json,
        )
    }
}
