//! Seeded random mixes of requests, late ranks, kills and faults. `INFERMEM_TIER_SEEDS` sets how many.

use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use infermem::wire::Message;
use infermem::{Export, Swapped, TransferError};

use super::engine::{Engine, config, empty_stores, four_heads};
use super::rank::decode;
use super::rig::{BLOCK_BYTES, FULL, TIMEOUT, WINDOW};
use super::store::{Call, Fault, HANG};
use crate::{once, tiers::random::Request};

const NUM_OPERATIONS: usize = 400;

#[test]
fn late_and_dying_ranks_never_cause_a_wrong_byte_or_a_leak() {
    let num_seeds = std::env::var("INFERMEM_TIER_SEEDS").map_or(6, |n| n.parse().unwrap());
    // Blocks from host memory and from the stores, restored sequences, and kills amid transfers.
    let mut totals = [0; 4];
    for seed in 0..num_seeds {
        once(|| {
            let mix = Mix::new(seed, true).run();
            let tiers = mix.engine.kv.tier_stats();
            let counts =
                [tiers[0].loaded_blocks, tiers[1].loaded_blocks, mix.num_restores, mix.num_kills];
            totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        });
    }
    assert!(!totals.contains(&0), "{totals:?}");
}

#[test]
fn the_same_calls_and_reports_give_the_same_plans_in_ten_runs_of_ten() {
    for seed in 0..2 {
        once(|| {
            let start = || {
                let mut mix = Mix::new(seed, true);
                mix.engine.set_id(seed);
                mix
            };
            let first = start().run();
            for _ in 0..10 {
                let mut again = start();
                again.engine.replayed = Some(first.engine.received.clone().into_iter());
                let (ours, theirs) = (&again.run().engine.sent, &first.engine.sent);
                let differing = ours.iter().zip(theirs).position(|(a, b)| a[..] != b[..]);
                assert_eq!((differing, ours.len()), (None, theirs.len()));
            }
        });
    }
}

#[test]
fn both_ranks_run_the_same_batches_however_late_either_is() {
    once(|| {
        let mix = Mix::new(0, false).run();
        let [first, second] = &mix.engine.ranks;
        assert!(first.batches.len() > 20 && first.batches == second.batches);
    });
}

/// What it does depends only on its seed and on what the manager answers.
struct Mix {
    rng: Rng,
    engine: Engine,
    may_kill: bool,
    requests: Vec<Request>,
    swapped: Option<Swapped>,
    export: Option<Export>,
    message: Option<Message>,
    /// The reports of dead workers that are still on their way.
    stale: Vec<Message>,
    num_restores: u64,
    num_kills: u64,
}

impl Mix {
    fn new(seed: u64, may_kill: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let layout = four_heads().with_layers([FULL, WINDOW][seed as usize % 2]);
        let config = config(&layout)
            .host_bytes(rng.usize(4..24) * BLOCK_BYTES)
            .staging_bytes(rng.usize(..8 * BLOCK_BYTES));
        Self {
            rng,
            engine: Engine::new(layout, config, &empty_stores()),
            may_kill,
            requests: Vec::new(),
            swapped: None,
            export: None,
            message: None,
            stale: Vec::new(),
            num_restores: 0,
            num_kills: 0,
        }
    }

    fn run(mut self) -> Self {
        (0..NUM_OPERATIONS).for_each(|_| self.operate());
        self.catch_up();
        let Self { engine, requests, export, .. } = &mut self;
        export.take().into_iter().for_each(|export| engine.kv.cancel_export(export));
        requests.drain(..).for_each(|request| engine.kv.release(request.seq).unwrap());
        engine.assert_at_rest();
        // The first reports what was lost along the way.
        _ = engine.flush();
        engine.flush().unwrap();
        engine.assert_at_rest();
        self
    }

