//! Development tasks for the infermem workspace.

fn main() {}
