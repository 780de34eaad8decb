//! A study that has been checked against its model and its folder, before any weights load.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use engine::{Checkpoint, Footprint, hub::OnDownload};
use serde::Serialize;
use serde_json::json;
use shared::{
    geometry::Geometry,
    manifest::{Manifest, ModelRecord, Stage, StageRecord},
    study::{Dtype, ModelSettings, Study},
};
use xxhash_rust::xxh3::xxh3_64;

use super::opinions;
use crate::{
    Error, Result,
    experiments::{self, Experiment},
    files::bank::Library,
    folder::{Parts, RunFolder},
};

pub struct Prepared {
    pub study: Study,
    pub root: PathBuf,
    pub(super) checkpoint: Checkpoint,
    pub(super) experiments: Vec<Box<dyn Experiment>>,
    pub(super) versions: BTreeMap<String, String>,
    pub(super) opinions: Vec<Prepared>,
    /// The study's, with the precision that its run began in.
    pub(super) model: ModelSettings,
    geometry: Geometry,
}

/// What a study would take. Sizes are in bytes, with every reply at its cap.
#[derive(Serialize)]
pub struct Needs {
    /// The first prompt, as the model sees it.
    pub prompt: String,
    pub sequences: usize,
    pub weights: usize,
    /// The cache of the longest sequence. More memory lets more sequences share a batch.
    pub cache: usize,
    pub disk: u64,
}

impl Prepared {
    /// `replay_is_a_default` drops the study's replay if the model has loops of its own.
    pub fn new(
        study: Study,
        replay_is_a_default: bool,
        root: &Path,
        on_download: Arc<OnDownload>,
    ) -> Result<Self> {
        Self::with_library(
            study,
            replay_is_a_default,
            root,
            Library { commits: BTreeMap::new(), on_download },
        )
    }

    pub(super) fn with_library(
        mut study: Study,
        replay_is_a_default: bool,
        root: &Path,
        mut library: Library,
    ) -> Result<Self> {
        let mut pinned = study.model.clone();
        if let Some(RunFolder { manifest, .. }) = RunFolder::to_resume(root, &study)? {
            let (old, new) = (&manifest.study, &study);
            // A folder may have moved: its weights are compared once they are hashed.
            if old.name != new.name
                || old.model.id != new.model.id && !Path::new(&new.model.id).is_dir()
            {
                let problem = format!(
                    "this is a run of `{}` on {}. Choose another --out",
                    old.name, old.model.id
                );
                return Err(Error::file(root, problem));
            }
            pinned.revision =
                pinned.revision.filter(|revision| Some(revision) != old.model.revision.as_ref());
            pinned.revision.get_or_insert(manifest.model.revision.clone());
            if pinned.dtype == Dtype::Auto {
                pinned.dtype = manifest.model.dtype;
            }
            library.commits.extend(manifest.versions);
        }

        let checkpoint = Checkpoint::open(&pinned, library.on_download.clone())?;
        if replay_is_a_default && checkpoint.is_looped() {
            (study.model.replay, study.model.replay_step) = (None, None);
        }
        let (geometry, model) = (
            checkpoint.geometry(&study.model)?,
            ModelSettings { dtype: pinned.dtype, ..study.model.clone() },
        );
        let experiments = experiments::of(&study, &checkpoint, &geometry, &mut library)?;
        let opinions = opinions::prepare(&study, checkpoint.commit(), root, &library)?;
        let mut versions = library.commits;
        versions.extend(experiments.iter().flat_map(|experiment| experiment.versions()));
        versions.insert("looplens".into(), env!("CARGO_PKG_VERSION").into());
        Ok(Self {
            study,
            root: root.into(),
            checkpoint,
            experiments,
            versions,
            opinions,
            model,
            geometry,
        })
    }

    /// Each stage that shards can share, with its number of units.
    pub fn workload(&self) -> Vec<(Stage, usize)> {
        self.experiments.iter().map(|experiment| (experiment.stage(), experiment.units())).collect()
    }

    /// Downloads all that is not here yet, so that the study can run with no network.
    pub fn fetch(&self) -> Result<()> {
        self.checkpoint.fetch_weights()?;
        self.opinions.iter().try_for_each(Self::fetch)
    }

    pub fn needs(&self) -> Needs {
        let footprint = Footprint::estimate(&self.checkpoint, &self.geometry, self.model.dtype);
        let outlines = self.experiments[0].outlines();
        let longest = outlines.iter().map(|outline| outline.longest()).max().unwrap_or(0);
        Needs {
            prompt: outlines
                .first()
                .map(|first| self.checkpoint.tokenizer.decode(&first.tokens))
                .unwrap_or_default(),
            sequences: outlines.len(),
            weights: footprint.weights,
            cache: footprint.cache_per_token * longest,
            disk: peak(self.experiments.iter().map(|experiment| (experiment.bytes(), 0)))
                + self.opinions.iter().map(|opinion| opinion.needs().disk).sum::<u64>(),
        }
    }

    /// The disk space that the unfinished stages may still take.
    pub(super) fn disk_needed(&self, manifest: &Manifest) -> u64 {
        let left =
            self.experiments.iter().zip(&manifest.stages).filter(|(_, record)| !record.finished);
        peak(left.map(|(experiment, record)| {
            let parts =
                fs::read_dir(Parts::of(&self.root, record).folder).into_iter().flatten().flatten();
            (
                experiment.bytes(),
                parts.flat_map(|part| part.metadata()).map(|part| part.len()).sum(),
            )
        }))
    }

    /// A record for each stage. Its key covers the model, its own settings and its input's key.
    pub(super) fn stages(&self, model: &ModelRecord) -> Result<Vec<StageRecord>> {
        // Other stop tokens are refused outright, as other weights are.
        let model = ModelRecord { stop_tokens: None, ..model.clone() };
        let mut records: Vec<StageRecord> = Vec::new();
        for experiment in &self.experiments {
            let (stage, input) = (experiment.stage(), experiment.input());
            let input_key =
                records.iter().find(|record| Some(record.stage) == input).map(|record| &record.key);
            records.push(StageRecord::new(
                stage,
                input,
                key(json!([stage, model, input_key, experiment.settings()])),
                experiment.units(),
            ));
        }
        if !self.opinions.is_empty() {
            let mut depends_on = Vec::from_iter(records.iter().map(|record| json!(record.key)));
            for opinion in &self.opinions {
                depends_on.push(json!([opinion.study.model, opinion.checkpoint.revision()?]));
            }
            records.push(StageRecord::new(Stage::SecondOpinion, None, key(depends_on.into()), 1));
        }
        Ok(records)
    }
}

fn key(depends_on: serde_json::Value) -> String {
    format!("{:016x}", xxh3_64(depends_on.to_string().as_bytes()))
}

/// From each stage's final size and the parts that it already has. While a stage joins its parts,
/// it holds its results twice.
fn peak(stages: impl Iterator<Item = (u64, u64)>) -> u64 {
    let (mut kept, mut peak) = (0, 0);
    for (bytes, in_parts) in stages {
        peak = peak.max(kept + (2 * bytes).saturating_sub(in_parts));
        kept += bytes.saturating_sub(in_parts);
    }
    peak
}
