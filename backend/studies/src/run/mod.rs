//! Running and resuming a study.
//!
//! A study is a list of stages, and a stage a list of units. A unit writes only its own part; a
//! stage ends by joining its parts. The same units give progress, resuming and sharding.

pub mod opinions;

mod prepared;

use std::{fs::File, str::FromStr};

use engine::Engine;
use shared::manifest::{self, FileRecord, Manifest, ModelRecord, Stage, State};
use strum::IntoEnumIterator;

pub use prepared::{Needs, Prepared};

use crate::{
    Error, Result,
    error::{At, require},
    experiments::Lab,
    files::study,
    folder::{Desk, Observer, Parts, RunFolder, STUDY_FILE, lock},
};

/// `I/N`: the units whose number leaves I when divided by N.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    pub index: usize,
    pub count: usize,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let shard = text
            .split_once('/')
            .and_then(|(i, n)| Some(Self { index: i.parse().ok()?, count: n.parse().ok()? }));
        shard.filter(|shard| shard.index < shard.count).ok_or("expected I/N, with I from 0 to N-1")
    }
}

/// The part of a study that one process does.
#[derive(Clone, Copy, Default)]
pub struct Scope {
    pub shard: Option<Shard>,
    /// The last stage.
    pub until: Option<Stage>,
}

pub struct Run {
    prepared: Prepared,
    engine: Engine,
    folder: RunFolder,
    scope: Scope,
    _lock: File,
}

impl Run {
    /// Loads the model, and makes the folder ready: what still holds is kept, the rest set aside.
    pub fn start(
        prepared: Prepared,
        Scope { shard, until }: Scope,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let Prepared { study, checkpoint, experiments, root, .. } = &prepared;
        let until =
            until.filter(|&stage| stage != Stage::SecondOpinion || study.second_opinion.is_none());
        if let Some(stage) = until {
            require!(
                experiments.iter().any(|experiment| experiment.stage() == stage),
                "this study has no {stage} stage to stop after"
            );
        }
        let revision = checkpoint.revision()?;
        let engine = Engine::load(checkpoint, &prepared.model)?;
        observer.note(&format!("{}: {}", study.model.id, engine.describe()));
        for experiment in experiments {
            experiment.largest_request().map_or(Ok(()), |request| engine.check(&request))?;
        }
        let model = ModelRecord {
            revision,
            vocabulary: checkpoint.tokenizer.fingerprint(),
            stop_tokens: Some(checkpoint.stop_tokens.clone()),
            dtype: engine.dtype,
            geometry: engine.geometry.clone(),
        };
        let manifest = Manifest {
            format: manifest::FORMAT,
            study: study.clone(),
            imported_from: None,
            stages: prepared.stages(&model)?,
            model,
            device: engine.device.clone(),
            versions: prepared.versions.clone(),
            state: State::Unfinished,
            files: Vec::new(),
            sample: None,
        };
        let mut folder = RunFolder { root: root.clone(), manifest };
        let _lock = lock(root, shard.is_some())?;
        let previous = RunFolder::to_resume(root, study)?;
        let is_export =
            previous.as_ref().is_some_and(|previous| previous.manifest.sample.is_some());
        require!(
            !is_export,
            "{} is an export, which may hold only some activations. Choose another --out",
            root.display()
        );
        let outdated = match &previous {
            Some(previous) => inherit(&mut folder, previous, shard.is_some())?,
            None => Stage::iter()
                .filter(|stage| root.join(stage.folder()).exists())
                .map(|stage| (stage, "run.json was lost".into()))
                .collect(),
        };
        let (needed, free) =
            (prepared.disk_needed(&folder.manifest), fs4::available_space(root).at(root)?);
        require!(
            needed <= free,
            "the run needs up to {} MiB of disk, and {} has {} MiB free",
            needed >> 20,
            root.display(),
            free >> 20
        );
        // Nothing above has changed the folder, so a refusal leaves it as it was.
        for (stage, reason) in outdated {
            require!(
                shard.is_none(),
                "the {stage} stage must be made again, as {reason}. Run without --shard, or choose another --out"
            );
            if let Some(place) = folder.set_aside(&stage.folder(), &stage.to_string())? {
                observer.note(&format!(
                    "{stage}: {reason}, so its old results are now in {}",
                    place.display()
                ));
            }
        }
        if shard.is_none() {
            opinions::set_aside_others(&prepared.opinions, &folder, observer)?;
        }
        if shard.is_none() || previous.is_none() {
            folder.save()?;
            folder.write(STUDY_FILE, study::to_toml(study)?.as_bytes())?;
        }
        if shard.is_none() {
            folder.sweep();
        }
        Ok(Self { prepared, engine, folder, scope: Scope { shard, until }, _lock })
    }

