//! Chooses a device, sizes the cache for it, and puts a model there.

use std::{
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
};

use shared::{
    geometry::{Family, Geometry},
    study::{Device, Dtype, ModelSettings},
};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Checkpoint, Engine, Error, Footprint, Result,
    check::{LONG_PROMPT, PROMPT, compare_on},
    checkpoint::{Config, EMBEDDING, Precision, Tensors},
    cpu::Cpu,
    error::require,
    footprint::free_memory,
    forward::Model,
    gpu::{
        self, Gpu,
        adapter::{self, Adapter},
    },
    kernels::Kernels,
    plan::PAGE,
    scheduler::MAX_SEQUENCES,
    weights,
};

/// The cache on a GPU that does not tell how much memory is free.
const BLIND_CACHE: usize = 2 << 30;
/// Left free on a GPU, for activations, logits and the driver.
const GPU_MARGIN: usize = 768 << 20;

/// All that makes an engine, but its weights and its device.
pub(crate) struct Blueprint<'a> {
    pub config: &'a Config,
    pub geometry: Geometry,
    pub dtype: Dtype,
    pub stored: Precision,
    pub cache_tokens: Option<usize>,
}

impl Engine {
    pub fn load(checkpoint: &Checkpoint, settings: &ModelSettings) -> Result<Self> {
        Self::from_tensors(&checkpoint.config, settings, || checkpoint.tensors())
    }

    /// A model of a config's shape with random weights, for timing. A small `loop_change` makes
    /// Ouro's loops agree, as trained ones mostly do.
    pub fn with_random_weights(
        config: &Config,
        settings: &ModelSettings,
        loop_change: Option<f32>,
    ) -> Result<Self> {
        Self::from_tensors(config, settings, || Ok(Tensors::random(config.stored, loop_change)))
    }

    fn from_tensors(
        config: &Config,
        settings: &ModelSettings,
        tensors: impl Fn() -> Result<Tensors>,
    ) -> Result<Self> {
        let geometry = config.looped(settings)?;
        require!(
            settings.cache_tokens.is_none_or(|tokens| tokens <= u32::MAX as usize),
            "no memory holds such a cache"
        );
        // A device that was asked for and is missing is reported before any download.
        let asked = match settings.device {
            Device::Cuda => Some(Adapter::cuda()),
            Device::Wgpu => Some(Adapter::wgpu(true)),
            Device::Auto | Device::Cpu => None,
        };
        let unusable =
            |reason| Error::Invalid(format!("{} cannot be used: {reason}", settings.device));
        let asked = asked.transpose().map_err(unusable)?;
        let stored = tensors()?.precision(EMBEDDING)?;
        let blueprint = Blueprint {
            config,
            geometry,
            dtype: settings.dtype,
            stored,
            cache_tokens: settings.cache_tokens,
        };
        if let Some(adapter) = asked {
            return blueprint
                .on_checked_gpu(&adapter, tensors()?)
                .map_err(|error| unusable(error.to_string()));
        }
        if settings.device == Device::Cpu {
            return blueprint.on_cpu(tensors()?);
        }

        let mut passed_over = Vec::new();
        let gpus: [(_, fn() -> _); 2] =
            [(Device::Cuda, Adapter::cuda), (Device::Wgpu, || Adapter::wgpu(false))];
        let on_gpu = gpus.into_iter().find_map(|(device, find)| {
            let load = |adapter| blueprint.on_checked_gpu(&adapter, tensors()?);
            let loaded =
                find().and_then(|adapter| load(adapter).map_err(|error| error.to_string()));
            loaded.map_err(|reason| passed_over.push((device, reason))).ok()
        });
        let mut engine = on_gpu.map_or_else(|| blueprint.on_cpu(tensors()?), Ok)?;
        engine.passed_over = passed_over;
        Ok(engine)
    }
}

