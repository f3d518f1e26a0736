//! One check against NVIDIA's `libcuda`, with no device. It prints what it found as a JSON string.
//! `cargo xtask conformance nvidia` runs it.

use anyhow::{Context, Result, bail, ensure};
use infermem_device::{Device, Error, cuda};
use libloading::Library;

/// As much of a function as a patch can change.
type Prologue = [u8; 16];

fn main() -> Result<()> {
    // SAFETY: the driver is made to be loaded like this.
    let driver = unsafe { Library::new("libcuda.so.1") }?;
    address(&driver, "cuGetExportTable").context("this is not NVIDIA's driver")?;
    let found = match std::env::args().nth(1).as_deref() {
        Some("symbols") => symbols(&driver)?,
        Some("hooks") => hooks(&driver)?,
        Some("no-device") => no_device()?,
        _ => bail!("name a check: symbols, hooks or no-device"),
    };
    println!("{found:?}");
    Ok(())
}

fn address(driver: &Library, name: &str) -> Result<*const Prologue> {
    // SAFETY: this only takes the symbol's address.
    Ok(*unsafe { driver.get(name) }.with_context(|| format!("the driver has no {name}"))?)
}

fn symbols(driver: &Library) -> Result<String> {
    let (called, hooked) = (cuda::SYMBOLS, infermem_hooks::SYMBOLS);
    called.iter().chain(hooked).try_for_each(|name| address(driver, name).map(drop))?;
    Ok(format!("all {} that we call and all {} that we hook", called.len(), hooked.len()))
}

fn hooks(driver: &Library) -> Result<String> {
    // SAFETY: a function's code is readable, and more code follows it.
    let read = |name: &&str| Ok(unsafe { address(driver, name)?.read_volatile() });
    let prologues = || infermem_hooks::SYMBOLS.iter().map(read).collect::<Result<Vec<_>>>();
    // SAFETY: this is the function's signature in `cuda.h`.
    let allocate = unsafe { driver.get::<extern "C" fn(&mut u64, usize) -> i32>("cuMemAlloc_v2") }?;

    let (before, status) = (prologues()?, allocate(&mut 0, 64));
    infermem_hooks::install()?;
    for ((name, before), after) in infermem_hooks::SYMBOLS.iter().zip(&before).zip(prologues()?) {
        ensure!(*before != after, "{name} was not patched");
    }
    let hooked_status = allocate(&mut 0, 64);
    ensure!(hooked_status == status, "cuMemAlloc gave {status}, but {hooked_status} once hooked");
    Ok(format!("{} entry points patched, and cuMemAlloc still gives {status}", before.len()))
}

fn no_device() -> Result<String> {
    match Device::cuda(0) {
        Err(error @ Error::NoDevice { .. }) => Ok(error.to_string()),
        other => bail!("expected no device, but got {other:?}"),
    }
}
