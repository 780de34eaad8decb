//! Turns the files that mild-rgb's study published, or any part of them, into a run.
//!
//! Only this module knows their forms. Nothing in them is executed: `.pt` files are only parsed.

mod detection;
mod evals;
mod lens;
mod probes;
mod steering;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use engine::hub::{Dataset, Hub, OnDownload};
use half::{bf16, f16};
use pytorch_reader::{DType, PytorchReader};
use serde::de::DeserializeOwned;
use serde_json::Value;
use shared::{
    geometry::{Family, Geometry},
    manifest::{self, Manifest, ModelRecord, Stage, State},
    study::{Dtype, ModelSettings, Study},
};

use crate::{
    Error, Result,
    error::{At, require},
    files::read_text,
    folder::{Desk, Observer, RunFolder, build_whole},
};

/// The published folder keeps files at its top or in one of these.
const FOLDERS: [&str; 4] = ["", "probe/", "caa/", "steer_detect/"];

enum Published {
    Folder(PathBuf),
    Hub(Hub<Dataset>),
}

impl Published {
    fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        let in_folder = |folder: &&str| match self {
            Self::Folder(root) => {
                Some(root.join(folder).join(name)).filter(|path| path.is_file()).map(Ok)
            }
            Self::Hub(hub) => hub.fetch(&format!("{folder}{name}")).at(name).transpose(),
        };
        FOLDERS.iter().find_map(in_folder).transpose()
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.find(name)?.map(|path| serde_json::from_str(&read_text(&path)?).at(&path)).transpose()
    }

    /// By name, with nested keys joined by dots. Values are in row order, whatever their strides were.
    fn tensors(&self, name: &str) -> Result<BTreeMap<String, Vec<f32>>> {
        let Some(path) = self.find(name)? else { return Ok(BTreeMap::new()) };
        let widen = |(key, tensor): (String, pytorch_reader::Tensor)| {
            let bytes = tensor.read().at(&path)?;
            let values = match tensor.dtype() {
                DType::F32 => bytemuck::pod_collect_to_vec(&bytes),
                DType::F16 => bytemuck::pod_collect_to_vec::<_, f16>(&bytes)
                    .into_iter()
                    .map(f32::from)
                    .collect(),
                DType::BF16 => bytemuck::pod_collect_to_vec::<_, bf16>(&bytes)
                    .into_iter()
                    .map(f32::from)
                    .collect(),
                other => return Err(Error::file(&path, format!("{key} holds {other:?}"))),
            };
            Ok((key, values))
        };
        PytorchReader::new(&path).at(&path)?.into_tensors().into_iter().map(widen).collect()
    }
}

/// The number in `12`, `"after12"` or `"L4"`.
fn number(value: &Value) -> Option<usize> {
    let text = value.as_str().map_or(value.to_string(), String::from);
    text.trim_start_matches(|c: char| !c.is_ascii_digit()).parse().ok()
}

/// `source` is a folder, or a data set's id on the hub.
pub fn import(
    source: &str,
    root: &Path,
    on_download: Arc<OnDownload>,
    observer: &mut dyn Observer,
) -> Result<RunFolder> {
    let published = match Path::new(source).is_dir() {
        true => Published::Folder(source.into()),
        false => Published::Hub(Hub::open(source, None, "summary.json", on_download).at(source)?.0),
    };
    let manifest = build_whole(root, |draft| convert(&published, draft, observer))?;
    Ok(RunFolder { root: root.into(), manifest })
}

fn convert(published: &Published, root: &Path, observer: &mut dyn Observer) -> Result<Manifest> {
    let summary: Value = published.json("summary.json")?.unwrap_or_default();
    let mut folder = RunFolder { root: root.into(), manifest: manifest(&summary) };

    type Fill<'a> = &'a dyn Fn(&mut Desk) -> Result<()>;
    let stages: [(Stage, Fill); 7] = [
        (Stage::Evals, &|desk| evals::import(published, &summary, desk)),
        (Stage::Activations, &|desk| probes::import_arrays(published, desk)),
        (Stage::Probes, &|desk| probes::import(published, desk)),
        (Stage::Lens, &|desk| lens::import(published, desk)),
        (Stage::Vectors, &|desk| steering::import_vectors(published, desk)),
        (Stage::Steering, &|desk| steering::import_sweeps(published, desk)),
        (Stage::Detection, &|desk| detection::import(published, desk)),
    ];
    stages.into_iter().try_for_each(|(stage, fill)| folder.add_stage(stage, observer, fill))?;
    require!(
        !folder.manifest.stages.is_empty(),
        "this holds none of the original study's files, such as probe_results.json"
    );
    Ok(folder.manifest)
}

/// What the summary lacks is taken to be as in Ouro-1.4B-Thinking, which the study used.
fn manifest(summary: &Value) -> Manifest {
    let size = |key: &str, usual: usize| {
        summary["config"][key].as_u64().map_or(usual, |size| size.clamp(1, 1 << 16) as usize)
    };
    let text = |key: &str, usual: &str| summary[key].as_str().unwrap_or(usual).to_string();
    let layers = size("num_layers", 24);
    let geometry = Geometry {
        family: Family::Ouro,
        layers,
        core: 0..layers,
        loops: size("total_ut_steps", 4),
        hidden: size("hidden_size", 2048),
        intermediate: size("intermediate_size", 5632),
        heads: size("heads", 16),
        kv_heads: size("kv_heads", 16),
        head_dim: size("head_dim", 128),
        vocab: 49152,
        context: 65536,
    };
    let model = ModelSettings {
        id: text("model", "ByteDance/Ouro-1.4B-Thinking"),
        ..ModelSettings::default()
    };
    Manifest {
        format: manifest::FORMAT,
        study: Study { name: "imported".into(), model, ..Study::default() },
        imported_from: Some("mild-rgb, ouro-1.4b-thinking-evals".into()),
        model: ModelRecord {
            revision: "main".into(),
            vocabulary: String::new(),
            stop_tokens: None,
            dtype: Dtype::F16,
            geometry,
        },
        device: text("hardware", "Tesla T4"),
        versions: [("transformers".into(), text("transformers", "4.54.1"))].into(),
        state: State::Finished,
        stages: Vec::new(),
        files: Vec::new(),
        sample: None,
    }
}