impl Blueprint<'_> {
    fn precision(&self) -> Precision {
        Precision::choose(self.dtype, self.stored).1
    }

    /// The cache may take two thirds of the spare memory. Its pages cost nothing until they are used.
    pub fn on_cpu(&self, tensors: Tensors) -> Result<Engine> {
        let footprint =
            Footprint::new(&self.geometry, self.config.tied_head, self.stored, self.precision());
        let free = free_memory();
        let spare =
            Cpu::less_padding(free.saturating_sub(footprint.weights) / 3 * 2, &self.geometry);
        let tokens = self.cache_size(&footprint, Some(free), spare, usize::MAX)?;
        self.on(Cpu, Cpu::describe(), footprint, tokens, tensors)
    }

    pub fn on_gpu(
        &self,
        adapter: &Adapter,
        tensor_cores: bool,
        tensors: Tensors,
    ) -> Result<Engine> {
        let (model, precision) = (&self.geometry, self.precision());
        require!(
            model.head_dim <= gpu::MAX_HEAD_DIM,
            "its kernels take heads of up to {}",
            gpu::MAX_HEAD_DIM
        );
        require!(
            adapter.has_f16 || precision != Precision::F16,
            "{} has no f16. Use --dtype bf16 or f32",
            adapter.name
        );
        let footprint = Footprint::new(model, self.config.tied_head, precision, precision);
        let free = adapter.free_memory.map(|free| free.saturating_sub(GPU_MARGIN));
        let spare =
            free.map_or(BLIND_CACHE, |free| free.saturating_sub(footprint.weights) / 10 * 9);
        // A layer's pages are one buffer, which kernels index with 32 bits.
        let most = adapter.largest_buffer.min(u32::MAX as usize)
            / gpu::page_bytes(model, precision)
            / model.loops
            * PAGE;
        let tokens = self.cache_size(&footprint, free, spare, most)?;
        let name =
            format!("{}{}", adapter.name, if tensor_cores { " with tensor cores" } else { "" });
        let built = catch_unwind(AssertUnwindSafe(|| {
            self.on(
                Gpu::new(adapter.device.clone(), tensor_cores),
                name,
                footprint,
                tokens,
                tensors,
            )
        }));
        adapter::last_panic().map_or_else(
            || built.unwrap_or(Err(Error::Device("a panic".into()))),
            |panic| Err(Error::Device(panic)),
        )
    }

    /// The first use of a card runs its kernels against the CPU's, and the verdict is kept.
    fn on_checked_gpu(&self, adapter: &Adapter, tensors: Tensors) -> Result<Engine> {
        let build =
            std::env::current_exe().and_then(fs::metadata).and_then(|exe| exe.modified()).ok();
        let subject = format!(
            "{} {:?} {} {build:?}",
            adapter.identity,
            self.precision(),
            self.geometry.head_dim
        );
        let record = gpu::cache_folder()
            .map(|folder| folder.join(format!("checked-{:016x}", xxh3_64(subject.as_bytes()))));
        let may_use_cores = adapter.has_tensor_cores && self.precision() == Precision::F16;
        // What is wrong with the tensor cores, if anything. It is quoted, so a cut record is no verdict.
        let fault = match record
            .as_ref()
            .and_then(|path| serde_json::from_slice(&fs::read(path).ok()?).ok())
        {
            Some(fault) => fault,
            None => {
                let with_cores = may_use_cores.then(|| check_kernels(self, adapter, true));
                if !matches!(with_cores, Some(Ok(()))) {
                    check_kernels(self, adapter, false)?;
                }
                let fault = with_cores
                    .and_then(Result::err)
                    .map(|error| error.to_string())
                    .unwrap_or_default();
                // Without the record, the check only runs again.
                let _ = record.map(|path| fs::write(path, serde_json::json!(fault).to_string()));
                fault
            }
        };
        let mut engine = self.on_gpu(adapter, may_use_cores && fault.is_empty(), tensors)?;
        engine
            .device
            .extend((!fault.is_empty()).then(|| format!(" without its tensor cores, as {fault}")));
        Ok(engine)
    }

    /// In tokens: what was asked for, if it fits in `free`, or else what `spare` bytes hold.
    fn cache_size(
        &self,
        footprint: &Footprint,
        free: Option<usize>,
        spare: usize,
        most: usize,
    ) -> Result<usize> {
        let affordable = spare / footprint.of_pages(footprint.pages_for(PAGE)) * PAGE;
        let tokens = self
            .cache_tokens
            .unwrap_or(affordable.min(MAX_SEQUENCES * self.geometry.context).min(most).max(PAGE));
        require!(tokens <= most, "this device's buffers hold a cache of at most {most} tokens");
        let [weights, cache, free] = [
            footprint.weights,
            footprint.of_pages(footprint.pages_for(tokens)),
            free.unwrap_or(usize::MAX),
        ]
        .map(|bytes| bytes >> 20);
        require!(
            weights + cache <= free,
            "the weights need {weights} MiB and the cache {cache} MiB, but {free} MiB are free"
        );
        Ok(tokens)
    }

    fn on<K: Kernels + 'static>(
        &self,
        kernels: K,
        device: String,
        footprint: Footprint,
        tokens: usize,
        tensors: Tensors,
    ) -> Result<Engine> {
        let ((dtype, precision), pages) =
            (Precision::choose(self.dtype, self.stored), footprint.pages_for(tokens));
        let (weights, constants) = weights::load(&kernels, self.config, tensors, precision)?;
        let model = Box::new(Model::new(kernels, self.geometry.clone(), weights, pages, precision));
        Ok(Engine::new(model, constants, pages, self.geometry.clone(), footprint, dtype, device))
    }
}

