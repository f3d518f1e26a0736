//! A small reference engine built on infermem.

fn main() {}
