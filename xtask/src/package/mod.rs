//! `cargo xtask package`: what a user gets from a registry, and from a git URL.

mod contents;
mod python;
mod user;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use self::user::{Source, User};
use crate::{
    cargo::{Run, cargo, root},
    members::{self, Member},
};

/// All that matters here is that it builds and runs.
const QUICK: [(&str, &str); 2] = [("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0")];

pub fn run() -> Result<()> {
    let members = members::published()?;
    members.iter().try_for_each(contents::check_metadata)?;

    // Cargo takes a packaged version never to change, so with a folder that it had seen before it
    // would verify each crate against its siblings as they were then.
    let scratch = tempfile::Builder::new().prefix("infermem-package-").tempdir()?;
    let (scratch, target) = (scratch.path(), scratch.path().join("target"));
    cargo("package --locked --allow-dirty --target-dir")
        .arg(&target)
        .args(members::select(&members))
        .envs(QUICK)
        .run()?;

    let mut packages = Vec::new();
    for member in &members {
        let folder = unpack(member, &target, scratch)?;
        let len_bytes = contents::check_files(&folder).with_context(|| member.name.clone())?;
        println!("ok      {}: {} KiB unpacked", member.name, len_bytes.div_ceil(1024));
        packages.push((member.name.clone(), folder));
    }

    let repository = snapshot(scratch)?;
    for (name, source) in
        [("packages", Source::Packages(packages)), ("git", Source::Git(repository.clone()))]
    {
        let user = User { folder: scratch.join(name), target: &target, source };
        user.try_everything().with_context(|| format!("from {name}"))?;
        println!("ok      from {name}: a consumer runs, and the command installs and runs");
    }
    python::try_everything(scratch, &target, &repository)?;
    println!("package: {} crates and the Python package passed", members.len());
    Ok(())
}

fn unpack(member: &Member, target: &Path, scratch: &Path) -> Result<PathBuf> {
    let version = member.metadata["version"].as_str().context("no version")?;
    let name = format!("{}-{version}", member.name);
    let archive = target.join(format!("package/{name}.crate"));
    Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(scratch).run()?;
    Ok(scratch.join(name))
}

/// Commits the working tree to a new repository, and returns its URL. The checkout itself would
/// not do: it may be shallow, and lacks the uncommitted changes that the packages have.
fn snapshot(scratch: &Path) -> Result<String> {
    let repository = scratch.join("infermem.git");
    fs::create_dir(&repository)?;
    let commit = "-c user.name=xtask -c user.email=xtask@example.invalid \
                  commit --quiet --no-verify --no-gpg-sign --message snapshot";
    for args in ["init --quiet", "add --all", commit] {
        Command::new("git")
            .args(args.split(' '))
            .env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", root())
            // A git hook sets it, to the checkout's own.
            .env_remove("GIT_INDEX_FILE")
            .current_dir(root())
            .run()?;
    }
    Ok(format!("file://{}", repository.display()))
}
