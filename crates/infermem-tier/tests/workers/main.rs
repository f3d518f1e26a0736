//! A manager and a worker, for an engine that describes its blocks itself.

mod engine;
mod layout;
mod moving;
mod pinning;
