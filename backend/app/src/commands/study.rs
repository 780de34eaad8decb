//! The commands that run a study.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, builder::PossibleValuesParser};
use indicatif::HumanBytes;
use shared::{manifest::Stage, positions::Positions, study::Study};
use studies::{
    files::study::{self, PRESETS},
    folder::RunFolder,
    run::{Prepared, Run, Scope, Shard},
};

use super::serve::ServerOptions;
use crate::{
    options::{ChatOptions, ModelOptions, choice},
    progress::{self, Stages},
    report, terminal,
};

#[derive(Args)]
pub struct Init {
    #[arg(default_value = "demo", value_parser = PossibleValuesParser::new(PRESETS.map(|(name, _)| name)))]
    preset: String,
}

impl Init {
    pub fn run(self, json: bool) -> Result<()> {
        if json {
            return Ok(terminal::json(&study::read(&self.preset)?)?);
        }
        Ok(terminal::print(study::preset(&self.preset).context("there is no such preset")?)?)
    }
}

/// Where a study runs, and the options that override its settings.
#[derive(Args)]
#[command(next_help_heading = "Study")]
pub struct StudyOptions {
    /// The run folder [default: runs/NAME]
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Record only prompt, reply, last-prompt, A..B or before:REGEX
    #[arg(long)]
    positions: Option<Positions>,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    chat: ChatOptions,
}

impl StudyOptions {
    pub fn prepare(self, name: &str) -> Result<Prepared> {
        let mut study = study::read(name)?;
        study.model = self.model.over(study.model);
        study.chat = self.chat.over(study.chat);
        study.seed = self.model.seed.unwrap_or(study.seed);
        if let Some(positions) = self.positions {
            study
                .activations
                .as_mut()
                .context("--positions needs an [activations] table")?
                .positions = positions;
        }
        ensure!(!study.name.trim().is_empty(), "the study's `name` is empty");
        let folder_name = study.name.replace(|c: char| !c.is_alphanumeric() && c != '_', "-");
        let out = self.out.unwrap_or(Path::new("runs").join(folder_name));
        prepare(study, self.model.model.is_some() && self.model.replay.is_none(), &out)
    }
}

pub fn prepare(mut study: Study, replay_is_a_default: bool, out: &Path) -> Result<Prepared> {
    study::anchor(&mut study, &env::current_dir()?);
    Ok(Prepared::new(study, replay_is_a_default, out, progress::downloads())?)
}

pub fn finish(run: Run, json: bool) -> Result<()> {
    let folder = run.finish(&mut Stages::default())?;
    report::print(&folder, json)
}

#[derive(Args)]
pub struct Demo {
    /// Only run the study
    #[arg(long)]
    no_serve: bool,
    #[command(flatten)]
    server: ServerOptions,
    #[command(flatten)]
    study: StudyOptions,
}

impl Demo {
    pub fn run(self, json: bool) -> Result<()> {
        let prepared = self.study.prepare("demo")?;
        let root = prepared.root.clone();
        let run = Run::start(prepared, Scope::default(), &mut Stages::default())?;
        if self.no_serve {
            return finish(run, json);
        }
        let server = self.server.start(&[root], None)?;
        let announce = |when: &str| match json {
            true => writeln!(std::io::stderr(), "{when} {}", server.url),
            false => terminal::line(format!("{when} {}", server.url)),
        };
        announce("Watch the run at")?;
        finish(run, json)?;
        announce("Until Ctrl-C, the viewer stays at")?;
        server.wait()
    }
}

#[derive(Args)]
pub struct RunStudy {
    /// A study file, or a preset
    study: String,
    /// Do every Nth unit from the Ith, counted from 0. A last run without --shard joins them
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Stop after this stage
    #[arg(long, value_name = "STAGE", value_parser = choice::<Stage>())]
    until: Option<Stage>,
    /// Only make the folder ready for shards, setting aside results that no longer hold
    #[arg(long, conflicts_with_all = ["shard", "until"])]
    set_up: bool,
    /// Print a rendered prompt and the memory and disk needed, and run nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    options: StudyOptions,
}

impl RunStudy {
    pub fn run(self, json: bool) -> Result<()> {
        let prepared = self.options.prepare(&self.study)?;
        if self.dry_run {
            return print_needs(&prepared, json);
        }
        let root = prepared.root.clone();
        let run = Run::start(
            prepared,
            Scope { shard: self.shard, until: self.until },
            &mut Stages::default(),
        )?;
        if self.set_up {
            return report::print(&RunFolder::open(&root)?, json);
        }
        let Some(Shard { index, count }) = self.shard else { return finish(run, json) };
        let folder = run.finish(&mut Stages::default())?;
        eprintln!(
            "Shard {index}/{count} is done. When all are, run the study without --shard to join them"
        );
        if json {
            Ok(terminal::json(&serde_json::json!({"run": folder.root, "shard": [index, count]}))?)
        } else {
            Ok(())
        }
    }
}

fn print_needs(prepared: &Prepared, json: bool) -> Result<()> {
    let needs = prepared.needs();
    if json {
        return Ok(terminal::json(&needs)?);
    }
    let [weights, cache, disk] =
        [needs.weights as u64, needs.cache as u64, needs.disk].map(HumanBytes);
    terminal::line(format!(
        "The first of {} prompts:\n\n{}\n",
        needs.sequences,
        terminal::harmless(&needs.prompt)
    ))?;
    terminal::line(format!(
        "Memory: {weights} of weights, and {cache} of cache for the longest sequence"
    ))?;
    Ok(terminal::line(format!("Disk: at most {disk}, in {}", prepared.root.display()))?)
}
