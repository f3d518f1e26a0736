//! Real Redis or Valkey servers on loopback, for tests and benchmarks.
//!
//! ```no_run
//! let server = infermem_testredis::Server::start()?;
//! assert_eq!(server.command(&["DBSIZE"])?, ["0"]);
//! let url = server.url(); // for `RemoteStore::new`
//! # Ok::<(), anyhow::Error>(())
//! ```
//!
//! Each has a free port and a temporary folder. It is killed when it is dropped, or when this
//! process ends in any way.

#![forbid(unsafe_code)]

mod cluster;
mod control;
mod process;
mod server;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

pub use cluster::Cluster;
pub use process::{PROGRAM_VARIABLE, version};
pub use server::{Options, Server};

/// Polls until `is_done`, and fails after half a minute. Another process gives no other notice.
pub fn wait_until(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        ensure!(start.elapsed() < Duration::from_secs(30), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