    /// Does whatever is left to do.
    pub fn finish(mut self, observer: &mut dyn Observer) -> Result<RunFolder> {
        let (Scope { shard, until }, experiments) = (self.scope, &self.prepared.experiments);
        let count = experiments
            .iter()
            .position(|experiment| Some(experiment.stage()) == until)
            .map_or(experiments.len(), |last| last + 1);
        let mut result = (0..count).try_for_each(|index| self.stage(index, observer));
        let Self { prepared, engine, mut folder, _lock, .. } = self;
        if shard.is_some() {
            return result.map(|()| folder);
        }

        drop(engine);
        let is_finished =
            |folder: &RunFolder| folder.manifest.stages.iter().all(|record| record.finished);
        if result.is_ok() && until.is_none() && !prepared.opinions.is_empty() {
            result = opinions::gather(prepared.opinions, &mut folder, observer);
        }
        folder.manifest.state = match &result {
            Ok(()) if is_finished(&folder) => State::Finished,
            Ok(()) => State::Unfinished,
            Err(error) => State::Failed { message: error.to_string() },
        };
        result.and(folder.save()).map(|()| folder)
    }

    fn stage(&mut self, index: usize, observer: &mut dyn Observer) -> Result<()> {
        let (experiment, manifest, shard) =
            (&self.prepared.experiments[index], &self.folder.manifest, self.scope.shard);
        let (record, input) =
            (&manifest.stages[index], experiment.input().and_then(|input| manifest.stage(input)));
        if record.finished
            || input.is_some_and(|input| !input.finished) && !experiment.follows_its_input()
        {
            return Ok(());
        }
        let (parts, is_shard) = (Parts::of(&self.folder.root, record), shard.is_some());
        input
            .filter(|input| input.finished)
            .map_or(Ok(()), |input| parts.tie_to(&self.folder.fingerprint(input.stage)))?;
        let is_mine = |unit: &usize| shard.is_none_or(|shard| unit % shard.count == shard.index);
        let todo: Vec<_> =
            (0..record.units).filter(is_mine).filter(|&unit| !parts.has(unit)).collect();

        let devices = &mut self.folder.manifest.device;
        if !todo.is_empty() && !devices.ends_with(&self.engine.device) {
            *devices += &format!("; then {}", self.engine.device);
        }
        let desk = Desk::new(&mut self.folder, index, observer, is_shard)?;
        let mut lab = Lab { checkpoint: &self.prepared.checkpoint, engine: &mut self.engine, desk };
        lab.desk.record().units_done = (lab.desk.record().units - todo.len()) as f64;
        lab.desk.advance(0.0, 0, "")?;
        experiment.work(&mut lab, &todo)?;
        if !is_shard {
            experiment.join(&mut lab)?;
        }

        lab.desk.close()
    }
}

/// Takes over the stages of a previous run that are up to date and intact. Returns the others,
/// each with its reason.
fn inherit(
    folder: &mut RunFolder,
    previous: &RunFolder,
    is_shard: bool,
) -> Result<Vec<(Stage, String)>> {
    if previous.manifest.model.revision != folder.manifest.model.revision {
        let problem = format!(
            "this run was made with other weights ({}). Choose another --out",
            previous.manifest.study.model.id
        );
        return Err(Error::file(&folder.root, problem));
    }
    let stops = &previous.manifest.model.stop_tokens;
    if stops.is_some() && *stops != folder.manifest.model.stop_tokens {
        let problem = "this run's model had other stop tokens. Choose another --out";
        return Err(Error::file(&folder.root, problem));
    }
    let mut outdated = Vec::new();
    for old in &previous.manifest.stages {
        let current = folder.manifest.stages.iter_mut().find(|new| new.key == old.key);
        // A run can be far larger than what a shard reads of it, and the join will check it all.
        let is_intact = |file: &&FileRecord| {
            if is_shard { previous.has_its_size(file) } else { previous.is_intact(file) }
        };
        let damaged =
            previous.files_of(old.stage).find(|file| current.is_some() && !is_intact(file));
        let reason = match (current, damaged) {
            (None, _) => "its settings changed".into(),
            (_, Some(file)) => format!("{} is missing or damaged", file.path),
            _ if outdated.iter().any(|(stage, _)| Some(*stage) == old.input) => {
                "its input is being made again".into()
            }
            (Some(current), None) => {
                *current = old.clone();
                folder.manifest.files.extend(previous.files_of(old.stage).cloned());
                continue;
            }
        };
        outdated.push((old.stage, reason));
    }
    // A run names what has worked on it, and not what only opened it.
    let (new, old) = (&mut folder.manifest, &previous.manifest);
    if new.stages.iter().any(|record| record.units_done > 0.0) {
        new.device.clone_from(&old.device);
    }
    if new.stages.iter().all(|record| record.finished) {
        new.versions.clone_from(&old.versions);
    }
    Ok(outdated)
}

/// `name`, or if that is taken, the first of `name-2`, `name-3` and so on that is not.
pub fn unique_name(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut names = [name.into()].into_iter().chain((2..).map(|n| format!("{name}-{n}")));
    names.find(|name: &String| !is_taken(name)).expect("there is no last number")
}
