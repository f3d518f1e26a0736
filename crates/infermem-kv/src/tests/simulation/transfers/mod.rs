//! The simulation's leases and loads, which stay in flight across its other operations.

mod forgetting;
mod parking;
mod saving;

use std::collections::{HashMap, HashSet};

use self::parking::Parked;
use super::tiers::{blocks_of, longest, needed};
use super::{Engine, Request, Running};
use crate::tests::model::Slot;
use crate::transfer::{BlockName, Lease, Load, Offload, Save, Wanted};
use crate::{KvError, Medium, Sequence, SequenceId};

/// What a run must have come across.
pub(super) const CASES: [&str; 22] = [
    "abandoned load",
    "borrowed",
    "cancelled",
    "failed restore",
    "hand-off",
    "host hit",
    "host hit across a switch",
    "host hit with append-only tables",
    "host hit with draft layers",
    "host hit with media",
    "host hit with windows or states",
    "lost memory",
    "lost memory during a load",
    "no room",
    "partial load",
    "private restore",
    "released while loading",
    "repair",
    "restore",
    "saved",
    "stale",
    "whole load",
];

#[derive(Default)]
pub(super) struct Transfers {
    flights: Vec<Flight>,
    waiting: Vec<Waiting>,
    parked: Vec<Parked>,
    /// What each block of host memory holds.
    host: HashMap<usize, Vec<Slot>>,
    /// Requests that the pool may have forgotten.
    old: Vec<Request>,
    pub(super) num_resets: usize,
    /// The blocks of host memory that were written before the last switch of weights.
    from_before_switch: HashSet<usize>,
    pub(super) seen: Vec<&'static str>,
}

impl Transfers {
    pub(super) fn is_idle(&self) -> bool {
        self.flights.is_empty() && self.waiting.is_empty()
    }

    pub(super) fn remember(&mut self, request: &Request) {
        self.old.drain(..self.old.len().saturating_sub(24));
        self.old.push(request.clone());
    }
}

struct Waiting {
    sequence: Sequence,
    request: Request,
    /// Present until its load has begun.
    wanted: Option<Wanted>,
    num_tokens: usize,
}

struct Flight {
    fence: usize,
    is_copied: bool,
    kind: Kind,
}

enum Kind {
    Save(Lease, usize),
    Prefix(Save, usize),
    Offload(Offload),
    Park(Lease, Parked),
    Load(Load, Inbound),
}

struct Inbound {
    waiter: SequenceId,
    request: Request,
    /// For each block, its tier and its contents, unless it turns out lost or damaged.
    sources: Vec<Option<(usize, Vec<Slot>)>>,
    /// The indices of the blocks that it borrows from the device.
    borrowed: Vec<usize>,
    /// Empty for a restore.
    names: Vec<BlockName>,
    /// The tokens that it would give if no block arrived, and if all did.
    start: usize,
    end: usize,
}

impl Engine {
    pub(super) fn transfer(&mut self) {
        let Transfers { flights, waiting, parked, .. } = &self.transfers;
        let has_room = waiting.len() < 3 && self.running.len() < 8;
        let lens = [self.tiers.len(), flights.len(), waiting.len(), parked.len()];
        let [tier, flight, waiter, parked] = lens.map(|len| self.rng.choice(0..len));
        let has_host = self.kv.host_stats().num_blocks > 0;
        match self.rng.u8(..100) {
            _ if has_host && self.rng.u8(..6) == 0 => self.offload(),
            _ if has_host && self.rng.u8(..12) == 0 => self.push_to_host(),
            _ if has_host && self.rng.u8(..100) == 0 => self.switch_weights(),
            _ if self.rng.u8(..150) == 0 => self.lose_memory(),
            0 => {
                tier.into_iter().for_each(|tier| self.save_everything(tier));
                self.finish();
            }
            1 if let Some(tier) = tier => self.tiers.decay(tier, &mut self.rng),
            2..8 if let Some(tier) = tier => self.save_everything(tier),
            8..20 if let Some(tier) = tier => _ = self.save(tier),
            20..38 if (tier.is_some() || has_host) && has_room => self.ask(),
            38..44 if let Some(at) = self.rng.choice(0..self.running.len()) => self.park(at),
            44..51 if has_room && let Some(at) = parked => self.restore(at),
            51..74 if let Some(at) = waiter => self.attend(at),
            74..82 if let Some(at) = flight => self.copy(at),
            _ if let Some(at) = flight => self.land(at),
            _ => {}
        }
        let holds =
            |it: &&Flight| !matches!(&it.kind, Kind::Prefix(save, _) if save.blocks().is_empty());
        assert_eq!(self.kv.num_transfers(), self.transfers.flights.iter().filter(holds).count());
        for Waiting { sequence, num_tokens, .. } in &self.transfers.waiting {
            assert_eq!(self.kv.num_committed(sequence), Ok(*num_tokens), "not the longest hit");
        }
    }

