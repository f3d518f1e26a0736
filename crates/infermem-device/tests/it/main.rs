//! Tests through the public API.

mod alloc_events;
mod auto_traits;
mod buffers;
mod host;
mod races;
mod reservations;
mod view_plan;
mod wrappers;

type Outcome = Result<(), Box<dyn std::error::Error>>;
