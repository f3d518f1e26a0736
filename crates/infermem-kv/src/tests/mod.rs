//! Tests that look inside the manager. After every call they [`audit`](audit::audit) it.

mod audit;
mod divergence;
mod engines;
mod harness;
mod host;
mod hybrid;
mod interplay;
mod kinds;
mod mirror;
mod model;
mod resizing;
mod retention;
mod saves;
mod scenarios;
mod sharing;
mod simulation;
mod statistics;
mod transfers;
