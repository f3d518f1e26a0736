//! Runs the engine's binary on a tiny model, against an independent forward pass.

mod events;
mod handoff;
mod input;
mod logging;
mod models;
mod reference;
mod sampling;
mod scheduling;
mod streaming;
mod tiers;
mod tiny;
