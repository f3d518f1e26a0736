//! Finds the library, and names it in a way that the dynamic loader understands.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::Read,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

const NAME: &str = "libinfermem_preload.so";

/// The program's `LD_PRELOAD`: what is there already, then our library, since a sanitiser's
/// runtime insists on being first.
pub fn variable(given: Option<&Path>, temporary: &Path) -> Result<OsString> {
    let mut library = find(given)?;
    if !can_be_listed(&library) {
        let link = temporary.join(NAME);
        ensure!(
            can_be_listed(&link),
            "LD_PRELOAD cannot hold a space, a colon or a dollar sign, and both {} and the \
             temporary folder have one: move the library, or set TMPDIR",
            library.display()
        );
        symlink(&library, &link).with_context(|| format!("cannot make {}", link.display()))?;
        library = link;
    }
    let mut list = env::var_os("LD_PRELOAD").unwrap_or_default();
    if !list.is_empty() {
        list.push(":");
    }
    list.push(library);
    Ok(list)
}

fn find(given: Option<&Path>) -> Result<PathBuf> {
    let path = match given {
        Some(path) => std::path::absolute(path)?,
        None => {
            env::current_exe().context("cannot tell where this command is")?.with_file_name(NAME)
        }
    };
    let mut magic = Vec::new();
    File::open(&path).and_then(|file| file.take(4).read_to_end(&mut magic)).with_context(|| {
        format!(
            "the infermem-preload library is missing: `cargo install` installs no library. In a \
             checkout, `cargo xtask install` puts it beside this command. Without one, make a crate \
             that depends on infermem-preload, from the same source and version as this command, \
             and run `cargo build --release --package infermem-preload` there. Copy \
             target/release/{NAME} beside this command, or name it with --preload PATH. \
             Cannot read {}",
            path.display()
        )
    })?;
    ensure!(magic == b"\x7fELF", "{} is not a shared library", path.display());
    Ok(path)
}

/// The loader splits the list at spaces and colons, expands `$NAME`, and has no escapes.
fn can_be_listed(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte))
}
