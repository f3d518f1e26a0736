//! A `TieredManager` and a separate `Worker` for each of two ranks, as an engine with a process for
//! each would have them. Every plan and report is serialised.

mod engine;
mod late;
mod random;
mod rank;
mod refusals;
mod replacing;
mod sequences;
mod stores;

use super::{heads, rig, store};
