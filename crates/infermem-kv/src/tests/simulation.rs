//! Seeded random mixes of every operation, checked against the [`Memory`] model, the [`Mirror`]
//! and the [`audit`].
//!
//! `INFERMEM_KV_OPERATIONS` sets how many operations to run, and `INFERMEM_KV_SEED` the first seed.

mod modes;
mod request;
mod tiers;
mod transfers;

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use self::{request::Request, tiers::Tiers, transfers::Transfers};
use super::{
    audit::audit,
    mirror::Mirror,
    model::{Memory, Work, least_blocks},
};
use crate::{
    Adapter, Group, KvError, KvManager, Lru, Media, PinnedPrefix, Retention, Sequence, Slots,
};

const OPERATIONS_PER_SEED: usize = 500;

#[test]
fn random_operations_never_serve_a_wrong_slot() {
    let total = std::env::var("INFERMEM_KV_OPERATIONS").map_or(200_000, |n| n.parse().unwrap());
    let (mut hit_tokens, mut evicted_blocks, mut num_refusals) = (0, 0, 0);
    let mut seen =
        BTreeMap::from_iter(transfers::CASES.iter().chain(&modes::CASES).map(|&case| (case, 0)));
    let first = std::env::var("INFERMEM_KV_SEED").map_or(0, |n| n.parse().unwrap());
    for seed in first..first + total / OPERATIONS_PER_SEED {
        let mut engine = Engine::new(seed as u64);
        (0..OPERATIONS_PER_SEED).for_each(|_| engine.operate());
        engine.finish();
        hit_tokens += engine.kv.stats().hit_tokens as usize;
        evicted_blocks += engine.kv.stats().evicted_blocks as usize;
        num_refusals += engine.num_refusals;
        engine.transfers.seen.iter().for_each(|case| *seen.get_mut(case).unwrap() += 1);
    }
    assert!(seen.values().all(|&n| n > total / 20_000), "too little was exercised: {seen:?}");
    for count in [hit_tokens, evicted_blocks, num_refusals] {
        assert!(
            count > total / 200,
            "too little was exercised: {hit_tokens} {evicted_blocks} {num_refusals}"
        );
    }
}

struct Running {
    sequence: Sequence,
    owner: u64,
    /// Its tokens reach at least as far as its reserved slots.
    request: Request,
    prepared: usize,
    num_drafts: usize,
    /// Its hit, which no draft layer writes to again, and which fixes the next tokens.
    num_final: usize,
    worker_tables: Vec<Vec<usize>>,
}

struct Engine {
    seed: u64,
    usual_blocks: usize,
    append_only: bool,
    rng: Rng,
    kv: KvManager,
    memory: Memory,
    mirror: Mirror,
    tiers: Tiers,
    transfers: Transfers,
    running: Vec<Running>,
    pins: Vec<(PinnedPrefix, Request, usize)>,
    past: Vec<Request>,
    now: Duration,
    num_refusals: usize,
}

impl Drop for Engine {
    #[expect(clippy::print_stderr, reason = "names the seed of a failing test")]
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}: {:?}", self.seed, self.kv.index.shape);
        }
    }
}

