//! Tests through the public API alone.

mod bad_input;
mod metadata;
mod naive;
mod scale;
