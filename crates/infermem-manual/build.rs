//! Writes the manual's Rust examples to a file that the test includes.

#[path = "tests/manual/examples.rs"]
mod examples;
#[path = "tests/manual/page.rs"]
mod page;

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../README.md");
    println!("cargo::rerun-if-changed=../../CHANGELOG.md");
    println!("cargo::rerun-if-changed=../../docs");
    println!("cargo::rustc-env=RUSTC={}", env::var("RUSTC")?);
    let code = page::manual()?.iter().map(examples::functions).collect::<Result<String, _>>()?;
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("examples.rs"), code)?)
}
