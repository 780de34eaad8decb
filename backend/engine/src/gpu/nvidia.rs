//! What CUDA needs at run time: a driver, NVRTC and its headers. CubeCL panics without them.

use std::{env, fs, path::PathBuf};

use cubecl::cuda::install::cuda_path;
use cudarc::{driver, nvrtc};

const REMEDY: &str = "Install the CUDA toolkit or looplens's `cuda12` or `cuda13` extra, or set CUDA_PATH to a folder with an `include` and a `lib`";

/// A folder that does for `CUDA_PATH`, made of links into NVIDIA's wheels, if the Python environment
/// that holds this program has them all. PyTorch brings only some.
#[cfg(unix)]
pub fn toolkit_from_wheels() -> Option<PathBuf> {
    if env::var_os("CUDA_PATH").is_some() {
        return None;
    }
    let prefix = env::current_exe().ok()?.parent()?.parent()?.to_owned();
    let find = |pattern: &str| {
        let within = glob::Pattern::escape(&prefix.to_string_lossy());
        glob::glob(&format!("{within}/lib/python3*/*-packages/nvidia/{pattern}"))
            .into_iter()
            .flatten()
            .flatten()
    };
    // CUDA 13's wheels share one folder, and CUDA 12's have one each.
    let is_whole = |folder: &str| {
        let of_each_wheel = [
            "lib/libnvrtc.so.*",
            "include/cuda_fp16.h",
            "include/crt/mma.h",
            "include/**/cuda/barrier",
        ];
        of_each_wheel.iter().all(|file| find(&format!("{folder}/{file}")).next().is_some())
    };
    if !is_whole("cuda_*") {
        return find("cu13").next().filter(|_| is_whole("cu13"));
    }
    let files: Vec<_> = find("cuda_nvrtc/lib/*").chain(find("cuda_*/include/*")).collect();
    let toolkit = super::cache_folder()?
        .join(format!("cuda-{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{files:?}").as_bytes())));
    for file in &files {
        let folder = toolkit.join(file.parent()?.file_name()?);
        // A link that is there already is the same link.
        let _ = fs::create_dir_all(&folder)
            .and(std::os::unix::fs::symlink(file, folder.join(file.file_name()?)));
    }
    Some(toolkit)
}

pub fn has_card() -> Result<(), String> {
    // SAFETY: this only tries to load the driver's library.
    if !unsafe { driver::sys::is_culib_present() } {
        return Err(
            "there is no NVIDIA driver (libcuda). Install one, or in Colab choose a GPU runtime"
                .into(),
        );
    }
    match driver::CudaContext::device_count() {
        Ok(1..) => Ok(()),
        Ok(_) => {
            Err("the NVIDIA driver sees no card. Check nvidia-smi and CUDA_VISIBLE_DEVICES".into())
        }
        Err(error) => Err(format!(
            "the NVIDIA driver cannot start ({:?}). Check nvidia-smi and CUDA_VISIBLE_DEVICES",
            error.0
        )),
    }
}

/// The version of NVRTC, if it can compile kernels that this driver will take.
pub fn compiler() -> Result<String, String> {
    let toolkit = cuda_path().unwrap_or_default();
    let files = ["lib64", "lib"]
        .into_iter()
        .flat_map(|folder| toolkit.join(folder).canonicalize()?.read_dir())
        .flatten()
        .flatten();
    let is_nvrtc =
        |name: &str| name.starts_with("libnvrtc.so.") || name.starts_with("libnvrtc-builtins.so.");
    let libraries = files
        .filter(|file| toolkit.is_absolute() && file.file_name().to_str().is_some_and(is_nvrtc));
    let (mut major, mut minor, mut supported) = (0, 0, 0);
    // SAFETY: these load NVIDIA's libraries, and then ask for versions through valid pointers.
    unsafe {
        // Once they are loaded by their paths, cudarc and NVRTC find them by their names.
        libraries.for_each(|file| std::mem::forget(libloading::Library::new(file.path())));
        if !nvrtc::sys::is_culib_present() {
            return Err(format!("NVRTC (libnvrtc 12 or 13) is missing. {REMEDY}"));
        }
        nvrtc::sys::nvrtcVersion(&mut major, &mut minor);
        driver::sys::cuDriverGetVersion(&mut supported);
    }
    if !toolkit.join("include/cuda_fp16.h").exists() {
        return Err(format!("CUDA's headers are missing. {REMEDY}"));
    }
    let driver = (supported / 1000, supported % 1000 / 10);
    if (major, minor) > driver {
        let (driver_major, driver_minor) = driver;
        return Err(format!(
            "NVRTC {major}.{minor} is newer than the driver's CUDA {driver_major}.{driver_minor}. Update the driver, or set CUDA_PATH to an older toolkit"
        ));
    }
    Ok(format!("nvrtc-{major}.{minor}"))
}

pub fn free_memory() -> Result<usize, String> {
    let asked = driver::CudaContext::new(0).and_then(|_current| driver::result::mem_get_info());
    asked
        .map(|(free, _)| free)
        .map_err(|error| format!("the card cannot be opened ({:?}). Check nvidia-smi", error.0))
}
