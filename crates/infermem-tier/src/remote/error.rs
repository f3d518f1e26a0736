//! Failures, none of which repeats a URL or anything that a server says of a login.

use std::time::Duration;

/// Why a [`RemoteStore`](crate::RemoteStore) could not be built, or why a call on it failed, in
/// which case it is inside an [`Error::Store`](crate::Error::Store). It never holds a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RemoteError {
    /// A URL is malformed, or asks for what is not supported.
    #[error("the remote tier's URL {problem}")]
    #[non_exhaustive]
    Url {
        /// What is wrong with it.
        problem: &'static str,
    },
    /// An option of the builder is out of range.
    #[error("the remote tier's `{name}` {problem}")]
    #[non_exhaustive]
    Setting {
        /// The builder's method.
        name: &'static str,
        /// What is wrong with its argument.
        problem: &'static str,
    },
    /// A connection could not be made, or broke.
    #[error("the connection to {address} failed: {cause}")]
    #[non_exhaustive]
    Connection {
        /// The server's host and port.
        address: String,
        /// What the system or TLS said.
        cause: String,
    },
    /// A server took too long to accept, to read or to answer.
    #[error("{address} did not answer within {timeout:?}")]
    #[non_exhaustive]
    TimedOut {
        /// The server's host and port.
        address: String,
        /// The store's timeout.
        timeout: Duration,
    },
    /// A server did not let the user in.
    #[error("{address} did not accept the user and password")]
    #[non_exhaustive]
    Login {
        /// The server's host and port.
        address: String,
    },
    /// A server answered a command with an error.
    #[error("{address} refused a command: {reply}")]
    #[non_exhaustive]
    Refused {
        /// The server's host and port.
        address: String,
        /// Its words.
        reply: String,
    },
    /// What answered is not Valkey or Redis.
    #[error("{address} does not answer as Valkey or Redis does")]
    #[non_exhaustive]
    Protocol {
        /// Its host and port.
        address: String,
    },
    /// No node of the cluster serves a key, or they keep referring to each other.
    #[error("no node of the cluster serves slot {slot}")]
    #[non_exhaustive]
    Unserved {
        /// The key's hash slot.
        slot: u16,
    },
}

impl RemoteError {
    pub(super) fn of_client(error: &redis::RedisError, address: String, timeout: Duration) -> Self {
        match error.kind() {
            _ if error.is_timeout() => Self::TimedOut { address, timeout },
            redis::ErrorKind::Io => Self::Connection { address, cause: error.to_string() },
            // The parser's words may quote the reply to a login.
            _ => Self::Protocol { address },
        }
    }

    pub(super) fn of_reply(reply: &redis::ServerError, address: String) -> Self {
        let words = format!("{} {}", reply.code(), reply.details().unwrap_or_default());
        Self::Refused { address, reply: words.chars().take(200).collect() }
    }
}

impl From<RemoteError> for crate::Error {
    fn from(error: RemoteError) -> Self {
        Self::store(error)
    }
}
