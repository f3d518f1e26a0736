//! Hand-off messages that were damaged on the way. No back end plays a part in this.

use bytes::Bytes;

use crate::tiers::{handoff::export, rig::*};

#[test]
fn no_truncation_or_bit_flip_of_a_message_gives_a_wrong_byte() {
    let (message, mut rig) = (export(builder(4), P), Rig::new(builder(4)));
    let (mut num_refused, mut num_short) = (0, 0);
    let mut import = |frames: &[Bytes]| {
        let Ok((seq, tokens)) = rig.import(frames) else { return num_refused += 1 };
        assert_eq!(tokens, P);
        let hit = rig.loaded(&seq, P);
        rig.release(seq).unwrap();
        num_short += usize::from(hit < P.len());
        if hit > 0 {
            rig.scribble();
        }
    };
    for (index, frame) in message.iter().enumerate() {
        import(&message[..index]);
        let mut frames = message.clone();
        for at in 0..frame.len() {
            frames[index] = frame.slice(..at);
            import(&frames);
            // The other frames are only blocks, in which all bits are alike.
            for bit in (0..8).filter(|&bit| index == 0 || bit == at % 8) {
                let mut bytes = frame.to_vec();
                bytes[at] ^= 1 << bit;
                frames[index] = bytes.into();
                import(&frames);
            }
        }
    }
    assert!(num_refused > 1000 && num_short >= 3 * BLOCK_BYTES, "{num_refused} {num_short}");
    rig.assert_at_rest();
}
