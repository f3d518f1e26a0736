//! One server, its idle connections, and whether it is down.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{RedisConnectionInfo, RedisError, RedisResult, Value};
use rustls::ClientConfig;

use super::RemoteError;
use super::connection::Connection;
use crate::lock;

/// A cache calls from four threads, and a few caches may share a store.
const MAX_IDLE_CONNECTIONS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
}

impl Address {
    /// An address that this server named. With no host, it means its own.
    pub(super) fn neighbour(&self, host: &str, port: u16) -> Self {
        let host = if matches!(host, "" | "?") { &self.host } else { host };
        Self { host: host.trim_matches(['[', ']']).to_owned(), port }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// How every node is reached. It holds the password, and so has no `Debug`.
pub(super) struct Dialer {
    pub(super) login: RedisConnectionInfo,
    /// It is only read. The wrapper lets programs use a store inside `catch_unwind`.
    pub(super) tls: AssertUnwindSafe<Option<Arc<ClientConfig>>>,
    pub(super) timeout: Duration,
}

pub(super) struct Node {
    pub(super) address: Address,
    dialer: Arc<Dialer>,
    /// Each call takes one for itself, so that none waits for another. None has a reply in flight.
    idle: Mutex<Vec<Connection>>,
    /// Why it is taken to be down.
    failure: Mutex<Option<RemoteError>>,
}

impl Node {
    pub(super) fn new(address: Address, dialer: &Arc<Dialer>) -> Arc<Self> {
        let dialer = Arc::clone(dialer);
        Arc::new(Self { address, dialer, idle: Mutex::default(), failure: Mutex::default() })
    }

    pub(super) fn connect(&self) -> Result<Connection, RemoteError> {
        let Dialer { login, tls, timeout } = &*self.dialer;
        let describe = |error| self.describe(&error);
        let opened = Connection::open(&self.address, tls.as_ref(), *timeout);
        let mut connection = opened.map_err(RedisError::from).map_err(describe)?;
        let address = || self.address.to_string();
        if let Some(password) = login.password()
            && !log_in(&mut connection, login.username(), password).map_err(describe)?
        {
            return Err(RemoteError::Login { address: address() });
        }
        if login.db() != 0 {
            match call(&mut connection, redis::cmd("SELECT").arg(login.db())).map_err(describe)? {
                Value::Okay => {}
                Value::ServerError(error) => return Err(RemoteError::of_reply(&error, address())),
                _ => return Err(RemoteError::Protocol { address: address() }),
            }
        }
        tracing::debug!(address = %self.address, "connected to a server of the remote tier");
        Ok(connection)
    }

    pub(super) fn describe(&self, error: &RedisError) -> RemoteError {
        RemoteError::of_client(error, self.address.to_string(), self.dialer.timeout)
    }

    pub(super) fn take_idle(&self) -> Option<Connection> {
        lock(&self.idle).pop()
    }

    pub(super) fn keep_idle(&self, connection: Connection) {
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(connection);
        }
    }

    pub(super) fn close_idle(&self) {
        lock(&self.idle).clear();
    }

    pub(super) fn failure(&self) -> Option<RemoteError> {
        lock(&self.failure).clone()
    }

    pub(super) fn is_down(&self) -> bool {
        lock(&self.failure).is_some()
    }

    pub(super) fn mark_down(&self, error: &RemoteError) {
        self.close_idle();
        if lock(&self.failure).replace(error.clone()).is_none() {
            tracing::warn!(%error, "a server of the remote tier is down");
        }
    }

    pub(super) fn mark_up(&self) {
        if lock(&self.failure).take().is_some() {
            tracing::info!(address = %self.address, "a server of the remote tier is back");
        }
    }
}

/// Whether the server lets the user in. Its words go no further, since they may quote the password.
fn log_in(connection: &mut Connection, user: Option<&str>, password: &str) -> RedisResult<bool> {
    // Redis 5 has a password and no users.
    let knows_no_users = |details: &str| details.starts_with("wrong number of arguments");
    match call(connection, redis::cmd("AUTH").arg(user).arg(password))? {
        Value::ServerError(error)
            if user.is_some() && error.details().is_some_and(knows_no_users) =>
        {
            log_in(connection, None, password)
        }
        reply => Ok(reply == Value::Okay),
    }
}

fn call(connection: &mut Connection, command: &redis::Cmd) -> RedisResult<Value> {
    connection.write(&command.get_packed_command())?;
    connection.read()
}
