//! `cargo xtask candle`.

use anyhow::Result;

use crate::cargo::{Run, standalone};

/// Its workspace in `xtask/standalone`.
pub const NAME: &str = "candle";

/// candle is slow to build, so `cargo xtask lint` leaves it out and this one build lints as well.
pub fn run() -> Result<()> {
    standalone(NAME, "run --locked").env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver").run()
}
