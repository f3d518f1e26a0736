//! `cargo xtask lint`.

use std::fs;

use anyhow::Result;

use crate::{
    candle,
    cargo::{Run, cargo, root, standalone},
    python,
};

const FORMAT: &str = "fmt --all --check";
const CLIPPY: &str = "clippy --workspace --locked --all-targets --all-features -- -D warnings";

pub fn run() -> Result<()> {
    cargo(FORMAT).run()?;
    python::lint()?;
    cargo(CLIPPY).run()?;
    cargo("doc --workspace --locked --all-features --no-deps --document-private-items")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    cargo("test --locked --package xtask -- layering hidden::").run()?;
    for entry in fs::read_dir(root().join("xtask/standalone"))? {
        let name = entry?.file_name();
        let name = name.to_string_lossy();
        standalone(&name, FORMAT).run()?;
        if name == candle::NAME {
            println!("skipped clippy on {name}: `cargo xtask candle` runs it");
        } else {
            standalone(&name, CLIPPY).run()?;
        }
    }
    Ok(())
}
