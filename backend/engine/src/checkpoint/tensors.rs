//! Safetensors files, single or sharded. A tensor is mapped only while it is being loaded.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    ops::Range,
    path::{Component, Path, PathBuf},
};

use half::{bf16, f16};
use memmap2::{Mmap, MmapMut, MmapOptions};
use rayon::prelude::*;
use safetensors::{SafeTensors, tensor::TensorInfo};
use serde::Deserialize;
use shared::study::Dtype;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::source::{Source, WEIGHTS, WEIGHTS_INDEX};
use crate::{Error, Result, error::require};

pub const EMBEDDING: &str = "model.embed_tokens.weight";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

impl Precision {
    /// What a setting means for a checkpoint. `auto` takes f16, with three more bits than bf16.
    pub fn choose(asked: Dtype, stored: Self) -> (Dtype, Self) {
        match (asked, stored) {
            (Dtype::F32, _) | (Dtype::Auto, Self::F32) => (Dtype::F32, Self::F32),
            (Dtype::F16 | Dtype::Auto, _) => (Dtype::F16, Self::F16),
            (Dtype::Bf16, _) => (Dtype::Bf16, Self::Bf16),
        }
    }

    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// A tensor's bytes as its file has them: little-endian, in row order, at any alignment.
pub struct Tensor {
    pub precision: Precision,
    pub bytes: Mmap,
}

impl Tensor {
    /// The rows of stacked tensors, each as its tensor and the index of its first value.
    pub fn rows(parts: &[Self], width: usize) -> Vec<(&Self, usize)> {
        parts
            .iter()
            .flat_map(|part| (0..part.len() / width).map(move |row| (part, row * width)))
            .collect()
    }

    /// Sizes that keep activations near 1: a vector is near 1 itself, and a matrix's rows have unit length.
    fn random(
        name: &str,
        shape: &[usize],
        precision: Precision,
        loop_change: Option<f32>,
    ) -> std::io::Result<Self> {
        let (centre, spread) = match (shape, loop_change) {
            ([_], Some(change)) => {
                (if name.ends_with("layernorm_2.weight") { change } else { 1.0 }, 0.0)
            }
            ([_], None) => (1.0, 0.5),
            (_, Some(_)) if name == EMBEDDING => (0.0, 12f32.sqrt()),
            _ => (0.0, (12.0 / shape[1] as f32).sqrt()),
        };
        let mut bytes = MmapMut::map_anon(shape.iter().product::<usize>() * precision.bytes())?;
        bytes.par_chunks_mut(1 << 16).enumerate().for_each(|(index, chunk)| {
            let mut rng =
                fastrand::Rng::with_seed(xxh3_64_with_seed(name.as_bytes(), index as u64));
            for item in chunk.chunks_exact_mut(precision.bytes()) {
                let value = centre + spread * (rng.f32() - 0.5);
                match precision {
                    Precision::F32 => item.copy_from_slice(&value.to_le_bytes()),
                    Precision::F16 => item.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                    Precision::Bf16 => item.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                }
            }
        });
        Ok(Self { precision, bytes: bytes.make_read_only()? })
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.precision.bytes()
    }

    pub fn get(&self, index: usize) -> f32 {
        let size = self.precision.bytes();
        let item = &self.bytes[index * size..][..size];
        match self.precision {
            Precision::F32 => bytemuck::pod_read_unaligned(item),
            Precision::F16 => bytemuck::pod_read_unaligned::<f16>(item).into(),
            Precision::Bf16 => bytemuck::pod_read_unaligned::<bf16>(item).into(),
        }
    }
}

struct Entry {
    file: PathBuf,
    data_start: usize,
    info: TensorInfo,
}

pub struct Tensors {
    /// The tensors that have not been taken yet.
    entries: BTreeMap<String, Entry>,
    folder: PathBuf,
    /// If set, every tensor is made up, the same each time.
    random: Option<Precision>,
    /// For a made-up Ouro whose loops agree: the size of what a sublayer adds to a residual of size 1.
    loop_change: Option<f32>,
}

/// The weight files, downloaded if need be.
pub fn files(source: &Source) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if let Some(single) = source.find(WEIGHTS)? {
        return Ok(vec![single]);
    }
    match source.json::<Index>(WEIGHTS_INDEX)? {
        Some(index) => {
            let shards = BTreeSet::from_iter(index.weight_map.values());
            let fetch = |shard: &String| {
                let is_inside =
                    Path::new(shard).components().all(|part| matches!(part, Component::Normal(_)));
                require!(
                    is_inside,
                    "{WEIGHTS_INDEX} names {shard}, which is outside the model's folder"
                );
                source.require(shard)
            };
            shards.into_iter().map(fetch).collect()
        }
        None => Ok(vec![source.require(WEIGHTS)?]),
    }
}

