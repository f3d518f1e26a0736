//! A preempted sequence, out and back in.

use infermem::{KvError, Layer, TransferError};
use rstest::rstest;

use super::rig::*;
use crate::{device, once, seeded};

#[rstest]
fn a_swapped_sequence_goes_on_where_it_was(
    #[values(FULL, WINDOW, RECURRENT)] layers: [Layer; 2],
    #[values(false, true)] is_evicted: bool,
) {
    seeded(|| {
        let builder = builder_on(&[device(), device()], layout().with_layers(layers), 24);
        let (mut rig, prompt) = (Rig::new(builder.swap_bytes(16 * BLOCK_BYTES)), tokens(1, 24));
        let seq = rig.prefill(&prompt[..18]);
        let swapped = rig.swap_out(&seq).unwrap();
        // What the original does next must not reach the copy.
        rig.compute(&seq, &[&prompt[..18], &[0; 3]].concat());
        rig.release(seq).unwrap();
        if is_evicted {
            rig.scribble();
        }
        let seq = rig.swap_in(&swapped).unwrap();
        drop(swapped);
        assert_eq!(rig.loaded(&seq, &prompt), 18);
        rig.compute(&seq, &prompt);
        rig.check(&seq, &prompt);
        rig.release(seq).unwrap();
        rig.assert_at_rest();
    });
}

#[test]
fn a_swap_holds_its_blocks_until_the_copy_ends() {
    seeded(|| {
        let mut rig = Rig::new(builder(4).swap_bytes(4 * BLOCK_BYTES));
        let (seq, hold) = (rig.ask(P), rig.main_stream().hold().unwrap());
        rig.compute(&seq, P);
        let swapped = rig.swap_out(&seq).unwrap();
        rig.release(seq).unwrap();
        rig.pass(10 * TIMEOUT);
        assert_eq!(rig.num_available_blocks(), 1);
        let seq = rig.swap_in(&swapped).unwrap();
        assert!(rig.poll_load(&seq).unwrap().is_pending());
        drop(hold);
        assert_eq!(rig.loaded(&seq, P), 9);
    });
}

#[test]
fn a_refused_swap_says_why_and_changes_nothing() {
    once(|| {
        let mut other = Rig::new(builder(4));
        let seq = other.prefill(P);
        assert!(matches!(other.swap_out(&seq), Err(TransferError::NoSwapSpace)));

        let mut rig = Rig::new(builder(4).swap_bytes(4 * BLOCK_BYTES));
        let seq = rig.prefill(P);
        let swapped = rig.swap_out(&seq).unwrap();
        let full = rig.swap_out(&seq).unwrap_err();
        assert!(matches!(full, TransferError::SwapFull { needed_blocks: 3, free_blocks: 1, .. }));
        assert!(full.is_retryable());
        rig.release(seq).unwrap();
        rig.assert_at_rest();

        let seq = rig.prefill(&tokens(50, 9));
        assert!(rig.swap_in(&swapped).unwrap_err().is_retryable());
        rig.release(seq).unwrap();
        rig.assert_at_rest();
        rig.reset().unwrap();
        for rig in [&mut rig, &mut other] {
            assert!(matches!(rig.swap_in(&swapped), Err(TransferError::Manager(KvError::Stale))));
        }
        drop(swapped);
        let seq = rig.prefill(P);
        assert_eq!(rig.swap_out(&seq).unwrap().tokens(), P);
    });
}

#[test]
fn debug_output_has_no_tokens_and_no_salt() {
    once(|| {
        let mut rig = Rig::new(builder(4).swap_bytes(4 * BLOCK_BYTES));
        rig.salt = b"a secret";
        let seq = rig.prefill(&[987_654_321; 9]);
        let (swapped, _export) = (rig.swap_out(&seq).unwrap(), rig.export(&seq, PATIENCE).unwrap());
        for text in [format!("{:?}", rig.cache), format!("{swapped:?}")] {
            assert!(
                !text.contains("987654321") && !text.contains("secret"),
                "{} bytes",
                text.len()
            );
        }
    });
}