/// Runs every kernel on small random models with awkward sizes and the real model's head size.
fn check_kernels(real: &Blueprint, adapter: &Adapter, tensor_cores: bool) -> Result<()> {
    for (family, core) in [(Family::Ouro, 0..1), (Family::Llama { step: None }, 1..2)] {
        let (layers, sizes) = (core.end + core.start, real.geometry.clone());
        let geometry = Geometry {
            family,
            layers,
            core,
            loops: 2,
            hidden: 68,
            intermediate: 270,
            heads: 4,
            kv_heads: 2,
            vocab: 301,
            context: 512,
            ..sizes
        };
        let config = Config { geometry: geometry.clone(), ..real.config.clone() };
        let small = Blueprint { config: &config, geometry, cache_tokens: Some(1024), ..*real };
        let mut device = small.on_gpu(adapter, tensor_cores, Tensors::random(real.stored, None))?;
        let mut cpu = small.on_cpu(Tensors::random(real.stored, None))?;
        let compared = catch_unwind(AssertUnwindSafe(|| {
            compare_on(
                &mut device,
                &mut cpu,
                if family == Family::Ouro { LONG_PROMPT } else { PROMPT },
            )
        }));
        let comparison =
            compared.map_err(|_| Error::Device(adapter::last_panic().unwrap_or_default()))??;
        require!(
            comparison.fault().is_none(),
            "{} disagrees with the CPU: {}",
            adapter.name,
            comparison.fault().unwrap_or_default()
        );
    }
    Ok(())
}

/// Each kind of device, with its name or the reason that it cannot be used.
pub fn devices() -> Vec<(Device, Result<String, String>)> {
    let name = |adapter: Result<Adapter, String>| adapter.map(|adapter| adapter.name);
    vec![
        (Device::Cuda, name(Adapter::cuda())),
        (Device::Wgpu, name(Adapter::wgpu(true))),
        (Device::Cpu, Ok(Cpu::describe())),
    ]
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Software Vulkan has no tensor cores, so cubek's plain kernel stands in for theirs.
    #[test]
    fn the_path_that_feeds_tensor_cores_agrees_with_the_cpu() {
        let id = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/ouro-tiny").into();
        let config =
            Config::open(&ModelSettings { id, ..ModelSettings::default() }, Arc::new(|_, _, _| {}))
                .unwrap();
        let blueprint = Blueprint {
            config: &config,
            geometry: config.geometry.clone(),
            dtype: Dtype::F16,
            stored: Precision::Bf16,
            cache_tokens: None,
        };
        check_kernels(&blueprint, &Adapter::wgpu(true).unwrap(), true).unwrap();
    }
}