    pub(super) fn end_transfers(&mut self) {
        while !self.transfers.flights.is_empty() {
            self.land(0);
        }
        for waiting in self.transfers.waiting.drain(..) {
            self.kv.release(waiting.sequence).unwrap();
        }
    }

    /// Moves the bytes of every transfer under way.
    pub(super) fn copy_all(&mut self) {
        (0..self.transfers.flights.len()).for_each(|at| self.copy(at));
    }

    pub(super) fn see(&mut self, case: &'static str, has_happened: bool) {
        self.transfers.seen.extend(has_happened.then_some(case));
    }

    fn take_off(&mut self, kind: Kind) {
        self.transfers.flights.push(Flight { fence: self.memory.fence(), is_copied: false, kind });
    }

    /// Whether this seed saves with `begin_save`, and not with `lease_unsaved`.
    fn saves_prefixes(&self) -> bool {
        !self.seed.is_multiple_of(3)
    }

    #[expect(deprecated, reason = "leases of unsaved blocks must keep working")]
    fn save(&mut self, tier: usize) -> bool {
        if self.saves_prefixes() {
            return self.save_prefix(tier);
        }
        let (max_blocks, may_have) = (self.rng.usize(1..24), self.kv.may_have_unsaved(tier));
        let Some(lease) = self.kv.lease_unsaved(tier, max_blocks) else { return false };
        assert!(may_have && lease.blocks().len() <= max_blocks);
        self.kv.log_offloaded(Medium::Disk, &lease, 0..);
        lease.names().iter().for_each(|&name| self.tiers.give(tier, name, true));
        self.take_off(Kind::Save(lease, tier));
        true
    }

    /// Checks that the tier has then been given every block that a request could hit.
    fn save_everything(&mut self, tier: usize) {
        if self.rng.u8(..8) == 0 {
            self.tiers.wipe(tier);
            self.kv.mark_unsaved(tier);
        }
        while self.save(tier) {
            self.land(self.transfers.flights.len() - 1);
        }
        self.copy_all();
        if !self.kv.index.unwritten.is_empty() {
            return;
        }
        self.mirror.catch_up(&mut self.kv);
        let request = self.request();
        let (hit, blocks) =
            (self.mirror.longest(&self.kv, request.prompt()), blocks_of(&self.kv, &request));
        // A prefix's unlikely window blocks are left out, and so is what comes back from host memory.
        let is_owed = |index: &usize| {
            let group = self.kv.groups()[index % self.kv.groups().len()];
            (group.keeps_every_block() || !self.saves_prefixes()) && self.transfers.host.is_empty()
        };
        for index in needed(&self.kv, 0, hit).into_iter().filter(is_owed) {
            assert!(self.tiers.was_given(tier, &blocks[index]), "block {index} was never saved");
        }
    }

    fn ask(&mut self) {
        // Of a few, the one that the tiers can add most to.
        let gain = |old: &&Request| {
            let blocks = blocks_of(&self.kv, old).into_iter();
            let cached = self.kv.probe(old.prompt()).unwrap_or(0) / self.kv.block_size();
            let is_kept = |block: &Vec<Slot>| {
                self.tiers.has(block)
                    || self.transfers.host.values().any(|copy| copy.starts_with(block))
            };
            blocks.skip(cached * self.kv.groups().len()).filter(is_kept).count()
        };
        let few = (0..4).filter_map(|_| self.rng.choice(&self.transfers.old));
        let old = few.max_by_key(gain).cloned();
        let request = old.filter(|old| !old.tokens.is_empty()).unwrap_or_else(|| self.request());
        let Ok(sequence) = self.kv.admit(request.prompt()) else { return };
        let num_tokens = self.kv.num_committed(&sequence).unwrap();
        let Some(wanted) = self.kv.expect_load(&sequence, request.prompt()).unwrap() else {
            return self.kv.release(sequence).unwrap();
        };
        let blocks_in = |num_tokens| num_tokens / self.kv.block_size() * self.kv.groups().len();
        let most = blocks_in(request.longest_hit(&self.kv));
        assert!(wanted.names().len() == most || self.tiers.len() == 0);
        assert_eq!(wanted.num_cached(), blocks_in(num_tokens));
        for (&name, slots) in wanted.names().iter().zip(blocks_of(&self.kv, &request)) {
            self.tiers.learn(&self.kv, name, &slots);
        }
        let wanted = Some(wanted);
        self.transfers.waiting.push(Waiting { sequence, request, wanted, num_tokens });
    }

