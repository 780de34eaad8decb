//! `run.json`: what a run folder holds, and how it was made.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, VariantNames};

use crate::{
    geometry::Geometry,
    site::Site,
    study::{Dtype, Study},
};

/// Format 2 only adds stages and their settings, so a run of format 1 reads as it stands.
pub const FORMAT: u32 = 2;
pub const PATH: &str = "run.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub study: Study,
    /// Whose results these are, if looplens did not compute them.
    pub imported_from: Option<String>,
    pub model: ModelRecord,
    pub device: String,
    /// Of looplens, of the Python that graded code, and of each data set from the hub.
    pub versions: BTreeMap<String, String>,
    pub state: State,
    /// The study's stages, in order.
    pub stages: Vec<StageRecord>,
    pub files: Vec<FileRecord>,
    /// In an export: how many of the recorded tokens its arrays carry.
    pub sample: Option<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub tokens: usize,
    pub of: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelRecord {
    /// The hub's commit, or a hash of a folder's files.
    pub revision: String,
    /// A hash of the vocabulary: token ids mean the same wherever it is equal.
    pub vocabulary: String,
    /// None in an import, and in format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_tokens: Option<Vec<u32>>,
    pub dtype: Dtype,
    pub geometry: Geometry,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum State {
    /// Begun and not finished: it may be at work, or have been stopped.
    Unfinished,
    Finished,
    Failed {
        message: String,
    },
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    Display,
    EnumIter,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    Text,
    Evals,
    Activations,
    Probes,
    Lens,
    Vectors,
    Steering,
    Detection,
    Convergence,
    ExitGate,
    Attention,
    AnswerLens,
    Patching,
    LabelProbes,
    SecondOpinion,
}

impl Stage {
    /// Where its files are, within the run.
    pub fn folder(self) -> String {
        use Stage::*;
        match self {
            Text | Evals | Activations | Probes | Lens | Vectors | Steering | Detection => {
                self.to_string()
            }
            _ => format!("dynamics/{self}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageRecord {
    pub stage: Stage,
    /// The stage whose results it reads.
    pub input: Option<Stage>,
    /// A hash of all that its results depend on.
    pub key: String,
    pub units: usize,
    /// Counts part of a unit that is under way.
    pub units_done: f64,
    pub finished: bool,
    /// Time spent on it so far.
    pub seconds: f64,
    /// Its headline figures, by name.
    pub figures: BTreeMap<String, f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileRecord {
    /// From the run folder, with forward slashes.
    pub path: String,
    pub stage: Stage,
    pub bytes: u64,
    /// 64-bit XXH3, in hexadecimal.
    pub checksum: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("it has format {0}, and this looplens reads up to {FORMAT}: upgrade looplens")]
    Newer(u32),
    #[error("it is damaged, or not from looplens ({0})")]
    Damaged(serde_json::Error),
}

impl StageRecord {
    pub fn new(stage: Stage, input: Option<Stage>, key: String, units: usize) -> Self {
        Self {
            stage,
            input,
            key,
            units,
            units_done: 0.0,
            finished: false,
            seconds: 0.0,
            figures: BTreeMap::new(),
        }
    }
}

impl Manifest {
    pub fn parse(json: &[u8]) -> Result<Self, ManifestError> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        match serde_json::from_slice::<Version>(json).map_err(ManifestError::Damaged)?.format {
            newer if newer > FORMAT => Err(ManifestError::Newer(newer)),
            _ => serde_json::from_slice(json).map_err(ManifestError::Damaged),
        }
    }

    pub fn stage(&self, stage: Stage) -> Option<&StageRecord> {
        self.stages.iter().find(|record| record.stage == stage)
    }

    /// A row for each figure that the study cites: its name, its value, and this run's own.
    pub fn beside_published(&self) -> Vec<Vec<String>> {
        let row = |(name, theirs): (&String, &f64)| {
            let own = self.stages.iter().find_map(|stage| stage.figures.get(name));
            vec![
                name.clone(),
                format!("{theirs:.3}"),
                own.map_or("not measured".into(), |own| format!("{own:.3}")),
            ]
        };
        self.study.published.iter().flat_map(|published| &published.figures).map(row).collect()
    }

    /// The sites that have an array.
    pub fn recorded_sites(&self) -> Vec<Site> {
        self.files
            .iter()
            .filter_map(|file| {
                file.path.strip_prefix("activations/")?.strip_suffix(".npy")?.parse().ok()
            })
            .collect()
    }

    pub fn file(&self, path: &str) -> Option<&FileRecord> {
        self.files.iter().find(|file| file.path == path)
    }
}
