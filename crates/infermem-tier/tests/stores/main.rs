//! The stores of this machine, and the suite that checks them, through the public API.

#[cfg(unix)]
mod disk;
mod host;
#[cfg(unix)]
mod kills;
mod suite;
