//! Finding or building the libraries.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, io};

/// A folder with `libcuda.so`, `libcuda.so.1` and `libcudart.so`.
///
/// It is `INFERMEM_CUDASIM` if that is set. Otherwise cargo builds the libraries under
/// `target/cudasim`, once for each process. `libcuda.so` is a link, and a copy of the folder must
/// keep it one.
///
/// # Panics
///
/// If the build fails.
pub fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = env::var_os("INFERMEM_CUDASIM").map_or_else(build, std::path::absolute);
        folder.unwrap_or_else(|error| panic!("cannot build the simulated CUDA driver: {error}"))
    })
}

fn build() -> io::Result<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?;
    let target =
        root.join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())).join("cudasim");
    fs::create_dir_all(&target)?;
    let lock = fs::File::create(target.join("lock"))?;
    lock.lock()?;

    let output = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
        .args([
            "build",
            "--quiet",
            "-p",
            "infermem-cudasim-driver",
            "-p",
            "infermem-cudasim-runtime",
        ])
        .arg("--target-dir")
        .arg(&target)
        .env_remove("CARGO_BUILD_TARGET")
        .current_dir(&root)
        .output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
    }

    // Each build gets a folder of its own, so that no file changes under a running test.
    let driver = target.join("debug/libinfermem_cudasim_driver.so");
    let runtime = target.join("debug/libinfermem_cudasim_runtime.so");
    let mut hasher = DefaultHasher::new();
    (driver.metadata()?.modified()?, runtime.metadata()?.modified()?).hash(&mut hasher);
    let folder = target.join(format!("lib-{:016x}", hasher.finish()));
    if !folder.join("libcuda.so").exists() {
        fs::create_dir_all(&folder)?;
        fs::copy(driver, folder.join("libcuda.so.1"))?;
        fs::copy(runtime, folder.join("libcudart.so"))?;
        #[cfg(unix)]
        std::os::unix::fs::symlink("libcuda.so.1", folder.join("libcuda.so"))?;
    }
    Ok(folder)
}
