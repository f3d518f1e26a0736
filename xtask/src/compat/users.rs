//! A workspace of programs that were written against the release, with today's libraries under it.
//!
//! It is the release's own workspace. Each library there is emptied and made to depend on today's,
//! so that only its tests, examples and benchmarks are left.

use std::{
    fmt::Write,
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::{
    Features,
    program::Program,
    release::{self, Release, cargo_in, edit},
};
use crate::{
    cargo::{Run, root},
    members::{self, Member},
};

const CRATES: &str = "users";

/// Tests that call `#[doc(hidden)]` items, which are outside the promise.
const PRIVATE_TESTS: [&str; 6] = [
    "infermem-device/tests/it/alloc_events.rs",
    "infermem-device/tests/it/reservations.rs",
    "infermem-device/tests/it/view_plan.rs",
    "infermem-events/tests/it/random.rs",
    "infermem-events/tests/it/tiers.rs",
    "infermem-tier/tests/metrics.rs",
];

pub struct Users<'a> {
    folder: PathBuf,
    release: &'a Release,
}

impl<'a> Users<'a> {
    pub fn new(release: &'a Release) -> Result<Self> {
        let folder = release::unpack(&root(), CRATES)?;
        let (manifest, crates) = (folder.join("Cargo.toml"), folder.join(CRATES));
        for today in members::published()? {
            let Some(old) = release.libraries().find(|old| old.name == today.name) else {
                continue;
            };
            let (old_path, new_path) =
                (format!("\"{CRATES}/{}\"", old.name), today.folder.display());
            edit(&manifest, &old_path, &format!("{:?}", new_path.to_string()))?;
            empty(old, &crates.join(&old.name))?;
        }
        for version in ["0.1.0", "=0.1.0"] {
            edit(&manifest, &format!("{{ version = \"{version}\", path"), "{ path")?;
        }
        // Today's crates may deprecate what these programs use.
        let lints = "[workspace.lints.rust]\n";
        edit(&manifest, lints, &format!("{lints}warnings = \"allow\"\n"))?;
        PRIVATE_TESTS.iter().try_for_each(|test| fs::write(crates.join(test), ""))?;
        fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
        Ok(Self { folder, release })
    }

    /// Type-checks `program`. With all features, the release's own programs are checked beside it.
    pub fn check(&self, program: &Program, features: Features) -> Result<()> {
        let package = self.folder.join(CRATES).join("every-item");
        fs::create_dir_all(package.join("src"))?;
        fs::write(package.join("src/lib.rs"), &program.source)?;
        fs::write(package.join("Cargo.toml"), self.manifest(program, features)?)?;

        let mut check = cargo_in(&self.folder, "check --quiet --keep-going")?;
        if features == Features::None {
            return check.args(["--package", "every-item"]).run();
        }
        for member in self.release.libraries() {
            let name = &member.name;
            check.args(member.features().map(|it| format!("--features={name}-users/{it}")));
        }
        check.args(["--workspace", "--all-targets"]).run()
    }

    fn manifest(&self, program: &Program, features: Features) -> Result<String> {
        let mut manifest = "[package]\nname = \"every-item\"\nedition = \"2024\"\n\n\
                            [lib]\ntest = false\nbench = false\n\n[dependencies]\n"
            .to_owned();
        let mut others = program.other_crates.clone();
        for member in self.release.libraries() {
            let on = Vec::from_iter(member.features().filter(|_| features == Features::All));
            writeln!(manifest, "{} = {{ workspace = true, features = {on:?} }}", member.name)?;
            // A user who names another crate's type has the version that the release asked for.
            for dependency in member.dependencies() {
                let (name, version) = (&dependency["name"], &dependency["req"]);
                if others.remove(&name.as_str().unwrap_or_default().replace('-', "_")) {
                    writeln!(
                        manifest,
                        "{name} = {{ version = {version}, default-features = false }}"
                    )?;
                }
            }
        }
        Ok(manifest)
    }
}

/// Turns a released library into a package whose tests use today's library of the same name.
fn empty(library: &Member, folder: &Path) -> Result<()> {
    fs::remove_dir_all(folder.join("src"))?;
    fs::create_dir(folder.join("src"))?;
    fs::write(folder.join("src/lib.rs"), "")?;

    let (name, path) = (&library.name, folder.join("Cargo.toml"));
    let mut manifest = fs::read_to_string(&path)?
        .replacen(&format!("name = \"{name}\""), &format!("name = \"{name}-users\""), 1)
        .replace("\n[dependencies]\n", &format!("\n[dependencies]\n{name}.workspace = true\n"))
        .replace("path = \".\"", "workspace = true");
    for feature in library.features() {
        let entry = format!("\n{feature} = [");
        manifest = manifest.replace(&entry, &format!("{entry}\"{name}/{feature}\", "));
    }
    Ok(fs::write(path, manifest)?)
}
