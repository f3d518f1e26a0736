//! Tests that look inside the manager. After every call they [`audit`](audit::audit) it.

mod audit;
mod harness;
mod hybrid;
mod mirror;
mod model;
mod resizing;
mod retention;
mod scenarios;
mod sharing;
mod simulation;
mod statistics;
mod transfers;
