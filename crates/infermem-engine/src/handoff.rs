//! Split prefill and decode, through a file or a pipe.
//!
//! Both engines are given the same requests. For each, the stream has one message: the request's
//! index, and the cache's export of its prompt.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result};
use infermem::wire::{Decoder, Encoder, FrameReader, FrameWriter, Message, Value};
use infermem::{Export, KvCache, Sequence};

/// The sending side.
#[derive(Debug)]
pub struct Exporter {
    writer: FrameWriter<File>,
    copying: Vec<(usize, Export)>,
}

impl Exporter {
    pub fn create(path: &Path) -> Result<Self> {
        let file =
            File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { writer: FrameWriter::new(file), copying: Vec::new() })
    }

    pub fn is_idle(&self) -> bool {
        self.copying.is_empty()
    }

    /// Holds the sequence's blocks until they are sent, so it can be released at once.
    pub fn add(&mut self, id: usize, sequence: &Sequence, cache: &mut KvCache) -> Result<()> {
        // Nobody has to come and fetch it, so it need not expire.
        self.copying.push((id, cache.export(sequence, Duration::MAX)?));
        Ok(())
    }

    /// Writes the exports that have left the device. A server would do that on another thread.
    pub fn send(&mut self, cache: &mut KvCache) -> Result<()> {
        for (id, export) in std::mem::take(&mut self.copying) {
            let Poll::Ready(message) = cache.poll_export(&export)? else {
                self.copying.push((id, export));
                continue;
            };
            // Tensors are shared, not copied, on their way into another message.
            let message =
                Encoder::new().encode(&(id, Decoder::new().decode::<Value>(&message)?))?;
            self.writer.write(&message).context("cannot write to --export-kv")?;
        }
        Ok(())
    }
}

/// Each request's export, by its index.
pub fn receive(path: &Path) -> Result<HashMap<usize, Message>> {
    let read = || {
        let (mut reader, mut exports) = (FrameReader::new(File::open(path)?), HashMap::new());
        while let Some(frames) = reader.read()? {
            let (id, export): (usize, Value) = Decoder::new().decode(&frames)?;
            exports.insert(id, Encoder::new().encode(&export)?);
        }
        anyhow::ensure!(!exports.is_empty(), "it has no exports");
        Ok(exports)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
