//! `cargo xtask install`: the `infermem` command, and the library that `infermem trace` preloads.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::cargo::{Run, cargo};

/// Cargo installs no shared library, so both are built and copied here.
pub fn run(root: Option<PathBuf>) -> Result<()> {
    let from_env =
        ["CARGO_INSTALL_ROOT", "CARGO_HOME"].into_iter().find_map(env::var_os).map(PathBuf::from);
    let root = root.or(from_env).or_else(|| Some(env::home_dir()?.join(".cargo")));
    let bin = root.context("there is no home folder; pass --root DIR")?.join("bin");
    fs::create_dir_all(&bin).with_context(|| format!("cannot create {}", bin.display()))?;

    for artifact in
        cargo("build --locked --release --package infermem-cli --package infermem-preload")
            .artifacts()?
    {
        let is_library = artifact["target"]["name"] == "infermem_preload";
        let file = if is_library { &artifact["filenames"][0] } else { &artifact["executable"] };
        let Some(file) = file.as_str().map(PathBuf::from) else { continue };
        let installed = bin.join(file.file_name().context("no file name")?);
        // Writing over a file that a process has mapped would crash that process.
        let staged = installed.with_extension("new");
        fs::copy(&file, &staged)
            .and_then(|_| fs::rename(&staged, &installed))
            .with_context(|| format!("cannot write {}", installed.display()))?;
        println!("{}", installed.display());
    }
    Ok(())
}
