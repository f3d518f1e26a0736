//! The store on a file system that misbehaves. `tests/stores` has it on a real one.

mod damage;
mod faults;
mod memory;
mod waiting;
