//! A new user, outside the checkout and with none of its lock file.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::QUICK;
use crate::cargo::{Run, bare};

const CLI: &str = "infermem-cli";
const LIBRARY: &str = "libinfermem_preload.so";

pub enum Source {
    /// Each crate's name and unpacked package, which stands in for the registry's copy.
    Packages(Vec<(String, PathBuf)>),
    /// A repository's URL.
    Git(String),
}

pub struct User<'a> {
    /// The consumer's folder, which the command is installed into as well.
    pub folder: PathBuf,
    pub target: &'a Path,
    pub source: Source,
}

impl User<'_> {
    pub fn try_everything(&self) -> Result<()> {
        self.write_consumer()?;
        self.cargo("run").run()?;

        self.install()?;
        let report = self.infermem("replay --json --capacity-tokens 100k").json()?;
        ensure!(report["hit_tokens"].as_u64() > Some(0), "`infermem replay` hit nothing: {report}");
        if cfg!(target_os = "linux") { self.trace() } else { Ok(()) }
    }

    fn write_consumer(&self) -> Result<()> {
        let (dependency, patches) = match &self.source {
            Source::Packages(packages) => {
                let patch = |(name, path): &(_, _)| format!("{name} = {{ path = {path:?} }}\n");
                let version = concat!("version = \"", env!("CARGO_PKG_VERSION"), "\"");
                (version.to_owned(), packages.iter().map(patch).collect())
            }
            Source::Git(url) => (format!("git = {url:?}"), String::new()),
        };
        let manifest = format!(
            "[package]\nname = \"consumer\"\nedition = \"2024\"\n[workspace]\n[dependencies]\n\
             infermem = {{ {dependency} }}\ninfermem-preload = {{ {dependency} }}\n"
        );
        fs::create_dir_all(self.folder.join("src"))?;
        fs::write(self.folder.join("Cargo.toml"), manifest)?;
        fs::write(self.folder.join("patches.toml"), format!("[patch.crates-io]\n{patches}"))?;
        Ok(fs::write(self.folder.join("src/main.rs"), include_str!("consumer.rs"))?)
    }

    fn install(&self) -> Result<()> {
        let mut install = self.cargo("install --debug --root .");
        match &self.source {
            Source::Packages(packages) => {
                let (_, cli) = packages.iter().find(|(name, _)| name == CLI).context(CLI)?;
                install.arg("--path").arg(cli).run()
            }
            Source::Git(url) => install.args(["--git", url, CLI]).run(),
        }
    }

    /// Takes the steps that the README of `infermem-preload` gives.
    fn trace(&self) -> Result<()> {
        let mut trace = self.infermem(&format!("trace -- grep -q {LIBRARY} /proc/self/maps"));
        let missing = trace.output()?;
        ensure!(
            !missing.status.success()
                && String::from_utf8_lossy(&missing.stderr).contains("infermem-preload"),
            "`infermem trace` did not say that it lacks its library: {missing:?}"
        );
        self.cargo("build --package infermem-preload").run()?;
        fs::copy(self.target.join("debug").join(LIBRARY), self.folder.join("bin").join(LIBRARY))?;
        trace.run()
    }

    fn cargo(&self, args: &str) -> Command {
        let mut command = bare();
        command.args(args.split(' ')).arg("--config").arg(self.folder.join("patches.toml"));
        command.current_dir(&self.folder).env("CARGO_TARGET_DIR", self.target).envs(QUICK);
        command
    }

    fn infermem(&self, args: &str) -> Command {
        let mut command = Command::new(self.folder.join("bin/infermem"));
        command.args(args.split(' ')).current_dir(&self.folder);
        command
    }
}