    /// Takes a waiting sequence further, or gives up on it.
    fn attend(&mut self, at: usize) {
        let mut waiting = self.transfers.waiting.swap_remove(at);
        let (sequence, id) = (&waiting.sequence, waiting.sequence.id());
        let refusal = match self.rng.u8(..5) {
            0 => self.attempt(|kv, _| kv.reserve(sequence, 1)),
            1 => self.attempt(|kv, _| kv.truncate(sequence, 0)),
            2 => self.attempt(|kv, _| kv.fork(sequence).map(drop)),
            3 => self.attempt(|kv, _| kv.lease_sequence(sequence).map(drop)),
            _ => self.attempt(|kv, _| kv.refresh(sequence, waiting.request.prompt()).map(drop)),
        };
        assert_eq!(refusal, Err(KvError::Loading));

        let is_for_it =
            |flight: &Flight| matches!(&flight.kind, Kind::Load(_, to) if to.waiter == id);
        let is_loading = self.transfers.flights.iter().any(is_for_it);
        match self.rng.u8(..8) {
            0 => {
                self.see("released while loading", is_loading);
                self.kv.release(waiting.sequence).unwrap();
            }
            2.. if is_loading || waiting.wanted.is_some() => {
                self.begin_load(&mut waiting);
                self.transfers.waiting.push(waiting);
            }
            _ => {
                self.see("cancelled", is_loading);
                let Waiting { sequence, request, num_tokens: prepared, .. } = waiting;
                assert_eq!(self.kv.stop_loading(&sequence), Ok(prepared));
                self.start_running(sequence, request);
            }
        }
    }

    fn begin_load(&mut self, waiting: &mut Waiting) {
        let Some(wanted) = &waiting.wanted else { return };
        let (names, request) = (wanted.names().to_vec(), waiting.request.clone());
        let tiers = Vec::from_iter(names.iter().map(|&name| self.tiers.first_with(name)));
        let is_stored = |index: usize| tiers[index].is_some();
        let most = names.len() / self.kv.groups().len() * self.kv.block_size();
        let start = self.mirror.longest(&self.kv, request.prompt().max_hit_tokens(most));
        let listed = self.mirror.listed(&self.kv, request.prompt());
        let load = match self.attempt(|kv, _| kv.begin_load(wanted, is_stored)) {
            Ok(load) => load,
            Err(error) => return self.check_refusal(&error),
        };
        let indices = Vec::from_iter(load.blocks().iter().map(|&(index, _)| index));
        let on_host = |index| load.host_block(indices.binary_search(&index).ok()?);
        let has = |index| is_stored(index) || listed.contains(&index) || on_host(index).is_some();
        let end = longest(&self.kv, &request, start, most, has);
        let (borrowed, fetched): (Vec<_>, Vec<_>) =
            needed(&self.kv, start, end).into_iter().partition(|index| listed.contains(index));
        assert_eq!(indices, fetched);
        let source = |&index: &usize| match on_host(index) {
            Some(block) => Some((usize::MAX, self.transfers.host[&block].clone())),
            None => Some((tiers[index].unwrap(), self.tiers.contents(names[index]).into())),
        };
        let sources = indices.iter().map(source).collect();
        self.see_host_hit(&request, &Vec::from_iter(indices.iter().filter_map(|&at| on_host(at))));
        self.see("borrowed", !borrowed.is_empty());
        let waiter = waiting.sequence.id();
        let inbound = Inbound { waiter, request, sources, borrowed, names, start, end };
        self.take_off(Kind::Load(load, inbound));
        waiting.wanted = None;
    }

    fn check_refusal(&mut self, error: &KvError) {
        let is_alone = self.running.is_empty() && self.pins.is_empty() && self.transfers.is_idle();
        assert!(!(is_alone && error.is_retryable()), "waiting cannot help");
        self.see("no room", true);
    }

