//! What the tiers and hand-off make of an engine's own layout.

use std::sync::Arc;
use std::task::Poll;

use infermem_device::Device;
use infermem_kv::Sequence;
use infermem_tier::{HostStore, Store, TransferError};
use infermem_wire::Message;

use crate::engine::{Engine, PATIENCE, prompt};

const BLOCK_BYTES: usize = 50;

/// Every byte of its first rank is `ink`, and each further rank's are one more.
fn engine(num_ranks: usize, ink: u8, stores: &[Arc<dyn Store>]) -> Engine {
    let devices = Vec::from_iter((0..num_ranks).map(|_| Device::host()));
    let engine = Engine::new(&devices, BLOCK_BYTES, 8, stores);
    for (ink, (stream, buffer)) in (ink..).zip(&engine.ranks) {
        stream.memset(buffer, ink).unwrap();
    }
    engine
}

/// Checks that a block has on two ranks `num_rows` rows of `ink` and of the next, and then zeros.
fn assert_block(engine: &Engine, seq: &Sequence, position: usize, ink: u8, num_rows: usize) {
    let offset = engine.kv.block_table(seq, 0).unwrap()[position].index() * BLOCK_BYTES;
    for (ink, (stream, buffer)) in (ink..).zip(&engine.ranks) {
        let (mut actual, mut expected) = ([0u8; BLOCK_BYTES], [0; BLOCK_BYTES]);
        stream.download(&buffer.slice(offset..).unwrap(), &mut actual).unwrap();
        expected[..10 * num_rows].fill(ink);
        assert_eq!(actual, expected);
    }
}

fn export(mut from: Engine) -> Message {
    let (seq, mut message) = (from.prefill(&prompt(1, 1)).0, None);
    let export = from.kv.export(&seq, PATIENCE).unwrap();
    from.until(|kv| {
        if let Poll::Ready(ready) = kv.poll_export(&export).unwrap() {
            message = Some(ready);
        }
        message.is_some()
    });
    message.unwrap()
}

#[test]
fn a_store_gives_each_rank_its_rows_back_without_the_padding() {
    let stores: [Arc<dyn Store>; 1] = [Arc::new(HostStore::new(16 * BLOCK_BYTES))];
    let mut first = engine(2, 1, &stores);
    let _running = first.prefill(&prompt(1, 2));
    first.kv.start_flush();
    first.until(|kv| !kv.is_flushing());
    first.kv.finish_flush(PATIENCE).unwrap();

    let mut second = engine(2, 100, &stores);
    let (seq, hit) = second.prefill(&prompt(1, 2));
    assert_eq!(hit, 8);
    (0..2).for_each(|position| assert_block(&second, &seq, position, 1, 4));
    // Another description is another model.
    assert_eq!(engine(1, 100, &stores).prefill(&prompt(1, 2)).1, 0);
}

#[test]
fn a_hand_off_carries_only_the_rows_that_were_written() {
    let mut to = engine(2, 100, &[]);
    let (seq, tokens) = to.kv.import(&export(engine(2, 1, &[]))).unwrap();
    assert_eq!((to.loaded(&seq), tokens), (5, prompt(1, 1)));
    assert_block(&to, &seq, 0, 1, 4);
    assert_block(&to, &seq, 1, 1, 1);
}

#[test]
fn a_layout_that_cannot_reshard_refuses_another_number_of_ranks() {
    let error = engine(1, 100, &[]).kv.import(&export(engine(2, 1, &[]))).unwrap_err();
    assert!(matches!(error, TransferError::Different { field: "num_shards", .. }), "{error}");
}
