//! Finds a GPU, and says what it has or why it cannot be used.

use std::{
    panic,
    sync::{Mutex, Once},
};

use cubecl::{
    Device,
    config::{CubeClRuntimeConfig, RuntimeConfig},
    device::{CudaDevice, WgpuDevice, WgpuDeviceKind},
    prelude::*,
};
use half::f16;

use super::{nvidia, wide};

pub struct Adapter {
    pub device: Device,
    /// For people.
    pub name: String,
    /// Changes with the card and with the compiler.
    pub identity: String,
    /// None where the API does not tell.
    pub free_memory: Option<usize>,
    pub largest_buffer: usize,
    pub has_f16: bool,
    pub has_tensor_cores: bool,
}

static PANIC: Mutex<Option<String>> = Mutex::new(None);

/// A panic on a device's thread leaves stale bytes that read back as if all were well.
pub fn last_panic() -> Option<String> {
    PANIC.lock().ok()?.take()
}

impl Adapter {
    pub fn cuda() -> Result<Self, String> {
        nvidia::has_card()?;
        let (compiler, free) = (nvidia::compiler()?, nvidia::free_memory()?);
        Self::open(Device::Cuda(CudaDevice::new(0)), "cuda", &compiler, Some(free))
    }

    /// The best adapter. One that is software is slower than the CPU's own kernels.
    pub fn wgpu(allow_software: bool) -> Result<Self, String> {
        use WgpuDeviceKind::{Cpu, DiscreteGpu, IntegratedGpu, VirtualGpu};
        let rank = |device: &Device| match device {
            Device::Wgpu(WgpuDevice { kind: DiscreteGpu(_), .. }) => Some(0),
            Device::Wgpu(WgpuDevice { kind: IntegratedGpu(_) | VirtualGpu(_), .. }) => Some(1),
            Device::Wgpu(WgpuDevice { kind: Cpu, .. }) if allow_software => Some(2),
            _ => None,
        };
        let usable = Device::enumerate_all().into_iter().filter(|device| rank(device).is_some());
        let best = usable
            .min_by_key(rank)
            .ok_or("there is no Vulkan or Metal graphics card. Install its driver")?;
        Self::open(best, "wgpu", "wgsl", None)
    }

    fn open(
        device: Device,
        api: &str,
        compiler: &str,
        free_memory: Option<usize>,
    ) -> Result<Self, String> {
        prepare(compiler);
        let opened = panic::catch_unwind(|| device.client().properties_shared());
        let properties = opened.map_err(|_| {
            format!("the device cannot be opened ({})", last_panic().unwrap_or_default())
        })?;
        Ok(Self {
            device,
            name: format!("{api} ({})", properties.identity.name),
            identity: format!(
                "{api} {} {} {compiler}",
                properties.identity.name, properties.identity.fingerprint
            ),
            free_memory,
            largest_buffer: properties.memory.max_page_size as usize,
            has_f16: properties.supports_type(f16::elem_type_native()),
            has_tensor_cores: wide::has_tensor_cores(&properties),
        })
    }
}

/// Turns on the disk cache of compiled kernels, and starts to watch for panics.
fn prepare(compiler: &str) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let mut config = CubeClRuntimeConfig::default();
        if let Some(folder) =
            super::cache_folder().filter(|folder| std::fs::create_dir_all(folder).is_ok())
        {
            config.compilation.cache = true;
            config.environment.name = compiler.into();
            config.environment.path = cubecl::config::cache::CacheConfig::Directory(folder);
        }
        CubeClRuntimeConfig::try_set(config);
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if let Ok(mut first) = PANIC.lock() {
                first.get_or_insert(panic.payload_as_str().unwrap_or("a panic").into());
            }
            print(panic);
        }));
    });
}