impl Engine {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let block_size = rng.choice([1, 2, 3, 4, 4, 8]).unwrap();
        let groups: Vec<_> = (0..rng.choice([1, 1, 2, 2, 3]).unwrap())
            .map(|_| match rng.u8(..12) {
                0 | 1 => Group::Window { window_tokens: rng.usize(1..14) },
                4 | 5 => Group::Chunked { chunk_tokens: rng.usize(1..18) },
                6 => Group::SinkWindow {
                    window_tokens: rng.usize(1..14),
                    sink_tokens: rng.usize(..10),
                },
                7 => Group::Cross,
                2 | 3 => Group::Recurrent { checkpoint_tokens: block_size * rng.usize(1..4) },
                _ => Group::Full,
            })
            .collect();
        let num_blocks = groups.len() * (rng.usize(12..120) / block_size + 2);
        let builder = KvManager::builder(num_blocks, block_size).groups(groups).events(true);
        let builder = builder.prefix_cache(rng.u8(..12) > 0).history_tokens(rng.usize(..400));
        let num_tiers = rng.usize(..4);
        let (append_only, clears) = (rng.u8(..3) == 0, rng.u8(..4) > 0);
        let builder = builder.num_tiers(num_tiers).append_only(append_only).clear_blocks(clears);
        let builder = builder.host_blocks(if rng.bool() { rng.usize(..3 * num_blocks) } else { 0 });
        let builder = builder.draft_depth(rng.choice([0, 0, 0, 0, 1, 1, 2, 5]).unwrap());
        let mut kv = if rng.bool() { builder.policy(Lru) } else { builder }.build().unwrap();
        kv.index.tree.limit_runs(rng.choice([1, 2, 4, 16, 16]).unwrap());
        kv.index.tree.force_collisions = rng.u8(..4) == 0;
        let (memory, mirror) = (Memory::new(&kv, clears), Mirror::default());
        let (running, pins, past) = (Vec::new(), Vec::new(), vec![Request::default()]);
        Self {
            seed,
            usual_blocks: num_blocks,
            append_only,
            rng,
            kv,
            memory,
            mirror,
            tiers: Tiers::new(num_tiers),
            transfers: Transfers::default(),
            running,
            pins,
            past,
            now: Duration::ZERO,
            num_refusals: 0,
        }
    }

    fn operate(&mut self) {
        let (operation, is_crowded) = (self.rng.u8(..116), self.running.len() >= 6);
        // Some seeds have no transfers, so that a sequence is often alone.
        let is_transfer = !self.seed.is_multiple_of(4) && self.rng.u8(..5) < 2;
        match (operation, self.rng.choice(0..self.running.len())) {
            _ if is_transfer => self.transfer(),
            (0..2, _) => self.pin_or_unpin(),
            (2, _) => {
                self.kv
                    .resize(self.rng.usize(self.usual_blocks / 2..self.usual_blocks * 3 / 2))
                    .unwrap();
                self.memory.resize(&self.kv);
            }
            (3..6, _) => {
                self.now += Duration::from_secs(self.rng.u64(..20));
                self.kv.advance(self.now);
            }
            (6, _) => self.reset(),
            (7..17, _) if !is_crowded => self.admit(),
            (_, None) => self.admit(),
            (7..25, Some(at)) => self.release(at),
            (25..28, Some(at)) => self.refresh(at),
            (28..34, Some(at)) if !is_crowded => self.fork(at),
            (28..40, Some(at)) => self.truncate(at),
            (40..58, Some(at)) => self.reserve(at),
            (58..66, Some(_)) => self.prepare(None),
            (66..80, Some(at)) => self.commit(at),
            (100.., Some(at)) => self.use_a_mode(at),
            (_, Some(at)) => {
                self.reserve(at);
                self.prepare(Some(at));
                self.commit(at);
            }
        }
        audit(&self.kv);
        self.recover();
        self.mirror.catch_up(&mut self.kv);
        let is_valid = |half| !self.kv.sequences.get(half).unwrap().is_invalid;
        for (pinned, request, hit) in
            self.pins.iter().filter(|pin| pin.0.sequences.iter().all(is_valid))
        {
            let mut longer = request.clone();
            longer.tokens.push(0);
            assert!(self.mirror.longest(&self.kv, longer.prompt()) >= pinned.num_tokens());
            assert!(self.mirror.longest(&self.kv, request.prompt()) >= *hit);
        }
    }

    /// Makes a call, and checks that nothing has changed if it is refused.
    fn attempt<T>(
        &mut self,
        call: impl FnOnce(&mut KvManager, &[Running]) -> Result<T, KvError>,
    ) -> Result<T, KvError> {
        let snapshot = |kv: &KvManager| {
            let of_state = |state: &crate::sequence::SequenceState| {
                let tables: Vec<_> =
                    state.tables.iter().map(|table| table.blocks.clone()).collect();
                (state.committed, state.prepared, state.reserved, state.tail.clone(), tables)
            };
            let states: Vec<_> = kv.sequences.live().map(of_state).collect();
            (
                kv.num_transfers(),
                kv.block_counts(),
                kv.stats(),
                kv.pending_copies().to_vec(),
                kv.index.events.pending.len(),
                states,
            )
        };
        let before = snapshot(&self.kv);
        call(&mut self.kv, &self.running).inspect_err(|error| {
            assert_eq!(snapshot(&self.kv), before, "{error}");
            self.num_refusals += 1;
        })
    }

    /// Few distinct tokens and keys, so that requests often meet.
    fn request(&mut self) -> Request {
        let rng = &mut self.rng;
        let mut request = self.past[rng.usize(..self.past.len())].clone();
        if rng.bool() {
            request.tokens.truncate(rng.usize(..=request.tokens.len()));
        }
        request.tokens.truncate(60);
        let least = usize::from(request.tokens.is_empty());
        (0..rng.usize(least..12)).for_each(|_| request.tokens.push(rng.u32(..2)));
        let len = request.tokens.len();
        request.media.retain(|media| media.span().end <= len);
        request.max_hit_tokens = (rng.u8(..12) == 0).then(|| rng.usize(..=len));
        match rng.u8(..24) {
            0 => request.adapter = rng.bool().then(|| Adapter::new("a", &[rng.u8(..2)])),
            1 => request.salt = rng.choice([None, Some(&b"a"[..]), Some(&b""[..])]).unwrap(),
            2 => {
                let start = rng.usize(..len);
                let media = Media::new(start..rng.usize(start + 1..=len), &[rng.u8(..2)]);
                request.media.push(if rng.bool() { media.bidirectional() } else { media });
                request.sort_media();
            }
            3 => request.media.clear(),
            4..10 if self.kv.groups().contains(&Group::Cross) && request.encoded().len() < 10 => {
                let start = rng.usize(..len);
                let media = Media::new(start..start + 1, &[rng.u8(..2)]);
                request.media.push(media.encoded(rng.choice([1, 4, 7]).unwrap()));
                request.sort_media();
            }
            _ => {}
        }
        request
    }

    fn admit(&mut self) {
        let request = self.request();
        let expected = self.mirror.hit(&self.kv, request.prompt());
        if let Ok(sequence) = self.attempt(|kv, _| kv.admit(request.prompt())) {
            assert_eq!(self.kv.probe(request.prompt()), Ok(expected));
            assert_eq!(self.kv.num_committed(&sequence), Ok(expected));
            let is_encoded = self.kv.index.shape.num_cross > 0 && !request.encoded().is_empty();
            self.see("encoder hit", is_encoded && self.kv.needs_encoder(&sequence) == Ok(false));
            self.see("hit with draft layers", expected > 0 && self.kv.index.shape.draft_depth > 0);
            self.start_running(sequence, request);
        }
    }

    fn start_running(&mut self, sequence: Sequence, request: Request) {
        let state = self.kv.sequences.get(&sequence).unwrap();
        let prepared = state.committed as usize;
        self.running.push(Running {
            owner: self.rng.u64(..),
            request,
            prepared,
            num_drafts: 0,
            num_final: if state.tail.is_empty() { prepared } else { 0 },
            worker_tables: Vec::new(),
            sequence,
        });
    }

    /// Draws new tokens from `len` on, but for those that the sequence's hit depends on.
    fn redraw(&mut self, at: usize, len: usize) {
        let Running { request, num_final, .. } = &mut self.running[at];
        let fixed =
            if *num_final > 0 { *num_final + self.kv.index.shape.draft_depth as usize } else { 0 };
        request.tokens[len.max(fixed)..].fill_with(|| self.rng.u32(..2));
    }

    fn refresh(&mut self, at: usize) {
        let request = self.running[at].request.clone();
        if let Ok(hit) =
            self.attempt(|kv, running| kv.refresh(&running[at].sequence, request.prompt()))
        {
            self.mirror.catch_up(&mut self.kv);
            assert_eq!(hit, self.mirror.hit(&self.kv, request.prompt()));
            (self.running[at].prepared, self.running[at].num_final) = (hit, hit);
        }
    }

    fn reserve(&mut self, at: usize) {
        let (rng, sequence) = (&mut self.rng, &self.running[at].sequence);
        let reserved = self.kv.num_reserved(sequence).unwrap();
        let to_checkpoint =
            self.kv.next_checkpoint(sequence).unwrap().map_or(1, |end| end - reserved);
        let to_end = self.running[at].request.tokens.len() - reserved;
        let any = rng.usize(..20);
        let certain = rng.choice([1, 1, any, to_checkpoint, to_end, to_end]).unwrap();
        let [drafts, lookahead] =
            [(); 2].map(|()| if rng.u8(..6) == 0 { rng.usize(..5) } else { 0 });
        let lookahead = if rng.u8(..8) == 0 { to_end.saturating_sub(certain) } else { lookahead };
        let slots = Slots::new(certain).drafts(drafts).lookahead(lookahead);
        let fits =
            self.kv.num_needed_blocks(sequence, slots).unwrap() <= self.kv.num_available_blocks();
        let result = self.attempt(|kv, running| match (drafts, lookahead) {
            (0, 0) => kv.reserve(&running[at].sequence, certain),
            _ => kv.reserve_with(&running[at].sequence, slots),
        });
        if matches!(result, Ok(()) | Err(KvError::OutOfBlocks { .. })) {
            assert_eq!(result.is_ok(), fits, "`num_needed_blocks` foretold otherwise");
        }
        let is_alone = self.running.len() == 1 && self.pins.is_empty() && self.transfers.is_idle();
        let is_at_rest = self.kv.num_committed(&self.running[at].sequence) == Ok(reserved);
        let longest = reserved + certain + drafts + lookahead;
        match result {
            Err(KvError::Leased) => assert!(self.kv.num_transfers() > 0, "no lease is in the way"),
            Err(KvError::OutOfBlocks { .. }) => {
                assert!(!(is_alone && is_at_rest), "waiting cannot help")
            }
            Err(KvError::NeverFits { .. }) => {
                let encoder_tokens = self.running[at].request.encoded().len();
                assert!(least_blocks(&self.kv, longest, encoder_tokens) > self.kv.num_blocks())
            }
            _ => {}
        }
        let state = self.kv.sequences.get(&self.running[at].sequence).unwrap();
        self.see("rolling lookahead", state.rolling.is_some() && self.kv.index.shape.is_hybrid());
        if result.is_ok() && certain + drafts > 0 {
            let running = &mut self.running[at];
            running.num_drafts = drafts;
            let len = running.request.tokens.len().max(reserved + certain + drafts);
            running.request.tokens.resize_with(len, || self.rng.u32(..2));
        }
    }

    fn prepare(&mut self, including: Option<usize>) {
        let mut batch = Vec::new();
        for (at, running) in self.running.iter_mut().enumerate() {
            let state = self.kv.sequences.get(&running.sequence).unwrap();
            if including == Some(at) || state.num_known() > state.prepared || self.rng.bool() {
                let (reserved, depth) =
                    (state.reserved as usize, self.kv.index.shape.draft_depth as usize);
                let start = std::mem::replace(&mut running.prepared, reserved);
                batch.push(Work {
                    contents: running.request.contents(reserved, depth, running.num_final),
                    states: running.request.states(reserved),
                    encoded: running.request.encoded(),
                    start,
                    first_written: start.saturating_sub(depth).max(running.num_final),
                    sequence: &running.sequence,
                    owner: running.owner,
                    num_drafts: running.num_drafts,
                    worker_tables: self.append_only.then_some(&mut running.worker_tables),
                });
            }
        }
        self.memory.launch(&mut self.kv, &mut batch);
    }

    /// Checks that the sequence still holds every block that its queued steps will touch.
    fn check_in_flight(&self, at: usize) {
        let state = self.kv.sequences.get(&self.running[at].sequence).unwrap();
        let tables = state.tables.iter().flat_map(|table| &table.blocks);
        let held = Vec::from_iter(
            tables.chain(state.deferred_frees.iter().map(|it| &it.0)).map(|b| b.index()),
        );
        let touched = self.memory.blocks_in_flight(self.running[at].owner);
        assert!(touched.iter().all(|block| held.contains(block)), "given back too soon");
    }

    fn commit(&mut self, at: usize) {
        let Running { sequence, owner, prepared, request, .. } = &self.running[at];
        let (owner, start) = (*owner, self.kv.num_committed(sequence).unwrap());
        let end = if self.rng.u8(..3) == 0 { self.rng.usize(start..=*prepared) } else { *prepared };
        self.memory.wait(owner, end);
        self.kv.commit(sequence, &request.tokens[start..end]).unwrap();
        self.check_in_flight(at);
        let has_duplicates = !self.kv.sequences.get(sequence).unwrap().duplicates.is_empty();
        let num_reserved = self.kv.num_reserved(sequence).unwrap();
        self.see("append-only duplicate", self.append_only && has_duplicates);

        if self.rng.u8(..16) == 0 {
            let too_many = vec![0; num_reserved - end + 1];
            self.attempt(|kv, running| kv.commit(&running[at].sequence, &too_many)).unwrap_err();
        }
    }

    fn fork(&mut self, at: usize) {
        if let Ok(sequence) = self.attempt(|kv, running| kv.fork(&running[at].sequence)) {
            let Running { request, prepared, num_final, .. } = &self.running[at];
            let (prepared, num_final) = (*prepared, *num_final);
            self.start_running(sequence, request.clone());
            let fork = self.running.len() - 1;
            self.running[fork].num_final = num_final;
            self.redraw(fork, prepared);
        }
    }

    fn truncate(&mut self, at: usize) {
        let committed = self.kv.num_committed(&self.running[at].sequence).unwrap();
        let reserved = self.kv.num_reserved(&self.running[at].sequence).unwrap();
        let lens =
            [committed, self.rng.usize(..=committed), self.rng.usize(committed..=reserved + 1)];
        let len = self.rng.choice(lens).unwrap();
        self.truncate_to(at, len);
    }

    /// Cuts a sequence to the nearest length that it can have, and tells whether there was one.
    fn truncate_to(&mut self, at: usize, mut len: usize) -> bool {
        let state = self.kv.sequences.get(&self.running[at].sequence).unwrap();
        let [committed, known, reserved] =
            [state.committed, state.num_known(), state.reserved].map(|n| n as usize);
        let mut outcome = self.attempt(|kv, running| kv.truncate(&running[at].sequence, len));
        if let Err(KvError::CannotTruncate { possible_tokens, .. }) = outcome {
            assert!(
                len > reserved
                    || (committed..known).contains(&len)
                    || self.kv.index.shape.is_hybrid()
            );
            len = possible_tokens;
            outcome = self.attempt(|kv, running| kv.truncate(&running[at].sequence, len));
        }
        match outcome {
            Ok(()) => {}
            Err(KvError::AppendOnly { .. }) if self.append_only => return false,
            Err(KvError::Leased) if self.append_only && self.kv.num_transfers() > 0 => {
                return false;
            }
            Err(KvError::Unwritten) if !self.kv.index.unwritten.is_empty() => return false,
            Err(error) => panic!("{error}"),
        }

        self.see("part of a step", committed < len && len < reserved);
        let running = &mut self.running[at];
        running.prepared = running.prepared.min(len);
        running.num_drafts = running.num_drafts.saturating_sub(reserved - len);
        if len > committed {
            self.memory.wait(running.owner, usize::MAX);
        } else {
            // Its queued steps still run, but nothing waits for them.
            (running.num_drafts, running.owner) = (0, self.rng.u64(..));
        }
        if len < known {
            running.num_final = 0;
        }
        let is_replaced = |media: &&mut Media| {
            len < committed && media.span().start >= len && media.encoder_tokens() == 0
        };
        for media in running.request.media.iter_mut().filter(is_replaced) {
            *media = Media::new(media.span(), &[self.rng.u8(..2)]);
        }
        running.request.sort_media();
        if self.rng.bool() {
            self.redraw(at, len);
        }
        true
    }

    fn release(&mut self, at: usize) {
        let Running { sequence, request, .. } = self.running.swap_remove(at);
        let retention = match self.rng.u8(..8) {
            0 => Retention::new().priority(self.rng.i8(..)),
            1 => Retention::new().time_to_live(Duration::from_secs(self.rng.u64(..30))),
            2 => Retention::new().will_not_return(),
            _ => Retention::new(),
        };
        if self.rng.u8(..8) == 0 {
            drop(sequence);
            self.kv.advance(self.now);
            self.see("dropped handle", true);
        } else {
            self.kv.release_with(sequence, retention).unwrap();
        }
        self.past.drain(..self.past.len().saturating_sub(4));
        self.transfers.remember(&request);
        self.past.push(request);
    }

    fn pin_or_unpin(&mut self) {
        if let Some((pinned, ..)) = self.pins.pop() {
            return self.kv.unpin(pinned).unwrap();
        }
        let request = self.request();
        let hit = self.mirror.longest(&self.kv, request.prompt());
        self.pins.push((self.kv.pin(request.prompt()).unwrap(), request, hit));
    }

    fn reset(&mut self) {
        let is_idle = self.running.is_empty() && self.pins.is_empty() && self.transfers.is_idle();
        assert_eq!(self.attempt(|kv, _| kv.reset()).is_ok(), is_idle);
        self.transfers.num_resets += usize::from(is_idle);
    }

    fn release_everything(&mut self) {
        self.memory.wait_for_all();
        self.end_transfers();
        while !self.running.is_empty() {
            self.release(0);
        }
        self.pins.drain(..).for_each(|(pinned, ..)| self.kv.unpin(pinned).unwrap());
        assert_eq!(self.kv.block_counts().held, 0);
    }

    fn finish(&mut self) {
        self.release_everything();
        self.reset();
        audit(&self.kv);
        assert_eq!(self.kv.block_counts().free, self.kv.num_blocks());
        assert_eq!(self.kv.host_stats().used_blocks, 0);
    }
}
