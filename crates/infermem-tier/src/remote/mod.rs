//! Blocks in Valkey or Redis.

mod builder;
mod connection;
mod error;
mod exchange;
mod format;
mod node;
mod pipeline;
mod servers;

use std::fmt;
use std::sync::{Arc, Mutex};

use redis::Value;

use self::format::{HEADER_BYTES, LABEL_BYTES};
use self::pipeline::{Pipeline, Reply};
use self::servers::Servers;
pub use self::{builder::RemoteStoreBuilder, error::RemoteError};
use crate::{Block, BlockPool, Key, Medium, Result, Store, lock};

/// The end of a prompt gives up at most this part of the expiry.
const STAGGER_DIVISOR: u128 = 100;

/// A store in Valkey or Redis, on one server or a cluster, which many processes can share.
///
/// ```no_run
/// use infermem_tier::{Key, RemoteStore, Store};
///
/// let store = RemoteStore::new("redis://:password@cache.internal:6379")?;
/// assert_eq!(store.contains(&[Key::from_bytes([7; 32])])?, [false]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// It connects when it is first used, and again after a failure. While only some nodes of a cluster
/// are down, calls succeed: those nodes' blocks are misses, `put` lists them as evicted, and the
/// next `flush` gives the cause. `clear` does nothing, since others may want the blocks.
pub struct RemoteStore {
    servers: Arc<Servers>,
    /// What comes before the key in each name.
    name_prefix: String,
    expiry_ms: u128,
    /// The first reason for which `put` passed over a block, since the last flush.
    loss: Mutex<Option<RemoteError>>,
}

impl RemoteStore {
    /// A store with the default options. See [`builder`](Self::builder).
    pub fn new(url: &str) -> Result<Self, RemoteError> {
        Self::builder(url).build()
    }

    /// Starts on a store at `redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]`, which is a server or any
    /// node of a cluster. `rediss` is TLS, and `valkey` and `valkeys` mean the same two.
    pub fn builder(url: &str) -> RemoteStoreBuilder {
        RemoteStoreBuilder::new(url)
    }

    fn names<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> Vec<String> {
        keys.into_iter().map(|key| format!("{}{key}", self.name_prefix)).collect()
    }

    /// Restarts the expiry of a block, which the server also counts as a use. The reply is 1 if
    /// there is such a name.
    ///
    /// The server's clock of use ticks in seconds, so only the expiry can tell it that a prompt's
    /// end should go first. That is a millisecond shorter for each `place` from the prompt's start.
    fn renew(&self, name: &str, place: usize, pipeline: &mut Pipeline) {
        let stagger_ms = (place as u128).min(self.expiry_ms / STAGGER_DIVISOR);
        pipeline.command(["PEXPIRE", name, &(self.expiry_ms - stagger_ms).to_string()]);
    }

    fn forget(&self, names: &[String]) {
        let send = |index: usize, pipeline: &mut Pipeline| {
            pipeline.command(["UNLINK", &names[index]]);
            Ok(())
        };
        tracing::warn!(count = names.len(), "remote values are damaged");
        if let Err(error) = self.servers.exchange(names, None, send, |_, [_]| Ok(())) {
            tracing::warn!(%error, "cannot delete damaged values");
        }
    }

    /// Whether each block's value is there, going by its label and length. This renews them.
    fn has_values(&self, blocks: &[(Key, Block)]) -> Result<Vec<bool>> {
        let names = self.names(blocks.iter().map(|(key, _)| key));
        let (last, mut found) = ((LABEL_BYTES - 1).to_string(), vec![false; blocks.len()]);
        let send = |index: usize, pipeline: &mut Pipeline| {
            self.renew(&names[index], 0, pipeline);
            pipeline.command(["STRLEN", &names[index]]);
            pipeline.command(["GETRANGE", &names[index], "0", &last]);
            Ok(())
        };
        self.servers.exchange(&names, None, send, |index, [_, len_bytes, label]| {
            if let Reply::Other(Value::Int(len_bytes)) = len_bytes
                && let Reply::Other(Value::BulkString(label)) = label
            {
                let (key, block) = &blocks[index];
                found[index] = usize::try_from(len_bytes) == Ok(HEADER_BYTES + block.len_bytes())
                    && label == format::label(key, block.len_bytes());
            }
            Ok(())
        })?;
        Ok(found)
    }
}

