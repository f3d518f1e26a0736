//! The crates of the workspace, as cargo describes them.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::cargo::{Run, cargo};

#[derive(Clone)]
pub struct Member {
    pub name: String,
    pub folder: PathBuf,
    /// Its entry in `cargo metadata`.
    pub metadata: Value,
}

impl Member {
    pub fn is_published(&self) -> bool {
        self.metadata["publish"].is_null()
    }

    pub fn features(&self) -> impl Iterator<Item = &str> {
        self.metadata["features"].as_object().into_iter().flatten().map(|(name, _)| name.as_str())
    }

    pub fn dependencies(&self) -> impl Iterator<Item = &Value> {
        self.metadata["dependencies"].as_array().expect("cargo always lists them").iter()
    }
}

pub fn all() -> Result<Vec<Member>> {
    of(&mut cargo("metadata"))
}

/// The members of any workspace. `metadata` is `cargo metadata` there.
pub fn of(metadata: &mut Command) -> Result<Vec<Member>> {
    let metadata = metadata.args(["--format-version", "1", "--no-deps"]).json()?;
    let member = |package: &Value| {
        Some(Member {
            name: package["name"].as_str()?.to_owned(),
            folder: Path::new(package["manifest_path"].as_str()?).parent()?.to_owned(),
            metadata: package.clone(),
        })
    };
    let packages = metadata["packages"].as_array();
    packages
        .and_then(|all| all.iter().map(member).collect())
        .context("cannot read cargo's metadata")
}

pub fn published() -> Result<Vec<Member>> {
    Ok(all()?.into_iter().filter(Member::is_published).collect())
}

/// The arguments that make a cargo command act on these.
pub fn select(members: &[Member]) -> impl Iterator<Item = &str> {
    members.iter().flat_map(|member| ["--package", &member.name])
}

/// Every file under a folder, at any depth.
pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))? {
        let path = entry?.path();
        if path.is_dir() { found.extend(files(&path)?) } else { found.push(path) }
    }
    Ok(found)
}
