//! `cargo xtask fuzz`: cargo-fuzz on the decoder and the framing.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::cargo::{Run, root, standalone, target};

const CARGO_FUZZ_VERSION: &str = "0.13.2";
/// Caps on the process and on one allocation, and on an input's time and size. The sanitizer
/// itself takes about 500 MB.
const CAPS: [&str; 4] =
    ["-rss_limit_mb=2048", "-malloc_limit_mb=64", "-timeout=20", "-max_len=140000"];
/// What the `decode` target splits its input at.
const SEPARATOR: &[u8] = b"\xc1FRAME";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Target {
    /// Messages, as dynamic values and as derived types
    Decode,
    /// Streams of messages
    Framing,
}

impl Target {
    fn name(self) -> &'static str {
        match self {
            Self::Decode => "decode",
            Self::Framing => "framing",
        }
    }

    /// A message as an input of this target.
    fn seed(self, frames: &[Vec<u8>]) -> Vec<u8> {
        match self {
            Self::Decode => frames.join(SEPARATOR),
            Self::Framing => {
                let mut stream = [*b"IMW1", (frames.len() as u32).to_le_bytes()].concat();
                stream.extend(frames.iter().flat_map(|frame| (frame.len() as u64).to_le_bytes()));
                stream.extend(frames.concat());
                stream
            }
        }
    }
}

pub fn run(only: Option<Target>, seconds: u32) -> Result<()> {
    let tool = install()?;
    // cargo-fuzz has no `--locked`.
    standalone("fuzz", "fetch --locked").run()?;
    let mut messages = fixtures()?;
    // No fixture has a frame that outgrows the reader's first reservation.
    messages.push(vec![b"\x93\xa5uint8\x91\xce\0\x01\x10\0\x01".to_vec(), vec![7; 0x1_1000]]);
    for &each in Target::value_variants().iter().filter(|&&t| only.is_none_or(|only| only == t)) {
        let folder = target().join("fuzz").join(each.name());
        let corpus = folder.join("corpus");
        fs::create_dir_all(&corpus)
            .with_context(|| format!("cannot create {}", corpus.display()))?;
        for (index, frames) in messages.iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), each.seed(frames))?;
        }
        Command::new(&tool)
            .args(["run", "--debug-assertions", "--codegen-units=16", "--fuzz-dir"])
            .arg(root().join("xtask/standalone/fuzz"))
            .arg("--target-dir")
            .arg(target().join("standalone"))
            .arg(each.name())
            .arg(&corpus)
            .arg("--")
            .args(CAPS)
            .args(["-print_funcs=0", "-print_final_stats=1"])
            .arg(format!("-max_total_time={seconds}"))
            .arg(format!("-artifact_prefix={}/", folder.display()))
            // The address sanitizer is unstable, and libFuzzer needs it to cap an allocation.
            .env("RUSTC_BOOTSTRAP", "1")
            .run()
            .with_context(|| format!("any input that failed is in {}", folder.display()))?;
        println!("fuzz: {} found nothing in {seconds} s", each.name());
    }
    Ok(())
}

fn install() -> Result<PathBuf> {
    let prefix = target().join("cargo-fuzz");
    let tool = prefix.join("bin/cargo-fuzz");
    if !tool.exists() {
        Command::new("cargo")
            .args(["install", "cargo-fuzz", "--locked", "--debug", "--version", CARGO_FUZZ_VERSION])
            .arg("--root")
            .arg(&prefix)
            .run()?;
    }
    Ok(tool)
}

/// The frames of each message that the wire crate's tests have.
fn fixtures() -> Result<Vec<Vec<Vec<u8>>>> {
    let mut messages = Vec::new();
    for version in folders(&root().join("crates/infermem-wire/tests/fixtures"))? {
        for case in folders(&version)? {
            let paths = (0..).map(|index| case.join(format!("{index}.bin")));
            messages
                .push(paths.take_while(|p| p.exists()).map(fs::read).collect::<Result<_, _>>()?);
        }
    }
    ensure!(!messages.is_empty(), "there are no fixtures to seed the corpus with");
    Ok(messages)
}

fn folders(parent: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(parent).with_context(|| format!("cannot read {}", parent.display()));
    let mut paths = entries?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.is_dir());
    paths.sort();
    Ok(paths)
}