impl Store for RemoteStore {
    fn medium(&self) -> Medium {
        Medium::Remote
    }

    fn contains(&self, keys: &[Key]) -> Result<Vec<bool>> {
        // Backwards, so that the time which the commands take also favours a prompt's start.
        let (names, mut found) = (self.names(keys.iter().rev()), vec![false; keys.len()]);
        let place = |index: usize| keys.len() - 1 - index;
        let send = |index: usize, pipeline: &mut Pipeline| {
            self.renew(&names[index], place(index), pipeline);
            Ok(())
        };
        self.servers.exchange(&names, None, send, |index, [exists]| {
            found[place(index)] = is_yes(&exists);
            Ok(())
        })?;
        Ok(found)
    }

    fn get(&self, keys: &[Key], pool: &BlockPool) -> Result<Vec<Option<Block>>> {
        let (names, mut blocks, mut damaged) = (self.names(keys), vec![None; keys.len()], vec![]);
        // However long a value is, one byte too many is enough to tell.
        let last = (HEADER_BYTES + pool.block_bytes()).to_string();
        let send = |index: usize, pipeline: &mut Pipeline| {
            self.renew(&names[index], 0, pipeline);
            pipeline.command(["GETRANGE", &names[index], "0", &last]);
            Ok(())
        };
        self.servers.exchange(&names, Some(pool), send, |index, [exists, value]| {
            let (key, block_bytes) = (&keys[index], pool.block_bytes());
            let verdict = match value {
                Reply::Block(header, block) => {
                    let verdict =
                        block.read(|bytes| format::judge(key, block_bytes, &header, bytes))?;
                    blocks[index] = (verdict == format::Value::Whole).then_some(block);
                    verdict
                }
                Reply::Other(Value::BulkString(value)) => format::decode(key, block_bytes, &value),
                Reply::Other(_) => format::Value::Damaged,
            };
            if verdict == format::Value::Damaged && is_yes(&exists) {
                damaged.push(names[index].clone());
            }
            Ok(())
        })?;
        if !damaged.is_empty() {
            self.forget(&damaged);
        }
        Ok(blocks)
    }

    fn put(&self, blocks: &[(Key, Block)], evicted: &mut Vec<Key>) -> Result<()> {
        let found = blocks.iter().zip(self.has_values(blocks)?);
        let new = Vec::from_iter(found.filter_map(|(block, has)| (!has).then_some(block)));
        let (names, expiry_ms) =
            (self.names(new.iter().map(|(key, _)| key)), self.expiry_ms.to_string());
        tracing::debug!(num_given = blocks.len(), num_new = new.len(), "sending the new blocks");
        let send = |index: usize, pipeline: &mut Pipeline| {
            let (key, block) = new[index];
            block.read(|bytes| {
                let value = [&format::label(key, bytes.len())[..], &key.checksum(bytes), bytes];
                let (name, expiry_ms) = (names[index].as_bytes(), expiry_ms.as_bytes());
                pipeline.command_of_pieces(&[&[b"SET"], &[name], &value, &[b"PX"], &[expiry_ms]]);
            })
        };
        let mut is_stored = vec![false; new.len()];
        let outage = self.servers.exchange(&names, None, send, |index, [reply]| {
            is_stored[index] = matches!(reply, Reply::Other(Value::Okay));
            Ok(())
        })?;
        // An error would have the cache back off from the whole tier, nodes in good health
        // included.
        evicted.extend(new.iter().zip(is_stored).filter(|(_, is)| !is).map(|((key, _), _)| key));
        if let Some(outage) = outage {
            lock(&self.loss).get_or_insert(outage);
        }
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        lock(&self.loss).take().map_or(Ok(()), |loss| Err(loss.into()))
    }

    fn clear(&self) -> Result<()> {
        Ok(())
    }
}

fn is_yes(reply: &Reply) -> bool {
    matches!(reply, Reply::Other(Value::Int(1)))
}

impl fmt::Debug for RemoteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seeds = Vec::from_iter(self.servers.seeds.iter().map(|node| node.address.to_string()));
        f.debug_struct("RemoteStore")
            .field("seeds", &seeds)
            .field("name_prefix", &self.name_prefix)
            .finish_non_exhaustive()
    }
}
