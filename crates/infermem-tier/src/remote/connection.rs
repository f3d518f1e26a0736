//! One socket to one server, with or without TLS.
//!
//! The `redis` crate parses the replies, but its own connections would not do for blocks: they read
//! 8 KiB at a time, and copy each value twice. Here the parser is given no byte beyond its reply, so
//! the next reply can go from the socket straight to pinned memory.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use redis::{Parser, RedisResult, Value};
use rustls::{ClientConfig, ClientConnection, StreamOwned, pki_types::ServerName};

use super::node::Address;

/// More than the first line of any string takes.
const MAX_LENGTH_LINE_BYTES: u64 = 32;

trait Stream: Read + Write + Send {}

impl<S: Read + Write + Send> Stream for S {}

pub(super) struct Connection {
    stream: BufReader<Box<dyn Stream>>,
    parser: Parser,
    /// The start of the next reply, if it has been looked at.
    peeked: Vec<u8>,
}

impl Connection {
    /// `timeout` holds for connecting, and for each read and write.
    pub(super) fn open(
        address: &Address,
        tls: Option<&Arc<ClientConfig>>,
        timeout: Duration,
    ) -> io::Result<Self> {
        let socket = connect(address, timeout)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        let stream: Box<dyn Stream> = match tls {
            None => Box::new(socket),
            Some(config) => {
                let name = ServerName::try_from(address.host.clone()).map_err(io::Error::other)?;
                let session = ClientConnection::new(Arc::clone(config), name);
                Box::new(StreamOwned::new(session.map_err(io::Error::other)?, socket))
            }
        };
        Ok(Self { stream: BufReader::new(stream), parser: Parser::new(), peeked: Vec::new() })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let stream = self.stream.get_mut();
        stream.write_all(bytes)?;
        stream.flush()
    }

    /// The next reply.
    pub(super) fn read(&mut self) -> RedisResult<Value> {
        let reply = self.parser.parse_value(Read::chain(&self.peeked[..], Lines(&mut self.stream)));
        self.peeked.clear();
        reply
    }

    /// Whether the next reply is a string of this length. If so, [`read_string`](Self::read_string)
    /// must come next, and otherwise [`read`](Self::read).
    pub(super) fn has_string(&mut self, len_bytes: usize) -> io::Result<bool> {
        (&mut self.stream).take(MAX_LENGTH_LINE_BYTES).read_until(b'\n', &mut self.peeked)?;
        Ok(self.peeked == format!("${len_bytes}\r\n").as_bytes())
    }

    /// Reads the string into `pieces`, and tells whether it ends there, as the server said it would.
    pub(super) fn read_string(&mut self, pieces: [&mut [u8]; 2]) -> io::Result<bool> {
        self.peeked.clear();
        let mut end = [0; 2];
        pieces.into_iter().try_for_each(|piece| self.stream.read_exact(piece))?;
        self.stream.read_exact(&mut end)?;
        Ok(end == *b"\r\n")
    }
}

/// Tries each address that the host's name has.
fn connect(address: &Address, timeout: Duration) -> io::Result<TcpStream> {
    let mut outcome = Err(io::Error::other("the host has no address to connect to"));
    let candidates = (address.host.as_str(), address.port).to_socket_addrs()?;
    // A wildcard would lead to this machine, whichever node announced it.
    for candidate in candidates.filter(|candidate| !candidate.ip().is_unspecified()) {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&candidate, timeout));
    }
    outcome
}

/// Stops each read at the end of a line, which is where every reply ends.
struct Lines<R>(R);

impl<R: BufRead> Read for Lines<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let ready = loop {
            match self.0.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => break outcome?,
            }
        };
        let mut line = ready.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
        let len_bytes = line.read(bytes)?;
        self.0.consume(len_bytes);
        Ok(len_bytes)
    }
}
