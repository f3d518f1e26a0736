//! Tests through the public API alone.

mod adaptive;
mod bad_input;
mod heap;
mod metadata;
mod naive;
mod scale;