    fn operate(&mut self) {
        let Self { rng, engine, requests, .. } = self;
        let (rank, has_room) = (rng.usize(..2), requests.len() < 3);
        match (rng.u8(..100), rng.choice(0..requests.len())) {
            (0..2, _) => {
                let call = rng.choice([Call::Contains, Call::Get, Call::Put]).unwrap();
                engine.stores[rank].set(call, rng.choice([HANG, Fault::Fail]).unwrap());
            }
            (2, _) => engine.stores[rank].damage(rng.usize(..20)),
            (3, _) => {
                engine.stores[rank].forget(engine.stores[rank].keys().get(rng.usize(..20)).copied())
            }
            (4..7, _) => engine.ranks[rank].is_stalled ^= true,
            (7..10, _) => engine.ranks[rank].is_muted ^= true,
            (10..12, _) if self.may_kill && engine.kv.num_transfers() > 0 => self.kill(rank),
            (10..13, _) => {
                // A replay has no such reports, and must plan the same without them.
                let stale = self.stale.drain(..).filter(|_| engine.replayed.is_none());
                engine.kv.finish_transfers(stale.map(|report| decode(&report))).unwrap();
            }
            (13..16, _) => engine.pass(Duration::from_millis(rng.u64(..3000))),
            (16..24, _) => self.catch_up(),
            (24..28, _) => self.collect_export(),
            (28..32, _) if has_room => self.restore(),
            (32..34, Some(at)) if has_room => {
                let (fork, tokens) =
                    (engine.kv.fork(&requests[at].seq), requests[at].tokens.clone());
                requests.extend(fork.ok().map(|seq| Request { seq, tokens }));
            }
            (28..50, _) if has_room => {
                let (chat, len) = (rng.u32(..8), rng.u32(5..20));
                let tokens =
                    Vec::from_iter((0..len).map(|at| if at < 4 { chat % 3 } else { chat }));
                requests.push(Request { seq: engine.ask(&tokens), tokens });
            }
            (_, None) => {}
            (50..62, Some(at)) => engine.kv.release(requests.swap_remove(at).seq).unwrap(),
            (62, Some(at)) => _ = engine.kv.cancel_load(&requests[at].seq).unwrap(),
            (63..66, Some(at)) => self.swapped = engine.kv.swap_out(&requests[at].seq).ok(),
            (66..69, Some(at)) => {
                self.export.take().into_iter().for_each(|export| engine.kv.cancel_export(export));
                self.export = engine.kv.export(&requests[at].seq, 2 * TIMEOUT).ok();
            }
            (_, Some(at)) => self.step(at),
        }
        // Otherwise the next call's transfers go in the same plan.
        if self.rng.u8(..4) > 0 {
            self.engine.exchange();
        }
    }

    /// Lets the ranks get as far as they can, however the machine schedules their threads.
    fn catch_up(&mut self) {
        self.engine.stores.iter().for_each(|store| store.recover());
        self.engine.ranks.iter_mut().for_each(|it| (it.is_stalled, it.is_muted) = (false, false));
        self.engine.settle();
    }

    fn kill(&mut self, rank: usize) {
        // A thread that hangs in a store would outlive its worker, as it would not a process.
        self.engine.stores[rank].recover();
        let stale = self.engine.kill(rank);
        self.stale.extend(stale);
        self.num_kills += 1;
        // A sequence that is still loading cannot be truncated.
        for Request { seq, .. } in &self.requests {
            self.engine.kv.cancel_load(seq).unwrap();
            self.engine.kv.truncate(seq, 0).unwrap();
        }
    }

    fn step(&mut self, at: usize) {
        let (engine, Request { seq, tokens }) = (&mut self.engine, &mut self.requests[at]);
        let Ok(Poll::Ready(done)) = engine.kv.poll_load(seq) else { return };
        if done == tokens.len() && done < 24 {
            tokens.push(self.rng.u32(..2));
        }
        let end = tokens.len().min(done + self.rng.usize(1..40));
        engine.check(seq, tokens);
        // A lack of blocks is for a later release to solve.
        if end > done
            && let Err(error) = engine.compute(seq, &tokens[..end])
        {
            assert!(error.is_retryable(), "{error}");
        }
    }

    fn collect_export(&mut self) {
        match self.export.as_ref().map(|export| self.engine.kv.poll_export(export)) {
            Some(Ok(Poll::Ready(message))) => self.message = Some(message),
            None | Some(Ok(Poll::Pending) | Err(TransferError::Expired)) => {}
            Some(Err(error)) => assert!(error.to_string().contains("was replaced"), "{error}"),
        }
    }

    fn restore(&mut self) {
        let outcome = match (&self.swapped, &self.message, self.rng.bool()) {
            (_, Some(message), true) => self.engine.kv.import(message),
            (Some(swapped), ..) => {
                self.engine.kv.swap_in(swapped).map(|seq| (seq, swapped.tokens().to_vec()))
            }
            _ => return,
        };
        match outcome {
            Ok((seq, tokens)) => {
                if self.rng.bool() {
                    self.catch_up();
                    self.num_restores += u64::from(self.engine.loaded(&seq, &tokens) > 0);
                }
                self.requests.push(Request { seq, tokens });
            }
            Err(error) => assert!(error.is_retryable(), "{error}"),
        }
    }
}
