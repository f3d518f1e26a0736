//! Tiers, swapping and hand-off, with real bytes and real threads.

mod device_faults;
mod engines;
mod flushing;
mod full_tiers;
pub mod handoff;
mod heads;
mod loading;
mod prefixes;
mod queues;
mod random;
mod ranks;
pub mod rig;
mod scenarios;
mod slow_stores;
mod store;
mod store_faults;
mod swapping;
mod tenants;
mod test_tier;
mod workers;
