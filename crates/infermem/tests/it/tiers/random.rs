//! Seeded random mixes of everything, against real threads. `INFERMEM_TIER_SEEDS` sets how many.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use infermem::tier::{HostStore, Medium};
use infermem::wire::Message;
use infermem::{Export, Sequence, Swapped, TransferError};

use super::rig::*;
use super::store::{Call, Fault, HANG, TestStore};
use crate::{device, once};

#[test]
fn random_transfers_never_serve_a_wrong_byte() {
    let num_seeds = std::env::var("INFERMEM_TIER_SEEDS").map_or(6, |n| n.parse().unwrap());
    let (mut loaded_blocks, mut num_restores) = (0, 0);
    for seed in 0..num_seeds {
        once(|| {
            let mut engine = Engine::new(seed);
            (0..400).for_each(|_| engine.operate());
            engine.finish();
            loaded_blocks +=
                engine.rig.tier_stats().iter().map(|tier| tier.loaded_blocks).sum::<u64>();
            num_restores += engine.num_restores;
        });
    }
    assert!(loaded_blocks.min(num_restores) > num_seeds, "{loaded_blocks} {num_restores}");
}

pub struct Request {
    pub seq: Sequence,
    pub tokens: Vec<u32>,
}

struct Engine {
    rng: Rng,
    rig: Rig,
    stores: [Arc<TestStore>; 2],
    requests: Vec<Request>,
    swapped: Option<Swapped>,
    export: Option<Export>,
    message: Option<Message>,
    num_restores: u64,
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stores.iter().for_each(|store| store.recover());
    }
}

impl Engine {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let layout = layout().with_layers([FULL, WINDOW, RECURRENT][seed as usize % 3]);
        let devices = Vec::from_iter((0..rng.usize(1..3)).map(|_| device()));
        let stores = [Medium::Disk, Medium::Remote].map(TestStore::new);
        let builder = builder_on(&devices, layout, 24)
            .resizable(32)
            .events(true)
            .staging_bytes(rng.usize(..8 * BLOCK_BYTES))
            .swap_bytes(16 * BLOCK_BYTES)
            .tier(HostStore::new(rng.usize(..24 * BLOCK_BYTES)));
        let rig = Rig::new(stores.iter().fold(builder, |with, store| with.tier(store.clone())));
        let (requests, swapped, export, message) = (Vec::new(), None, None, None);
        Self { rng, rig, stores, requests, swapped, export, message, num_restores: 0 }
    }

    fn operate(&mut self) {
        let Self { rng, rig, requests, .. } = self;
        let (store, has_room) = (&self.stores[rng.usize(..2)], requests.len() < 3);
        match (rng.u8(..100), rng.choice(0..requests.len())) {
            (0..3, _) => {
                let call = rng.choice([Call::Contains, Call::Get, Call::Put]).unwrap();
                let faults =
                    [HANG, Fault::HangAfter(1), Fault::Fail, Fault::Panic, Fault::Nonsense];
                store.set(call, rng.choice(faults).unwrap());
            }
            (3..9, _) => store.recover(),
            (9, _) => store.damage(rng.usize(..40)),
            (10, _) => _ = rig.resize(rng.usize(20..32)).unwrap(),
            (11..15, _) => rig.pass(Duration::from_millis(rng.u64(..3000))),
            (15..20, _) => self.catch_up(),
            (20..24, _) => self.collect_export(),
            (24..30, _) if has_room => self.restore(),
            (24..46, _) if has_room => {
                let (chat, len) = (rng.u32(..8), rng.u32(5..24));
                let tokens =
                    Vec::from_iter((0..len).map(|at| if at < 4 { chat % 3 } else { chat }));
                requests.push(Request { seq: rig.ask(&tokens), tokens });
            }
            (_, None) => {}
            (46..58, Some(at)) => rig.release(requests.swap_remove(at).seq).unwrap(),
            (58..60, Some(at)) => _ = rig.cancel_load(&requests[at].seq).unwrap(),
            (60..64, Some(at)) => self.swapped = rig.swap_out(&requests[at].seq).ok(),
            (64..68, Some(at)) => {
                self.export.take().into_iter().for_each(|export| rig.cancel_export(export));
                self.export = rig.export(&requests[at].seq, 2 * TIMEOUT).ok();
            }
            (_, Some(at)) => self.step(at),
        }
        self.rig.pass(Duration::ZERO);
    }

    /// Lets the threads get as far as they can, however the machine schedules them.
    fn catch_up(&mut self) {
        self.stores.iter().for_each(|store| store.recover());
        self.rig.settle();
    }

    fn step(&mut self, at: usize) {
        let (rig, Request { seq, tokens }) = (&mut self.rig, &mut self.requests[at]);
        let Ok(Poll::Ready(done)) = rig.poll_load(seq) else { return };
        rig.check(seq, tokens);
        if done == tokens.len() && done < 28 {
            tokens.push(self.rng.u32(..2));
        }
        // A lack of blocks is for a later release to solve.
        _ = rig.try_compute(seq, &tokens[..tokens.len().min(done + self.rng.usize(1..40))]);
    }

    fn collect_export(&mut self) {
        match self.export.as_ref().map(|export| self.rig.poll_export(export)) {
            Some(Ok(Poll::Ready(message))) => self.message = Some(message),
            None | Some(Ok(Poll::Pending) | Err(TransferError::Expired)) => {}
            Some(Err(error)) => panic!("{error}"),
        }
    }

    fn restore(&mut self) {
        let outcome = match (&self.swapped, &self.message, self.rng.bool()) {
            (_, Some(message), true) => self.rig.import(message),
            (Some(swapped), ..) if !swapped.tokens().is_empty() => {
                self.rig.swap_in(swapped).map(|seq| (seq, swapped.tokens().to_vec()))
            }
            _ => return,
        };
        match outcome {
            Ok((seq, tokens)) => {
                if self.rng.bool() {
                    assert_eq!(self.rig.loaded(&seq, &tokens), tokens.len());
                    self.num_restores += 1;
                }
                self.requests.push(Request { seq, tokens });
            }
            Err(error) => assert!(error.is_retryable(), "{error}"),
        }
    }

    fn finish(&mut self) {
        self.catch_up();
        self.export.take().into_iter().for_each(|export| self.rig.cancel_export(export));
        self.requests.drain(..).for_each(|request| self.rig.release(request.seq).unwrap());
        self.rig.assert_at_rest();
        // The first reports what was lost along the way.
        _ = self.rig.flush(PATIENCE);
        self.rig.flush(PATIENCE).unwrap();
        let host = self.rig.tier_stats()[0];
        assert_eq!((host.errors, host.unsaved_blocks), (0, 0), "the pinned pool ran dry");
    }
}
