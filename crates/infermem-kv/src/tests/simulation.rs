//! Seeded random mixes of every operation, checked against the [`Memory`] model, the [`Mirror`]
//! and the [`audit`].
//!
//! `INFERMEM_KV_OPERATIONS` sets how many operations to run.

mod tiers;
mod transfers;

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use self::{tiers::Tiers, transfers::Transfers};
use super::{
    audit::audit,
    mirror::Mirror,
    model::{Memory, Work, digest, least_blocks},
};
use crate::{
    Adapter, Group, KvError, KvManager, Lru, Media, PinnedPrefix, Prompt, Retention, Sequence,
    Slots,
};

const OPERATIONS_PER_SEED: usize = 500;

#[test]
fn random_operations_never_serve_a_wrong_slot() {
    let total = std::env::var("INFERMEM_KV_OPERATIONS").map_or(200_000, |n| n.parse().unwrap());
    let (mut hit_tokens, mut evicted_blocks, mut num_refusals) = (0, 0, 0);
    let mut seen = BTreeMap::from(transfers::CASES.map(|case| (case, 0)));
    for seed in 0..total / OPERATIONS_PER_SEED {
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

#[derive(Clone, Default)]
struct Request {
    tokens: Vec<u32>,
    adapter: Option<Adapter>,
    salt: Option<&'static [u8]>,
    media: Vec<Media>,
}

impl Request {
    fn prompt(&self) -> Prompt<'_> {
        let prompt = Prompt::new(&self.tokens).media(&self.media);
        let prompt = self.adapter.iter().fold(prompt, Prompt::adapter);
        self.salt.into_iter().fold(prompt, Prompt::salt)
    }

    fn sort_media(&mut self) {
        self.media.sort_by_key(|m| (m.span().start, m.span().end, m.digest().to_vec()));
    }

    /// What the first `len` slots must hold.
    fn contents(&self, len: usize) -> Vec<u64> {
        let mut content = digest((&self.adapter, self.salt));
        let of_token = |(at, token): (usize, &u32)| {
            let media: Vec<_> =
                self.media.iter().filter(|media| media.span().contains(&at)).collect();
            content = digest((content, token, media));
            content
        };
        self.tokens[..len].iter().enumerate().map(of_token).collect()
    }
}

struct Running {
    sequence: Sequence,
    owner: u64,
    /// Its tokens reach at least as far as its reserved slots.
    request: Request,
    prepared: usize,
    num_drafts: usize,
}

struct Engine {
    seed: u64,
    usual_blocks: usize,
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
            .map(|_| match rng.u8(..5) {
                0 | 1 => Group::Window { window_tokens: rng.usize(1..14) },
                2 => Group::Recurrent { checkpoint_tokens: block_size * rng.usize(1..4) },
                _ => Group::Full,
            })
            .collect();
        let num_blocks = groups.len() * (rng.usize(12..120) / block_size + 2);
        let builder = KvManager::builder(num_blocks, block_size).groups(groups).events(true);
        let builder = builder.prefix_cache(rng.u8(..12) > 0).history_tokens(rng.usize(..400));
        let num_tiers = rng.usize(..4);
        let builder = builder.num_tiers(num_tiers);
        let mut kv = if rng.bool() { builder.policy(Lru) } else { builder }.build().unwrap();
        kv.index.tree.limit_runs(rng.choice([1, 2, 4, 16, 16]).unwrap());
        kv.index.tree.force_collisions = rng.u8(..4) == 0;
        let (memory, mirror) = (Memory::new(&kv), Mirror::default());
        let (running, pins, past) = (Vec::new(), Vec::new(), vec![Request::default()]);
        Self {
            seed,
            usual_blocks: num_blocks,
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
        let (operation, is_crowded) = (self.rng.u8(..100), self.running.len() >= 6);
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
            (_, Some(at)) => {
                self.reserve(at);
                self.prepare(Some(at));
                self.commit(at);
            }
        }
        audit(&self.kv);
        self.mirror.catch_up(&mut self.kv);
        for (pinned, request, hit) in &self.pins {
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
            let of_state = |state: &crate::sequence::State| {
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
        match rng.u8(..24) {
            0 => request.adapter = rng.bool().then(|| Adapter::new("a", &[rng.u8(..2)])),
            1 => request.salt = rng.choice([None, Some(&b"a"[..]), Some(&b""[..])]).unwrap(),
            2 => {
                let start = rng.usize(..len);
                request.media.push(Media::new(start..rng.usize(start + 1..=len), &[rng.u8(..2)]));
                request.sort_media();
            }
            3 => request.media.clear(),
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
            let owner = self.rng.u64(..);
            self.running.push(Running {
                sequence,
                owner,
                request,
                prepared: expected,
                num_drafts: 0,
            });
        }
    }

    fn refresh(&mut self, at: usize) {
        let request = self.running[at].request.clone();
        if let Ok(hit) =
            self.attempt(|kv, running| kv.refresh(&running[at].sequence, request.prompt()))
        {
            self.mirror.catch_up(&mut self.kv);
            assert_eq!(hit, self.mirror.hit(&self.kv, request.prompt()));
            self.running[at].prepared = hit;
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
        let result = self.attempt(|kv, running| match (drafts, lookahead) {
            (0, 0) => kv.reserve(&running[at].sequence, certain),
            _ => kv.reserve_with(
                &running[at].sequence,
                Slots::new(certain).drafts(drafts).lookahead(lookahead),
            ),
        });
        let is_alone = self.running.len() == 1 && self.pins.is_empty() && self.transfers.is_idle();
        let is_at_rest = self.kv.num_committed(&self.running[at].sequence) == Ok(reserved);
        let longest = reserved + certain + drafts + lookahead;
        match result {
            Err(KvError::OutOfBlocks { .. }) => {
                assert!(!(is_alone && is_at_rest), "waiting cannot help")
            }
            Err(KvError::NeverFits { .. }) => {
                assert!(least_blocks(&self.kv, longest) > self.kv.num_blocks())
            }
            _ => {}
        }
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
            if including == Some(at) || self.rng.bool() {
                let reserved = self.kv.num_reserved(&running.sequence).unwrap();
                batch.push(Work {
                    contents: running.request.contents(reserved),
                    start: std::mem::replace(&mut running.prepared, reserved),
                    sequence: &running.sequence,
                    owner: running.owner,
                    num_drafts: running.num_drafts,
                });
            }
        }
        self.memory.launch(&mut self.kv, &batch);
    }

    fn commit(&mut self, at: usize) {
        let Running { sequence, owner, prepared, request, .. } = &self.running[at];
        let (owner, start) = (*owner, self.kv.num_committed(sequence).unwrap());
        let end = if self.rng.u8(..3) == 0 { self.rng.usize(start..=*prepared) } else { *prepared };
        self.memory.wait(owner, end);
        self.kv.commit(sequence, &request.tokens[start..end]).unwrap();
        let free = self.kv.index.blocks.free.as_slice();
        assert!(
            self.memory
                .blocks_in_flight(owner)
                .iter()
                .all(|&block| free.iter().all(|f| f.index() != block))
        );

        if self.rng.u8(..16) == 0 {
            let too_many = vec![0; self.kv.num_reserved(sequence).unwrap() - end + 1];
            self.attempt(|kv, running| kv.commit(&running[at].sequence, &too_many)).unwrap_err();
        }
    }

    fn fork(&mut self, at: usize) {
        if let Ok(sequence) = self.attempt(|kv, running| kv.fork(&running[at].sequence)) {
            let Running { request, prepared, .. } = &self.running[at];
            let (mut request, prepared, owner) = (request.clone(), *prepared, self.rng.u64(..));
            request.tokens[prepared..].fill_with(|| self.rng.u32(..2));
            self.running.push(Running { sequence, owner, request, prepared, num_drafts: 0 });
        }
    }

    fn truncate(&mut self, at: usize) {
        let committed = self.kv.num_committed(&self.running[at].sequence).unwrap();
        let mut len = if self.rng.bool() { committed } else { self.rng.usize(..=committed + 1) };
        if let Err(error) = self.attempt(|kv, running| kv.truncate(&running[at].sequence, len)) {
            let KvError::CannotTruncate { possible_tokens, .. } = error else { panic!("{error}") };
            assert!(len > committed || self.kv.index.shape.is_hybrid());
            len = possible_tokens;
            self.kv.truncate(&self.running[at].sequence, len).unwrap();
        }
        let running = &mut self.running[at];
        // Its queued steps still run, but nothing waits for them.
        (running.prepared, running.num_drafts, running.owner) = (len, 0, self.rng.u64(..));
        if self.rng.bool() {
            running.request.tokens[len..].fill_with(|| self.rng.u32(..2));
        }
        if len < committed {
            for media in running.request.media.iter_mut().filter(|media| media.span().start >= len)
            {
                *media = Media::new(media.span(), &[self.rng.u8(..2)]);
            }
            running.request.sort_media();
        }
    }

    fn release(&mut self, at: usize) {
        let Running { sequence, request, .. } = self.running.swap_remove(at);
        let retention = match self.rng.u8(..8) {
            0 => Retention::new().priority(self.rng.i8(..)),
            1 => Retention::new().time_to_live(Duration::from_secs(self.rng.u64(..30))),
            2 => Retention::new().will_not_return(),
            _ => Retention::new(),
        };
        self.kv.release_with(sequence, retention).unwrap();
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

    fn finish(&mut self) {
        self.memory.wait_for_all();
        self.end_transfers();
        while !self.running.is_empty() {
            self.release(0);
        }
        self.pins.drain(..).for_each(|(pinned, ..)| self.kv.unpin(pinned).unwrap());
        assert_eq!(self.kv.block_counts().held, 0);
        self.reset();
        audit(&self.kv);
        assert_eq!(self.kv.block_counts().free, self.kv.num_blocks());
    }
}
