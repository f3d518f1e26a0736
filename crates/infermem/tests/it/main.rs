//! `KvCache` through its public API.

mod building;
mod layouts;
mod ordering;
