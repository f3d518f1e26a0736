//! Sequences that are swapped or handed off, and what plans and reports show of them.

use std::task::Poll;

use infermem::tier::Report;
use infermem::wire::Message;
use infermem::{DType, KvLayout, Prompt, Sequence};
use rstest::rstest;

use super::engine::{Engine, config, empty_stores, four_heads};
use super::heads::Heads;
use super::rank::{Order, decode};
use super::rig::{BLOCK_SIZE, PATIENCE, Rig, WINDOW, builder_on, ready, tokens};
use crate::{device, once};

fn message_of(engine: &mut Engine, seq: &Sequence) -> Message {
    let export = engine.kv.export(seq, PATIENCE).unwrap();
    engine.until(|it| ready(it.kv.poll_export(&export).unwrap()))
}

#[rstest]
fn a_swapped_sequence_comes_back_on_both_ranks(#[values(0, 1)] late: usize) {
    once(|| {
        let (mut engine, prompt) = (Engine::over(&empty_stores()), tokens(1, 11));
        let (seq, _) = engine.prefill(&prompt[..10]);
        let swapped = engine.kv.swap_out(&seq).unwrap();
        engine.release_last(seq);
        engine.scribble();

        let seq = engine.kv.swap_in(&swapped).unwrap();
        engine.ranks[late].is_stalled = true;
        (0..3).for_each(|_| engine.exchange());
        assert_eq!(engine.kv.poll_load(&seq), Ok(Poll::Pending));
        engine.ranks[late].is_stalled = false;
        assert_eq!(engine.loaded(&seq, &prompt), 10);
        engine.compute(&seq, &prompt).unwrap();
        engine.release_last(seq);
    });
}

#[rstest]
#[case::heads(four_heads())]
#[case::window(four_heads().with_layers(WINDOW))]
#[case::mla(KvLayout::mla(2, 8, DType::F16).with_block_size(BLOCK_SIZE))]
fn a_hand_off_goes_from_two_workers_to_four_shards_and_back(#[case] layout: KvLayout) {
    once(|| {
        let start = || Engine::new(layout.clone(), config(&layout), &empty_stores());
        let (mut from, mut back, prompt) = (start(), start(), tokens(1, 10));
        let (seq, _) = from.prefill(&prompt);
        let message = message_of(&mut from, &seq);
        from.release_last(seq);

        let mut rig = Rig::dry(builder_on(&[(); 4].map(|()| device()), layout.clone(), 16));
        let (seq, imported) = rig.import(&message).unwrap();
        assert_eq!(Heads::new(layout.num_kv_heads()).loaded(&mut rig, &seq, &prompt), 10);
        assert_eq!(imported, prompt);

        let (seq, imported) = back.kv.import(&rig.message_of(&seq)).unwrap();
        assert_eq!((back.loaded(&seq, &prompt), imported), (10, prompt));
        back.release_last(seq);
    });
}

#[test]
fn plans_and_reports_show_no_token_or_salt() {
    once(|| {
        let (mut engine, prompt) = (Engine::over(&empty_stores()), [987_654_321; 9]);
        for expected in [0, 8] {
            let seq = engine.kv.admit(Prompt::new(&prompt).salt(b"secret")).unwrap();
            assert_eq!(engine.loaded(&seq, &prompt), expected);
            engine.compute(&seq, &prompt).unwrap();
            let message = message_of(&mut engine, &seq);
            let (imported, _) = engine.kv.import(&message).unwrap();
            engine.loaded(&imported, &prompt);
            [seq, imported].into_iter().for_each(|seq| engine.kv.release(seq).unwrap());
            engine.flush().unwrap();
            engine.settle();
            engine.scribble();
        }

        let (mut shown, mut has_salt) = (String::new(), false);
        for message in &engine.sent {
            if let Order::Plan(plan) = decode(message) {
                shown += &format!("{plan:?}");
                has_salt |= message.concat().windows(6).any(|bytes| bytes == b"secret");
            }
        }
        shown.extend(
            engine.received.iter().flatten().map(|it| format!("{:?}", decode::<Report>(it))),
        );
        assert!(
            has_salt
                && ["lookup", "save", "load", "export", "import"]
                    .iter()
                    .all(|it| shown.contains(it))
        );
        for secret in ["987654321", "secret", "115, 101, 99"] {
            assert!(!shown.contains(secret), "{secret} is in {shown}");
        }
    });
}
