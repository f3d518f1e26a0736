//! The infermem command.

fn main() {}
