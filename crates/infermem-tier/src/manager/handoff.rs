//! A sequence that goes on in another process, as in split prefill and decode.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use infermem_kv::transfer::{BlockLayout, BlockPlace, Lease};
use infermem_kv::{Group, KvManager, Sequence};
use infermem_wire::Message;

use super::{TieredManager, TransferKind, log_if_foreign};
use crate::message::{self, Header};
use crate::plan::{Import, Outcome, Rows, Task, TransferId};
use crate::{Checksum, TransferError};

/// A sequence's blocks, held for another process to fetch.
#[derive(Debug, PartialEq, Eq, Hash)]
#[must_use = "an export holds its blocks until it is read, cancelled or expires"]
pub struct Export(u64);

#[derive(Default)]
pub(super) struct Handoffs {
    exports: BTreeMap<u64, Exporting>,
    /// How the blocks of exporters with other numbers of ranks are laid out, if they can be imported.
    layouts: HashMap<usize, Box<dyn BlockLayout>>,
}

struct Exporting {
    header: Header,
    expires: Duration,
    stage: Stage,
}

enum Stage {
    /// Nobody has asked for it yet.
    Held(Lease, Vec<BlockPlace>),
    Copying(TransferId),
    Copied(Outcome),
}

impl Handoffs {
    pub(super) fn clear(&mut self) {
        self.exports.clear();
    }

    /// Lets the exports that have not been copied yet expire.
    pub(super) fn cancel_held(&mut self, kv: &mut KvManager) {
        for (_, export) in self.exports.extract_if(.., |_, it| matches!(it.stage, Stage::Held(..)))
        {
            if let Stage::Held(lease, _) = export.stage {
                log_if_foreign(kv.end_lease(lease));
            }
        }
    }
}

impl TieredManager {
    /// Holds a sequence's K and V as they are now, for `time_to_live` from the last
    /// [`advance`](Self::advance). The sequence must have no step under way, and can go on or be
    /// released.
    pub fn export(
        &mut self,
        sequence: &Sequence,
        time_to_live: Duration,
    ) -> Result<Export, TransferError> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        self.config.fingerprint.as_ref().ok_or(TransferError::NoFingerprint)?;
        let (transcript, lease) = self.kv.lease_sequence(sequence)?;
        let header = match Header::new(&self.config, &transcript) {
            Ok(header) => header,
            Err(error) => {
                log_if_foreign(self.kv.end_lease(lease));
                return Err(error);
            }
        };
        let (number, expires) =
            (NEXT_NUMBER.fetch_add(1, Ordering::Relaxed), self.now.saturating_add(time_to_live));
        let stage = Stage::Held(lease, self.kv.places(&transcript));
        self.handoffs.exports.insert(number, Exporting { header, expires, stage });
        Ok(Export(number))
    }

    /// Starts copying an export off the device, and once that is done gives its message, once.
    /// After that, or after its expiry, the handle is [`TransferError::Expired`].
    ///
    /// The message has zeros wherever the sequence has not written.
    pub fn poll_export(
        &mut self,
        &Export(number): &Export,
    ) -> Result<Poll<Message>, TransferError> {
        let mut export = self.handoffs.exports.remove(&number).ok_or(TransferError::Expired)?;
        export.stage = match export.stage {
            Stage::Held(lease, places) => {
                let blocks = lease.blocks().iter().zip(places);
                let blocks =
                    blocks.map(|(block, at)| (block.index() as u32, at.group, at.num_tokens));
                let task =
                    Task::Export { blocks: blocks.collect(), namespace: export.header.namespace() };
                Stage::Copying(self.table.start(TransferKind::Export { lease, number }, task))
            }
            Stage::Copying(id) => Stage::Copying(id),
            Stage::Copied(Outcome { error: Some(error), .. }) => return Err(error.into()),
            Stage::Copied(Outcome { rows, .. }) => {
                let (bytes, checksums) =
                    join(rows, self.config.num_ranks).ok_or(TransferError::Expired)?;
                return message::encode(export.header, bytes, &checksums).map(Poll::Ready);
            }
        };
        self.handoffs.exports.insert(number, export);
        Ok(Poll::Pending)
    }

    pub(super) fn end_export(&mut self, lease: Lease, number: u64, outcome: Outcome) {
        log_if_foreign(self.kv.end_lease(lease));
        self.handoffs
            .exports
            .entry(number)
            .and_modify(|export| export.stage = Stage::Copied(outcome));
    }

    /// Gives up an export that nobody will fetch.
    pub fn cancel_export(&mut self, Export(number): Export) {
        match self.handoffs.exports.remove(&number).map(|export| export.stage) {
            Some(Stage::Held(lease, _)) => log_if_foreign(self.kv.end_lease(lease)),
            Some(Stage::Copying(id)) => self.table.cancel(id, "its export was given up"),
            Some(Stage::Copied(_)) | None => {}
        }
    }

    pub(super) fn expire_exports(&mut self) {
        let expired = self.handoffs.exports.iter().filter(|(_, export)| export.expires <= self.now);
        for number in Vec::from_iter(expired.map(|(&number, _)| number)) {
            tracing::debug!(export = number, "an export has expired");
            self.cancel_export(Export(number));
        }
    }

    /// Starts a sequence from the frames of another cache's export, and gives it with its tokens.
    /// [`poll_load`](Self::poll_load) tells when it can run, and how many of them are in place: all,
    /// unless a block proves damaged.
    ///
    /// The exporter may have another number of ranks, unless a recurrent state or a side array cannot
    /// be divided anew. Another model or layout is an error that names the difference. Damage is
    /// detected, but forgery is not: import only from peers that you trust.
    pub fn import(&mut self, message: &[Bytes]) -> Result<(Sequence, Vec<u32>), TransferError> {
        self.config.fingerprint.as_ref().ok_or(TransferError::NoFingerprint)?;
        let (header, bytes, checksums) = message::decode(message)?;
        // The message has a checksum for each rank, which bounds the work that its header can ask for.
        let theirs =
            header.num_ranks().filter(|&it| it <= checksums.len() && self.can_import_from(it));
        let num_ranks = theirs.unwrap_or(self.config.num_ranks);
        let ours = &*self.config.layout;
        let layout = self.handoffs.layouts.get(&num_ranks).map_or(ours, |theirs| &**theirs);
        header.check(&self.config, layout)?;
        let transcript = header.transcript(&self.kv)?;
        let places = self.kv.places(&transcript);
        let sources = regroup(&places, ours.groups(), layout.groups());
        let num_rows = sources.len() * num_ranks;
        if checksums.len() != num_rows
            || Some(bytes.len()) != num_rows.checked_mul(layout.block_bytes())
        {
            return Err(TransferError::Damaged { part: "number of blocks" });
        }

        let (sequence, load) = self.begin_restore(&transcript)?;
        let blocks = load.blocks().iter();
        let blocks = blocks.map(|&(index, block)| {
            (block.index() as u32, places[index].position, places[index].group)
        });
        let (blocks, namespace) = (blocks.collect(), header.namespace());
        let import = Import { num_ranks, namespace, bytes, checksums, sources, blocks };
        self.await_restore(&sequence, load, Task::Import(Arc::new(import)));
        Ok((sequence, header.tokens))
    }

    fn can_import_from(&mut self, num_ranks: usize) -> bool {
        if num_ranks == self.config.num_ranks || self.handoffs.layouts.contains_key(&num_ranks) {
            return true;
        }
        let resharding = self.config.layout.reshard_from(num_ranks);
        let resharding = resharding
            .inspect_err(|error| tracing::warn!(%error, "cannot import from other ranks"));
        resharding.map(|it| self.handoffs.layouts.insert(num_ranks, it.source)).is_ok()
    }
}

