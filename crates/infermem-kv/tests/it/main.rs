//! Tests through the public API alone.

mod adaptive;
mod bad_input;
mod digests;
mod heap;
mod metadata;
mod naive;
mod scale;
