//! Commands on their way to one server, and the replies that it owes.

use std::io::{self, Write};
use std::sync::Arc;

use redis::{ServerError, Value};

use super::RemoteError;
use super::connection::Connection;
use super::format::{HEADER_BYTES, Header};
use super::node::Node;
use crate::{Block, BlockPool, Error};

/// Pieces of this size are written from where they lie. Smaller ones are gathered up to it.
const GATHER_BYTES: usize = 32 << 10;

pub(super) enum Reply {
    /// A string as long as a header and a block, which has not been checked.
    Block(Header, Block),
    Other(Value),
}

/// Why a reply was not read.
pub(super) enum Failure {
    /// The server is of no use for now, whatever it is asked.
    Server(RemoteError),
    /// There was no memory to read it into.
    Local(Error),
}

/// Dropping it closes its connection, so a late reply can never be taken for another's.
pub(super) struct Pipeline {
    node: Arc<Node>,
    connection: Connection,
    /// Whether the connection was idle, in which case the server may have closed it long ago.
    pub(super) is_reused: bool,
    /// Whether the next commands are for a slot that the server is still importing.
    pub(super) is_asking: bool,
    unsent: Vec<u8>,
    num_owed: usize,
    write_error: Option<RemoteError>,
}

impl Pipeline {
    pub(super) fn open(node: &Arc<Node>) -> Result<Self, RemoteError> {
        let idle = node.take_idle();
        Ok(Self {
            node: Arc::clone(node),
            is_reused: idle.is_some(),
            connection: idle.map_or_else(|| node.connect(), Ok)?,
            is_asking: false,
            unsent: Vec::new(),
            num_owed: 0,
            write_error: None,
        })
    }

    pub(super) fn command<const N: usize>(&mut self, args: [&str; N]) {
        let args = args.map(|arg| [arg.as_bytes()]);
        self.command_of_pieces(&args.each_ref().map(|arg| &arg[..]));
    }

    /// The client's own commands would copy a block twice. A failure to write shows in `reply`.
    pub(super) fn command_of_pieces(&mut self, args: &[&[&[u8]]]) {
        if self.is_asking {
            self.unsent.extend(b"*1\r\n$6\r\nASKING\r\n");
        }
        self.num_owed += 1;
        _ = write!(self.unsent, "*{}\r\n", args.len());
        for pieces in args {
            _ = write!(self.unsent, "${}\r\n", pieces.iter().map(|p| p.len()).sum::<usize>());
            for piece in *pieces {
                if piece.len() < GATHER_BYTES {
                    self.unsent.extend_from_slice(piece);
                } else {
                    self.send();
                    self.write(piece);
                }
            }
            self.unsent.extend(b"\r\n");
        }
        if self.unsent.len() >= GATHER_BYTES {
            self.send();
        }
    }

    pub(super) fn send(&mut self) {
        let mut unsent = std::mem::take(&mut self.unsent);
        self.write(&unsent);
        unsent.clear();
        self.unsent = unsent;
    }

    fn write(&mut self, bytes: &[u8]) {
        if self.write_error.is_none() && !bytes.is_empty() {
            self.write_error = self.connection.write(bytes).map_err(|e| self.describe(e)).err();
        }
    }

    /// The reply to the next command, for which `is_asking` must be as it was. It is an error
    /// if the server is of no use for now, whatever it is asked.
    pub(super) fn reply(&mut self) -> Result<Value, RemoteError> {
        self.begin_reply()?;
        self.read()
    }

    /// As [`reply`](Self::reply), but a value of the right length goes into a block of `pool`.
    pub(super) fn reply_into(&mut self, pool: &BlockPool) -> Result<Reply, Failure> {
        self.begin_reply().map_err(Failure::Server)?;
        let is_block = self.connection.has_string(HEADER_BYTES + pool.block_bytes());
        if !is_block.map_err(|error| Failure::Server(self.describe(error)))? {
            return self.read().map(Reply::Other).map_err(Failure::Server);
        }
        let (mut header, block) = ([0; HEADER_BYTES], pool.take().map_err(Failure::Local)?);
        let outcome = block.write(|bytes| self.connection.read_string([&mut header, bytes]));
        Err(Failure::Server(match outcome.map_err(Failure::Local)? {
            Ok(true) => return Ok(Reply::Block(header, block)),
            Ok(false) => RemoteError::Protocol { address: self.node.address.to_string() },
            Err(error) => self.describe(error),
        }))
    }

    fn begin_reply(&mut self) -> Result<(), RemoteError> {
        if let Some(error) = &self.write_error {
            return Err(error.clone());
        }
        self.num_owed -= 1;
        if self.is_asking { self.read().map(drop) } else { Ok(()) }
    }

    fn read(&mut self) -> Result<Value, RemoteError> {
        match self.connection.read().map_err(|error| self.node.describe(&error))? {
            Value::ServerError(error) if is_outage(&error) => {
                Err(RemoteError::of_reply(&error, self.node.address.to_string()))
            }
            reply => Ok(reply),
        }
    }

    fn describe(&self, error: io::Error) -> RemoteError {
        self.node.describe(&error.into())
    }

    /// Leaves the connection for another call, if every reply was read. Not for use after a failure.
    pub(super) fn finish(self) {
        if self.num_owed == 0 {
            self.node.keep_idle(self.connection);
        }
    }
}

fn is_outage(error: &ServerError) -> bool {
    matches!(
        error.code(),
        "LOADING" | "BUSY" | "CLUSTERDOWN" | "MASTERDOWN" | "READONLY" | "NOAUTH"
    )
}