/// The position and group of each block, in order, that a cache with the groups `theirs` has for a
/// sequence whose blocks here are `places`. Groups of one kind keep the same positions.
fn regroup(places: &[BlockPlace], ours: &[Group], theirs: &[Group]) -> Vec<(usize, usize)> {
    let mut blocks = Vec::new();
    for (group, kind) in theirs.iter().enumerate() {
        let alike = ours.iter().position(|other| other == kind);
        let own = places.iter().filter(|place| Some(place.group) == alike);
        blocks.extend(own.map(|place| (place.position, group)));
    }
    // Cross attention's come last, and a group at a time.
    blocks.sort_by_key(|&(position, group)| match theirs[group] {
        Group::Cross => (usize::MAX, group),
        _ => (position, group),
    });
    blocks
}

/// Interleaves the workers' rows, unless some are missing.
fn join(mut workers: Vec<Rows>, num_ranks: usize) -> Option<(Bytes, Vec<Checksum>)> {
    if workers.iter().map(|rows| rows.ranks.len()).sum::<usize>() != num_ranks {
        return None;
    }
    if workers.len() == 1 {
        return workers.pop().map(|rows| (rows.bytes, rows.checksums));
    }
    workers.sort_by_key(|rows| rows.ranks.start);
    let num_blocks = workers[0].checksums.len() / workers[0].ranks.len();
    let mut bytes = Vec::with_capacity(workers.iter().map(|rows| rows.bytes.len()).sum());
    let mut checksums = Vec::new();
    for (block, rows) in
        (0..num_blocks).flat_map(|block| workers.iter().map(move |rows| (block, rows)))
    {
        bytes.extend_from_slice(rows.bytes.chunks(rows.bytes.len() / num_blocks).nth(block)?);
        checksums.extend_from_slice(rows.checksums.chunks(rows.ranks.len()).nth(block)?);
    }
    Some((bytes.into(), checksums))
}
