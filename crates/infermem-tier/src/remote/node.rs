//! One server, its idle connections, and whether it is down.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{Client, Connection, ConnectionAddr, ConnectionInfo, RedisError, RedisResult};

use super::RemoteError;
use crate::lock;

/// A cache calls from three threads, and a few caches may share a store.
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
    pub(super) info: ConnectionInfo,
    pub(super) timeout: Duration,
}

impl Dialer {
    fn dial(&self, address: &Address) -> RedisResult<Connection> {
        let mut addr = self.info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut addr
        {
            (*host, *port) = (address.host.clone(), address.port);
        }
        let client = Client::open(self.info.clone().set_addr(addr))?;
        let connection = client.get_connection_with_timeout(self.timeout)?;
        connection.set_read_timeout(Some(self.timeout))?;
        connection.set_write_timeout(Some(self.timeout))?;
        Ok(connection)
    }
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
        self.dialer.dial(&self.address).map_err(|error| self.describe(&error))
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
