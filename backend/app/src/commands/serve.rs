use std::{io::IsTerminal, path::PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use engine::Checkpoint;
use shared::manifest;
use studies::folder::RunFolder;

use crate::{
    options::{self, ModelOptions},
    progress,
    server::{Server, live::Live},
    terminal,
};

#[derive(Args)]
#[command(next_help_heading = "Viewer")]
pub struct ServerOptions {
    /// The port on 127.0.0.1 [default: 8421, or any that is free]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Print the address, but open no browser
    #[arg(long)]
    no_browser: bool,
}

impl ServerOptions {
    pub fn start(self, runs: &[PathBuf], live: Option<Live>) -> Result<Server> {
        let token = std::env::var("LOOPLENS_TOKEN").ok().filter(|token| !token.is_empty());
        let mut server = Server::start(runs, self.port, token, live)?;
        if !self.no_browser && std::io::stderr().is_terminal() {
            server.open_browser();
        }
        Ok(server)
    }
}

#[derive(Args)]
pub struct Serve {
    /// Run folders [default: all in ./runs, or none with --model]
    #[arg(value_name = "RUN")]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    server: ServerOptions,
    #[command(flatten)]
    model: ModelOptions,
}

impl Serve {
    pub fn run(mut self, json: bool) -> Result<()> {
        ensure!(self.model.seed.is_none(), "a server has no seed: give one with each request");
        // A run that the user names lends its loop settings, if this is its model.
        let named = self.runs.first().map(|run| run.display().to_string());
        if self.runs.is_empty() && self.model.model.is_none() {
            let found =
                std::fs::read_dir("runs").into_iter().flatten().flatten().map(|entry| entry.path());
            self.runs = found.filter(|run| run.join(manifest::PATH).exists()).collect();
            self.runs.sort();
        }
        ensure!(
            !self.runs.is_empty() || self.model.model.is_some(),
            "there are no runs in ./runs. Name a run folder, or make one with `looplens demo`"
        );
        self.runs.iter().try_for_each(|run| RunFolder::open(run).map(drop))?;
        if self.model.model.is_none() && self.model != ModelOptions::default() {
            eprintln!("No model is loaded without --model, so the other model options do nothing");
        }
        let mut live = None;
        if self.model.model.is_some() {
            let settings = self.model.alone(named.as_deref())?;
            let checkpoint = Checkpoint::open(&settings, progress::downloads())?;
            let engine = options::load(&checkpoint, &settings)?;
            live = Some(Live::start(settings, checkpoint, engine));
        }
        let server = self.server.start(&self.runs, live)?;
        match json {
            true => terminal::json(&serde_json::json!({"url": server.url}))?,
            false => terminal::line(format!("Until Ctrl-C, the viewer is at {}", server.url))?,
        }
        server.wait()
    }
}
