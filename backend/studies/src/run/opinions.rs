//! A second opinion: the same study on other models or loop counts, each as a run inside the run.

use std::{path::Path, sync::Arc};

use engine::hub::OnDownload;
use shared::{
    geometry::Geometry,
    manifest::{Manifest, Stage},
    results::dynamics::{self, Opinion},
    study::{Device, Dtype, ModelSettings, Study},
};

use super::{Desk, Observer, Prepared, Run, RunFolder, Scope};
use crate::{Error, Result};

/// Holds a run folder for each opinion.
pub const FOLDER: &str = "opinions";

/// The name and the model of each other opinion that a study asks for.
pub fn models(study: &Study) -> Vec<(String, ModelSettings)> {
    let Some(settings) = &study.second_opinion else { return Vec::new() };
    let own = &study.model;
    let with_loops = |&loops: &usize| {
        (format!("{loops}-loops"), ModelSettings { loops: Some(loops), ..own.clone() })
    };
    let other = |model: &ModelSettings| {
        let name = Path::new(&model.id).file_name().unwrap_or_default().to_string_lossy();
        let device = if model.device == Device::Auto { own.device } else { model.device };
        let dtype = if model.dtype == Dtype::Auto { own.dtype } else { model.dtype };
        (name.into(), ModelSettings { device, dtype, ..model.clone() })
    };
    let unlooped = settings.control.then(|| {
        ("unlooped".into(), ModelSettings { loops: Some(1), replay_step: None, ..own.clone() })
    });

    let mut models: Vec<(String, ModelSettings)> = Vec::new();
    for (own, model) in settings
        .loops
        .iter()
        .map(with_loops)
        .chain(settings.models.iter().map(other))
        .chain(unlooped)
    {
        models.push((
            super::unique_name(&own, |name| models.iter().any(|(taken, _)| taken == name)),
            model,
        ));
    }
    models
}

/// Checks every opinion before any work is done.
pub(super) fn prepare(
    study: &Study,
    root: &Path,
    on_download: &Arc<OnDownload>,
) -> Result<Vec<Prepared>> {
    let prepare = |(name, model): (String, ModelSettings)| {
        let own = Study { model, second_opinion: None, published: None, ..study.clone() };
        let prepared = Prepared::adapted(
            own,
            &root.join(FOLDER).join(&name),
            on_download.clone(),
            |study, checkpoint| {
                checkpoint
                    .geometry(&study.model)
                    .map(|model| leave_out_what_cannot_be_asked(study, &model))
            },
        );
        prepared.map_err(|error| Error::Invalid(format!("the second opinion `{name}`: {error}")))
    };
    models(study).into_iter().map(prepare).collect()
}

fn leave_out_what_cannot_be_asked(study: &mut Study, model: &Geometry) {
    study.exit_gate.take_if(|_| !model.is_ouro());
    study.convergence.take_if(|_| model.loops == 1);
    study.patching.retain(|map| map.from_loop.is_none_or(|from| from <= model.last_loop()));
}

/// Runs each in turn, so that only one model is in memory, and sets their figures side by side.
pub(super) fn gather(
    opinions: Vec<Prepared>,
    folder: &mut RunFolder,
    observer: &mut dyn Observer,
) -> Result<()> {
    let opinion = |name: String, manifest: &Manifest| Opinion {
        name,
        model: manifest.model.geometry.describe(),
        figures: manifest.stages.iter().flat_map(|stage| stage.figures.clone()).collect(),
    };
    let mut results = vec![opinion("this run".into(), &folder.manifest)];
    for prepared in opinions {
        let name = prepared.root.file_name().unwrap_or_default().display().to_string();
        observer.note(&format!("Second opinion: {name}"));
        results.push(opinion(
            name,
            &Run::start(prepared, Scope::default(), observer)?.finish(observer)?.manifest,
        ));
    }
    let mut desk = Desk::new(folder, folder.manifest.stages.len() - 1, observer, false)?;
    desk.write_json(&dynamics::path(Stage::SecondOpinion), &results)?;
    desk.close()
}