impl Tensors {
    pub(super) fn open(source: &Source) -> Result<Self> {
        let (mut entries, mut folder) = (BTreeMap::new(), PathBuf::new());
        for file in files(source)? {
            let bytes = map(&file, None)?;
            if bytes.starts_with(b"version https://git-lfs") {
                return Err(Error::Invalid(format!(
                    "{} only stands for the weights: run `git lfs pull`",
                    file.display()
                )));
            }
            let (header, metadata) =
                SafeTensors::read_metadata(&bytes).map_err(|error| Error::damaged(&file, error))?;
            for (name, info) in metadata.tensors() {
                let entry = Entry {
                    file: file.clone(),
                    data_start: size_of::<u64>() + header,
                    info: info.clone(),
                };
                if entries.insert(name.clone(), entry).is_some() {
                    return Err(Error::damaged(&file, format!("another shard has {name} too")));
                }
            }
            folder = file.with_file_name("");
        }
        Ok(Self { entries, folder, random: None, loop_change: None })
    }

    pub fn random(precision: Precision, loop_change: Option<f32>) -> Self {
        Self {
            entries: BTreeMap::new(),
            folder: PathBuf::new(),
            random: Some(precision),
            loop_change,
        }
    }

    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let precision = self.precision(name)?;
        let Some(Entry { file, data_start, info }) = self.entries.remove(name) else {
            return Tensor::random(name, shape, precision, self.loop_change)
                .map_err(|error| Error::Invalid(error.to_string()));
        };
        if info.shape != shape {
            let reason = format!("{name} is {:?}, and the config needs {shape:?}", info.shape);
            return Err(Error::damaged(&file, reason));
        }
        let (start, end) = info.data_offsets;
        Ok(Tensor { precision, bytes: map(&file, Some(data_start + start..data_start + end))? })
    }

    pub fn precision(&self, name: &str) -> Result<Precision> {
        match self.entries.get(name).map(|entry| entry.info.dtype) {
            Some(safetensors::Dtype::F32) => Ok(Precision::F32),
            Some(safetensors::Dtype::F16) => Ok(Precision::F16),
            Some(safetensors::Dtype::BF16) => Ok(Precision::Bf16),
            Some(other) => Err(Error::Unsupported(format!("{other:?} weights in {name}"))),
            None => self.random.ok_or_else(|| {
                Error::damaged(&self.folder, format!("the tensor {name} is missing"))
            }),
        }
    }

    /// Refuses a tensor that was not taken, such as a bias: it stands for arithmetic left undone.
    pub fn finish(self) -> Result<()> {
        // Some checkpoints also store a tied head, or RoPE's frequencies.
        let is_derived = |name: &str| name == "lm_head.weight" || name.ends_with(".inv_freq");
        match self.entries.into_keys().find(|name| !is_derived(name)) {
            Some(name) => Err(Error::Unsupported(format!("the tensor {name}"))),
            None => Ok(()),
        }
    }
}

fn map(path: &Path, part: Option<Range<usize>>) -> Result<Mmap> {
    let mut options = MmapOptions::new();
    if let Some(part) = part {
        options.offset(part.start as u64).len(part.len()).populate();
    }
    // SAFETY: the map is only read, and nothing rewrites a checkpoint while it loads.
    let map = File::open(path).and_then(|file| unsafe { options.map(&file) });
    map.map_err(|error| Error::damaged(path, error))
}
