//! Copies between the devices' blocks and pinned ones, on side streams.

use std::sync::Arc;

use infermem_device::{
    Buffer, CopyPiece, CopyRange, Device, DeviceKind, Event, Stream, StreamMode,
};

use crate::{Block, Result};

/// The devices' storage, as it is once the work queued so far is done.
#[derive(Clone, Debug)]
pub struct Site(Arc<[Shard]>);

#[derive(Debug)]
struct Shard {
    fence: Event,
    slabs: Vec<(Buffer, usize)>,
}

impl Shard {
    fn pieces<'a>(
        &'a self,
        one: &'a Move,
        direction: Direction,
    ) -> impl Iterator<Item = CopyPiece<'a>> {
        let (pinned, mut end) = (one.block.buffer(), 0);
        self.slabs.iter().map(move |&(ref slab, len)| {
            let (in_slab, in_pinned) = (one.id.saturating_mul(len), end);
            end += len;
            match direction {
                Direction::ToHost => {
                    CopyPiece::new(slab, pinned, CopyRange::new(in_slab, in_pinned, len))
                }
                Direction::ToDevice => {
                    CopyPiece::new(pinned, slab, CopyRange::new(in_pinned, in_slab, len))
                }
            }
        })
    }
}

impl Site {
    /// Takes, for each shard, the stream that its kernels run on and its buffers, each with the
    /// bytes that one block has in it. A stored block is its pieces in that order.
    pub fn new<'a>(
        shards: impl IntoIterator<Item = (&'a Stream, Vec<(Buffer, usize)>)>,
    ) -> Result<Self> {
        let shard = |(stream, slabs): (&Stream, _)| Ok(Shard { fence: stream.record()?, slabs });
        shards.into_iter().map(shard).collect::<Result<_>>().map(Self)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    ToHost,
    ToDevice,
}

/// One shard's part of a block: the device's block with this id, and a pinned one.
pub(super) struct Move {
    pub(super) shard: usize,
    pub(super) id: usize,
    pub(super) block: Block,
}

/// A side stream on each shard. Its thread waits only for the devices, never for a store.
pub(super) struct Mover(Vec<Stream>);

impl Mover {
    pub(super) fn new(devices: &[Device]) -> Result<Self> {
        // On the host a queue is one more thread to wake, which pays only if shards then overlap.
        let mode = match devices {
            [only] if only.kind() == DeviceKind::Host => StreamMode::Inline,
            _ => StreamMode::Queued,
        };
        let streams = devices.iter().map(|device| device.stream(mode));
        Ok(Self(streams.collect::<Result<_, _>>()?))
    }

    /// Copies, and returns once nothing touches the blocks any more, even after an error.
    pub(super) fn copy(&self, site: &Site, direction: Direction, moves: &[Move]) -> Result<()> {
        let queued = self.queue(site, direction, moves);
        let finished = self.0.iter().map(Stream::synchronize).fold(Ok(()), Result::and);
        Ok(queued.and(finished)?)
    }

    fn queue(
        &self,
        site: &Site,
        direction: Direction,
        moves: &[Move],
    ) -> infermem_device::Result<()> {
        for (index, (stream, shard)) in self.0.iter().zip(&*site.0).enumerate() {
            let own = moves.iter().filter(|one| one.shard == index);
            let pieces = Vec::from_iter(own.flat_map(|one| shard.pieces(one, direction)));
            if !pieces.is_empty() {
                stream.wait(&shard.fence)?;
                stream.copy_pieces(&pieces)?;
            }
        }
        Ok(())
    }
}

/// Pairs each of `ids` with its pinned blocks, which come one for each shard in turn.
pub(super) fn moves(ids: &[usize], blocks: &[Block], num_shards: usize) -> Vec<Move> {
    let places = ids.iter().flat_map(|&id| (0..num_shards).map(move |shard| (id, shard)));
    places
        .zip(blocks)
        .map(|((id, shard), block)| Move { shard, id, block: block.clone() })
        .collect()
}
