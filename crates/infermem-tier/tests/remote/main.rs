//! `RemoteStore`. The tests that need a real server are ignored here, and run by
//! `cargo xtask conformance redis`.

mod cluster;
mod impostors;
mod options;
mod server;
mod suite;

use std::time::Duration;

use infermem_testredis::Server;
use infermem_tier::{Error, Key, RemoteError, RemoteStore, RemoteStoreBuilder};

/// A timeout that a busy machine does not reach.
const PATIENCE: Duration = Duration::from_secs(30);

fn patient(url: &str) -> RemoteStoreBuilder {
    RemoteStore::builder(url).timeout(PATIENCE)
}

/// Adds `engine`, with the password `secret` and only the rights in `docs/stores.md`.
fn add_user(server: &Server, pattern: &str) -> anyhow::Result<()> {
    let page = include_str!("../../../../docs/stores.md");
    let line = page.lines().find(|line| line.starts_with("user engine")).unwrap();
    let rights = line.split(' ').filter(|word| word.starts_with('+'));
    let user = ["ACL", "SETUSER", "engine", "on", ">secret", pattern];
    server.command(&Vec::from_iter(user.into_iter().chain(rights))).map(drop)
}

/// Under the default prefix.
fn name(key: Key) -> String {
    format!("infermem:1:{key}")
}

#[track_caller]
fn cause<T: std::fmt::Debug>(outcome: Result<T, Error>) -> RemoteError {
    match outcome {
        Err(Error::Store(cause)) => cause.downcast_ref::<RemoteError>().unwrap().clone(),
        other => panic!("expected the store's own error, not {other:?}"),
    }
}
