//! A sequence that goes on in another cache.

use bytes::Bytes;
use infermem::kv::{Adapter, Media};
use infermem::{DType, KvCacheBuilder, KvError, KvFormat, KvLayout, Layer, Prompt, TransferError};
use rstest::rstest;

use super::rig::*;
use crate::{device, once, seeded};

/// The frames as a transport would deliver them.
pub fn export(builder: KvCacheBuilder, tokens: &[u32]) -> Vec<Bytes> {
    let mut rig = Rig::new(builder);
    let seq = rig.prefill(tokens);
    rig.message_of(&seq).into_frames()
}

#[rstest]
fn an_imported_sequence_goes_on_where_it_was(
    #[values(FULL, WINDOW, RECURRENT)] layers: [Layer; 2],
    #[values(0, 9)] num_known: usize,
) {
    seeded(|| {
        let builder = || builder_on(&[device(), device()], layout().with_layers(layers), 24);
        let (mut rig, prompt) = (Rig::new(builder().staging_bytes(1)), tokens(1, 24));
        rig.run(&[&prompt[..num_known], &[0]].concat());
        let (seq, imported) =
            rig.import(&export(builder().staging_bytes(1), &prompt[..18])).unwrap();
        assert_eq!((&imported[..], rig.loaded(&seq, &prompt)), (&prompt[..18], 18));
        rig.compute(&seq, &prompt);
        rig.check(&seq, &prompt);
        rig.release(seq).unwrap();
        rig.assert_at_rest();
    });
}

#[test]
fn an_imported_sequence_keeps_its_keys() {
    once(|| {
        let (adapter, media) = (Adapter::new("sql", b"1"), [Media::new(2..6, b"image")]);
        let bare = Prompt::new(P);
        let keyed = bare.adapter(&adapter).salt(b"").media(&media);
        let (mut from, mut to) = (Rig::new(builder(4)), Rig::new(builder(4)));
        let seq = from.admit(keyed).unwrap();
        from.compute(&seq, &P[..5]);
        let early = from.export(&seq, PATIENCE).unwrap_err();
        assert!(matches!(early, TransferError::Manager(KvError::UnfinishedMedia { .. })));
        from.compute(&seq, P);
        let (seq, _) = to.import(&from.message_of(&seq)).unwrap();
        assert_eq!(to.loaded(&seq, P), 9);
        let lacking_one =
            [bare.salt(b"").media(&media), bare.adapter(&adapter).media(&media), keyed.media(&[])];
        assert_eq!(
            (to.probe(keyed), lacking_one.map(|prompt| to.probe(prompt).unwrap())),
            (Ok(8), [0; 3])
        );
    });
}

#[test]
fn an_export_is_read_once_and_can_be_cancelled() {
    seeded(|| {
        let mut rig = Rig::new(builder(4));
        let seq = rig.prefill(P);
        let [read, idle, copying] = [(); 3].map(|()| rig.export(&seq, PATIENCE).unwrap());
        rig.release(seq).unwrap();
        assert!(matches!(Rig::new(builder(4)).poll_export(&read), Err(TransferError::Expired)));
        rig.until(|cache| ready(cache.poll_export(&read).unwrap()));
        assert!(matches!(rig.poll_export(&read), Err(TransferError::Expired)));
        assert!(rig.poll_export(&copying).unwrap().is_pending());
        [idle, copying].into_iter().for_each(|export| rig.cancel_export(export));
        rig.assert_at_rest();
    });
}

#[test]
fn each_kind_of_difference_is_named() {
    once(|| {
        let message = export(builder(4), P);
        let of = |layout: KvLayout| builder_on(&[device()], layout, 8);
        let shaped = |layers, heads, dim| {
            of(KvLayout::new(layers, heads, dim, DType::F16).with_block_size(4))
        };
        for (builder, expected) in [
            (
                builder(4).fingerprint(&[0xff]),
                r#"fingerprint is "weights", but this cache's is "ff""#,
            ),
            (
                of(layout().with_format(KvFormat::Hnd)),
                r#"format is "nhd", but this cache's is "hnd""#,
            ),
            (of(layout().with_dtype(DType::BF16)), "dtype is"),
            (of(layout().with_block_size(8)), "block_size is"),
            (of(layout().with_layers(WINDOW)), "'s layers is"),
            (shaped(3, 2, 2), "num_layers is"),
            (shaped(2, 1, 4), "num_kv_heads is"),
            (shaped(2, 2, 4), "head_dim is"),
        ] {
            let mut rig = Rig::new(builder);
            let error = rig.import(&message).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
            assert_eq!(rig.block_counts().held, 0);
        }
        let mut rig = Rig::new(builder(4));
        rig.reset().unwrap();
        assert!(matches!(rig.import(&message), Err(TransferError::NoFingerprint)));
    });
}

#[test]
fn a_difference_late_in_a_long_value_is_shown() {
    once(|| {
        let with = |last| builder(4).fingerprint(&[&[b'a'; 500][..], &[last]].concat());
        let error = Rig::new(with(b'x')).import(&export(with(b'y'), P)).unwrap_err().to_string();
        assert_eq!(error, r#"the exporter's fingerprint is "…y", but this cache's is "…x""#);
    });
}
