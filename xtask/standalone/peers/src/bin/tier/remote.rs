//! The remote tier, beside a bare pipelined client, on one server on loopback.
//!
//! The peer speaks the protocol straight from and into its bytes. It has no checksums, timeouts or
//! expiry, and none of the copies that the `redis` crate's pipelines make.

use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};
use infermem::Device;
use infermem::tier::RemoteStore;
use infermem_testredis::Server;

use crate::plain::{BATCH_BYTES, Plain};
use crate::rig::Rig;
use crate::{Args, BLOCK_BYTES, PIECE_BYTES};

pub fn rates(args: &Args) -> Result<()> {
    if let Err(error) = infermem_testredis::version() {
        args.report().text(&format!("tier/remote: skipped: {error}"));
        return Ok(());
    }
    let server = Server::start()?;
    let mut rig = Rig::new(
        &Device::host(),
        RemoteStore::new(&server.url())?,
        args.blocks.get(),
        PIECE_BYTES,
    )?;
    let (mut client, mut plain) = (Client::new(&server.address())?, Plain::new(args.len_bytes())?);

    let empty = || server.command(&["FLUSHALL", "SYNC"]);
    let mut save = || empty().and_then(|_| rig.save());
    let mut set = || empty().and_then(|_| plain.save(|bytes| client.set(bytes)));
    args.compare("tier/remote/save", "a bare client", [&mut save, &mut set])?;

    // Ours was emptied for the peer's last turn.
    rig.save()?;
    let mut get = || plain.load(|bytes| client.get(bytes));
    args.compare("tier/remote/load", "a bare client", [&mut || rig.load(), &mut get])
}

struct Client {
    requests: BufWriter<TcpStream>,
    replies: BufReader<TcpStream>,
}

impl Client {
    fn new(address: &str) -> Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        Ok(Self { requests: BufWriter::new(socket.try_clone()?), replies: BufReader::new(socket) })
    }

    fn set(&mut self, bytes: &[u8]) -> Result<()> {
        for (batch, bytes) in bytes.chunks(BATCH_BYTES).enumerate() {
            for (block, value) in bytes.chunks(BLOCK_BYTES).enumerate() {
                self.send(&[b"SET", &key(batch, block), value])?;
            }
            self.requests.flush()?;
            bytes.chunks(BLOCK_BYTES).try_for_each(|_| self.expect("+OK"))?;
        }
        Ok(())
    }

    fn get(&mut self, bytes: &mut [u8]) -> Result<()> {
        for (batch, bytes) in bytes.chunks_mut(BATCH_BYTES).enumerate() {
            for block in 0..bytes.len() / BLOCK_BYTES {
                self.send(&[b"GET", &key(batch, block)])?;
            }
            self.requests.flush()?;
            for value in bytes.chunks_mut(BLOCK_BYTES) {
                self.expect(&format!("${BLOCK_BYTES}"))?;
                self.replies.read_exact(value)?;
                self.expect("")?;
            }
        }
        Ok(())
    }

    fn send(&mut self, command: &[&[u8]]) -> Result<()> {
        write!(self.requests, "*{}\r\n", command.len())?;
        for word in command {
            write!(self.requests, "${}\r\n", word.len())?;
            self.requests.write_all(word)?;
            self.requests.write_all(b"\r\n")?;
        }
        Ok(())
    }

    fn expect(&mut self, wanted: &str) -> Result<()> {
        let mut line = String::new();
        self.replies.read_line(&mut line)?;
        ensure!(line.strip_suffix("\r\n") == Some(wanted), "the server said {line:?}");
        Ok(())
    }
}

fn key(batch: usize, block: usize) -> Vec<u8> {
    format!("plain:{batch}:{block}").into_bytes()
}
