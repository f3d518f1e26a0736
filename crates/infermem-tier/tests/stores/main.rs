//! The stores of this machine, and the suite that checks them, through the public API.

mod host;
mod suite;
