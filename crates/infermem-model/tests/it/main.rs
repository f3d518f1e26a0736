//! Layouts through their public API.

mod keys;
mod models;
mod placement;
mod refusals;
mod sharding;
mod waste;
