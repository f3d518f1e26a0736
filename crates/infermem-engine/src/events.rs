//! The publisher that tells routers what is cached.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use infermem::KvCache;
use infermem::events::{Publisher, Translator};

use crate::args::Events;

pub fn open(cache: &KvCache, args: &Events) -> Result<Option<Publisher>> {
    let Some(endpoint) = &args.kv_events else { return Ok(None) };
    let mut builder = Publisher::builder(Translator::new(cache)).bind(endpoint);
    if let Some(endpoint) = &args.kv_events_replay {
        builder = builder.replay(endpoint);
    }
    let mut publisher = builder.build().context("cannot publish (see --kv-events)")?;

    let replay = publisher.replay_endpoint().map(|at| format!(" and replay at {at}"));
    let line = format!("KV events at {}{}\n", publisher.endpoint(), replay.unwrap_or_default());
    // A closed standard error is no reason to stop.
    let _ = io::stderr().write_all(line.as_bytes());
    // A server would not wait, but this run may be over before a subscriber has joined.
    publisher.wait_for_subscriber(Duration::from_millis(args.kv_events_wait_ms))?;
    Ok(Some(publisher))
}