    /// Moves a transfer's bytes, which can be long before it ends.
    #[expect(deprecated, reason = "leases of unsaved blocks must keep working")]
    fn copy(&mut self, at: usize) {
        let Flight { fence, is_copied, kind } = &mut self.transfers.flights[at];
        if std::mem::replace(is_copied, true) {
            return;
        }
        let fence = if self.rng.bool() { *fence } else { self.memory.fence() };
        match kind {
            Kind::Save(lease, tier) => {
                for (&block, &name) in lease.blocks().iter().zip(lease.names()) {
                    self.tiers.learn(&self.kv, name, self.memory.block_after(fence, block));
                    self.tiers.give(*tier, name, self.rng.u8(..64) == 0);
                }
            }
            Kind::Prefix(save, tier) => {
                let names = saving::names(save, self.kv.groups().len());
                for (&block, name) in save.blocks().iter().zip(names) {
                    self.tiers.learn(&self.kv, name, self.memory.block_after(fence, block));
                    self.tiers.give(*tier, name, self.rng.u8(..64) == 0);
                }
            }
            Kind::Offload(offload) => {
                let blocks = offload.blocks().collect();
                self.copy_to_host(fence, blocks);
            }
            Kind::Park(lease, parked) => {
                let read = |&block| self.memory.block_after(fence, block).to_vec();
                parked.blocks = lease.blocks().iter().map(read).collect();
            }
            Kind::Load(load, inbound) => {
                let is_faulty = self.rng.bool();
                for (&(_, block), source) in load.blocks().iter().zip(&mut inbound.sources) {
                    source.take_if(|_| is_faulty && self.rng.u8(..4) == 0);
                    let slots = self.memory.block_after(fence, block);
                    slots.fill((usize::MAX, 1));
                    source.iter().for_each(|(_, from)| slots[..from.len()].copy_from_slice(from));
                }
            }
        }
    }

    fn land(&mut self, at: usize) {
        self.copy(at);
        match self.transfers.flights.swap_remove(at).kind {
            Kind::Save(lease, _) => {
                self.kv.end_lease(lease).unwrap();
                self.see("saved", true);
            }
            Kind::Park(lease, parked) => {
                self.kv.end_lease(lease).unwrap();
                self.transfers.parked.drain(..self.transfers.parked.len().saturating_sub(3));
                self.transfers.parked.push(parked);
            }
            Kind::Prefix(save, tier) => self.finish_prefix(save, tier),
            Kind::Offload(offload) => self.finish_offload(offload),
            Kind::Load(load, inbound) => self.finish_load(load, inbound),
        }
    }

    fn finish_load(&mut self, load: Load, inbound: Inbound) {
        let Inbound { waiter, request, sources, borrowed, names, start, end } = inbound;
        let tier_of = |at: usize| sources[at].as_ref().map(|(tier, _)| *tier);
        let arrivals = load.blocks().iter().enumerate();
        let arrived = Vec::from_iter(arrivals.filter_map(|(at, b)| Some((b.0, tier_of(at)?))));
        let invalid = Vec::from_iter(self.kv.transfers.in_flight.values().filter_map(|transfer| {
            let holder = transfer.sequence.as_ref()?;
            let is_invalid = |&node: &_| self.kv.index.tree[node].eviction.is_invalid;
            (self.kv.sequences.get(holder).unwrap().is_invalid
                || transfer.nodes.iter().any(is_invalid))
            .then(|| holder.id())
        }));
        // A load does not renew a run's time to live, so one that has expired goes once it is unheld.
        let (tree, now_micros) = (&self.kv.index.tree, self.now.as_micros() as u64);
        let has_expired = |node| {
            let mut eviction = tree[node].eviction;
            eviction.drop_expired_priority(now_micros);
            eviction.tick > 0 && eviction.highest.has_expired(now_micros)
        };
        let transfer = &self.kv.transfers.in_flight[&load.id];
        let holds_expired = transfer.nodes.iter().copied().any(has_expired);
        self.kv.finish_load(load, tier_of).unwrap();
        self.mirror.catch_up(&mut self.kv);

        if invalid.iter().any(|&holder| !self.kv.contains(holder)) {
            // The load went on from an invalid block, and so gives nothing.
            return;
        }
        let num_tokens = if names.is_empty() {
            let is_whole = arrived.len() == sources.len();
            self.see(if is_whole { "restore" } else { "failed restore" }, true);
            if is_whole { end } else { start }
        } else {
            let stored = arrived.iter().filter(|(_, tier)| *tier < usize::MAX);
            stored.for_each(|&(index, tier)| self.tiers.came_from(tier, names[index]));
            let hit = longest(&self.kv, &request, start, end, |index| {
                borrowed.contains(&index) || arrived.iter().any(|a| a.0 == index)
            });
            self.see(if hit == end { "whole load" } else { "partial load" }, hit > start);
            // Others get it too, even if its own sequence has gone, unless its last position has
            // no block to keep it in the index.
            let end_of =
                |index: &usize| (index / self.kv.groups().len() + 1) * self.kv.block_size();
            let ends_bare = needed(&self.kv, start, hit).last().map(end_of) != Some(hit);
            assert!(
                ends_bare
                    || holds_expired
                    || self.mirror.longest(&self.kv, request.prompt()) >= hit
            );
            hit
        };
        match self.transfers.waiting.iter_mut().find(|waiting| waiting.sequence.id() == waiter) {
            Some(waiting) => waiting.num_tokens = num_tokens,
            None => self.see("abandoned load", true),
        }
    }
}
