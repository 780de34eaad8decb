//! A second opinion: the same study on other models or loop counts, each as a run inside the run.

use std::path::Path;

use engine::checkpoint::Config;
use shared::{
    geometry::Geometry,
    manifest::{self, Manifest, Stage},
    results::dynamics::{self, Opinion},
    site::{Part, Site},
    study::{ActivationSettings, Device, Dtype, ModelSettings, SteeringSettings, Study},
};

use super::{Prepared, Run, Scope};
use crate::{
    Error, Result,
    error::require,
    files::bank::Library,
    folder::{Desk, Observer, RunFolder},
    push::Push,
};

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
        let device = if model.device == Device::Auto { own.device } else { model.device };
        let dtype = if model.dtype == Dtype::Auto { own.dtype } else { model.dtype };
        (short_name(model), ModelSettings { device, dtype, ..model.clone() })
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

fn short_name(model: &ModelSettings) -> String {
    Path::new(&model.id).file_name().unwrap_or_default().display().to_string()
}

/// Checks every opinion before any work is done. They keep to the run's own commits.
pub(super) fn prepare(
    study: &Study,
    commit: Option<&str>,
    root: &Path,
    library: &Library,
) -> Result<Vec<Prepared>> {
    let models = models(study);
    require!(
        study.second_opinion.is_none() || !models.is_empty(),
        "[second_opinion] needs loops, models or its control"
    );
    let prepare = |name: &str, mut model: ModelSettings| {
        if (&model.id, &model.revision) == (&study.model.id, &study.model.revision) {
            model.revision = commit.map(String::from);
        }
        let config = Config::open(&model, library.on_download.clone())?;
        let mut own = Study { model, second_opinion: None, published: None, ..study.clone() };
        let geometry = config.looped(&own.model)?;
        leave_out_what_cannot_be_asked(&mut own, &geometry);
        let asks = own.text.is_some()
            || own.evals.is_some()
            || own.steering.is_some()
            || !own.patching.is_empty();
        asks.then(|| {
            Prepared::with_library(own, false, &root.join(FOLDER).join(name), library.clone())
        })
        .transpose()
    };
    let named = |(name, model): (String, _)| {
        prepare(&name, model)
            .map_err(|error| Error::Invalid(format!("the second opinion `{name}`: {error}")))
            .transpose()
    };
    models.into_iter().filter_map(named).collect()
}

/// The study's own model has been checked, so what fails here is a matter of this one's shape.
fn leave_out_what_cannot_be_asked(study: &mut Study, model: &Geometry) {
    study.exit_gate.take_if(|_| !model.is_ouro());
    study.convergence.take_if(|_| model.loops == 1);
    study.patching.retain(|map| map.from_loop.is_none_or(|from| from <= model.last_loop()));
    let edits = study
        .evals
        .iter_mut()
        .map(|evals| &mut evals.edits)
        .chain(study.answer_lens.iter_mut().map(|lens| &mut lens.edits));
    edits.for_each(|edits| edits.retain(|edit| Push::read(edit, model).is_ok()));
    if let Some(SteeringSettings { depths: Some(depths), .. }) = &mut study.steering {
        let only = Some(model.last_loop());
        depths.retain(|&depth| model.check(Site { point: Part::Resid.at(depth), only }).is_ok());
        if depths.is_empty() {
            (study.steering, study.detection) = (None, None);
        }
    }
    if let Some(ActivationSettings { sites: Some(sites), tier, .. }) = &mut study.activations {
        sites.retain(|site| model.expand(std::slice::from_ref(site)).is_ok());
        if sites.is_empty() && tier.is_none() {
            (study.activations, study.probes, study.label_probes) = (None, None, None);
        }
    }
}

/// Moves away the runs of opinions that the study no longer asks for, as nothing keeps them up to date.
pub(super) fn set_aside_others(
    asked: &[Prepared],
    folder: &RunFolder,
    observer: &mut dyn Observer,
) -> Result<()> {
    for entry in folder.root.join(FOLDER).read_dir().into_iter().flatten().flatten() {
        let (root, name) = (entry.path(), entry.file_name().display().to_string());
        if root.join(manifest::PATH).exists()
            && asked.iter().all(|opinion| opinion.root != root)
            && let Some(place) =
                folder.set_aside(&format!("{FOLDER}/{name}"), &format!("opinion-{name}"))?
        {
            observer.note(&format!(
                "The opinion `{name}` is no longer asked for, so it is now in {}",
                place.display()
            ));
        }
    }
    Ok(())
}

/// Runs each in turn, so that only one model is in memory, and sets their figures side by side.
pub(super) fn gather(
    opinions: Vec<Prepared>,
    folder: &mut RunFolder,
    observer: &mut dyn Observer,
) -> Result<()> {
    let opinion = |name: String, manifest: &Manifest| Opinion {
        name,
        model: format!(
            "{}: {}",
            short_name(&manifest.study.model),
            manifest.model.geometry.describe()
        ),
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
    let (path, last) = (dynamics::path(Stage::SecondOpinion), folder.manifest.stages.len() - 1);
    if folder.read_json(&path)?.as_ref() == Some(&results) {
        return Ok(());
    }
    folder.manifest.files.retain(|file| file.path != path);
    let mut desk = Desk::new(folder, last, observer, false)?;
    desk.write_json(&path, &results)?;
    desk.close()
}
