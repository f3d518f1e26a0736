//! Tests through the public API.

mod baseline;
mod failures;
mod reuse;

type Outcome = Result<(), Box<dyn std::error::Error>>;
