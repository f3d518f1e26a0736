//! Copies of blocks that go to no tier: those of a sequence that is swapped or handed off.

use std::sync::{Arc, Mutex};

use super::mover::{Direction, Mover, moves};
use super::ticket::{Job, batches};
use super::{Shared, Site, Ticket, Tiers, Worker};
use crate::{Block, Checksum, Error, Key, Result, lock};

/// Blocks on their way from the device to ordinary memory.
#[derive(Debug)]
pub struct Download {
    ticket: Ticket,
    outcome: Arc<Mutex<Option<Result<Downloaded>>>>,
}

type Downloaded = (Vec<u8>, Vec<Checksum>);

impl Download {
    /// Its transfer.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// Once the ticket is done, the bytes of all the blocks and the checksum of each. It is `None`
    /// before that, if it was cancelled before that, and after the first time.
    pub fn take(&self) -> Option<Result<(Vec<u8>, Vec<Checksum>)>> {
        lock(&self.outcome).take()
    }
}

impl Tiers {
    /// Copies the device's blocks with these ids into `blocks`.
    pub fn swap_out(&self, site: &Site, ids: &[usize], blocks: &[Block]) -> Ticket {
        self.swap(site, Direction::ToHost, ids, blocks, None)
    }

    /// Copies `blocks` into the device's blocks with these ids, once the [`swap_out`](Self::swap_out)
    /// that fills them has ended. If that was not whole, nothing is copied.
    pub fn swap_in(
        &self,
        site: &Site,
        ids: &[usize],
        blocks: &[Block],
        filling: &Arc<Ticket>,
    ) -> Ticket {
        self.swap(site, Direction::ToDevice, ids, blocks, Some(Arc::clone(filling)))
    }

    /// Both directions take one queue, which keeps them in order.
    fn swap(
        &self,
        site: &Site,
        direction: Direction,
        ids: &[usize],
        blocks: &[Block],
        after: Option<Arc<Ticket>>,
    ) -> Ticket {
        let moves = moves(ids, blocks, self.num_shards());
        let num_blocks = moves.len() / self.num_shards();
        self.start(&self.to_host, site, ids.len(), move |mover, job, _| {
            if after.is_none_or(|after| !after.copied().contains(&false)) {
                job.copy(mover, direction, 0..num_blocks, &moves)?;
            }
            Ok(())
        })
    }

    /// Copies the device's blocks with these ids to ordinary memory, and checksums them under
    /// `key_of` their index, which counts each shard's part.
    pub fn download(
        &self,
        site: &Site,
        ids: Vec<usize>,
        key_of: impl Fn(usize) -> Key + Send + 'static,
    ) -> Download {
        let outcome = Arc::new(Mutex::new(None));
        let (num_blocks, slot) = (ids.len(), Arc::clone(&outcome));
        let download = move |mover: &Mover, job: &Job, shared: &Shared| {
            let (mut bytes, mut checksums) = (Vec::new(), Vec::new());
            let block_bytes: usize = shared.pools.iter().map(|pool| pool.block_bytes()).sum();
            bytes.try_reserve_exact(block_bytes.saturating_mul(ids.len())).map_err(Error::store)?;
            for batch in batches(ids.len(), shared.batch_blocks) {
                let blocks = shared.take_blocks(batch.len())?;
                let moves = moves(&ids[batch.clone()], &blocks, shared.pools.len());
                if !job.copy(mover, Direction::ToHost, batch, &moves)? {
                    return Ok(None);
                }
                for block in blocks {
                    block.read(|block| {
                        checksums.push(key_of(checksums.len()).checksum(block));
                        bytes.extend_from_slice(block);
                    })?;
                }
            }
            Ok(Some((bytes, checksums)))
        };
        let ticket = self.start(&self.to_host, site, num_blocks, move |mover, job, shared| {
            *lock(&slot) = download(mover, job, shared).transpose();
            Ok(())
        });
        Download { ticket, outcome }
    }

    /// Copies what a [`download`](Self::download) gave to the device. Each of `blocks` is an index
    /// into the downloaded blocks and an id on the device. It stops at one that fails its checksum.
    pub fn upload(
        &self,
        site: &Site,
        blocks: Vec<(usize, usize)>,
        (bytes, checksums): (impl AsRef<[u8]> + Send + 'static, Vec<Checksum>),
        key_of: impl Fn(usize) -> Key + Send + 'static,
    ) -> Ticket {
        self.start(&self.to_device, site, blocks.len(), move |mover, job, shared| {
            let num_shards = shared.pools.len();
            let fill = |index: usize, block: &mut [u8]| {
                let source = bytes.as_ref().chunks_exact(block.len()).nth(index);
                source.inspect(|source| block.copy_from_slice(source)).is_some()
                    && checksums.get(index) == Some(&key_of(index).checksum(block))
            };
            for batch in batches(blocks.len(), shared.batch_blocks) {
                let (sources, ids): (Vec<usize>, Vec<usize>) =
                    blocks[batch.clone()].iter().copied().unzip();
                let pinned = shared.take_blocks(batch.len())?;
                for (at, block) in pinned.iter().enumerate() {
                    let index = sources[at / num_shards]
                        .saturating_mul(num_shards)
                        .saturating_add(at % num_shards);
                    if !block.write(|block| fill(index, block))? {
                        return Err(Error::store(format!("block {index} is damaged")));
                    }
                }
                let moves = moves(&ids, &pinned, num_shards);
                if !job.copy(mover, Direction::ToDevice, batch, &moves)? {
                    break;
                }
            }
            Ok(())
        })
    }

    fn start(
        &self,
        worker: &Worker<Mover>,
        site: &Site,
        num_blocks: usize,
        work: impl FnOnce(&Mover, &Job, &Shared) -> Result<()> + Send + 'static,
    ) -> Ticket {
        let ticket = Ticket::new(site, num_blocks);
        let (job, shared) = (ticket.job(), Arc::clone(&self.shared));
        worker.run(move |mover| {
            if let Err(error) = work(mover, &job, &shared) {
                tracing::warn!(%error, "cannot copy a sequence's blocks");
            }
        });
        ticket
    }
}

impl Shared {
    /// Pinned memory for every shard of `num_blocks`.
    fn take_blocks(&self, num_blocks: usize) -> Result<Vec<Block>> {
        (0..num_blocks).flat_map(|_| &self.pools).map(|pool| pool.take()).collect()
    }
}
