//! Copies between many buffers as one operation, in either mode.

use super::{Check, bytes_of, checks};
use crate::{Buffer, CopyPiece, CopyRange, Device, Error, Result, Stream};

pub(super) const CHECKS: &[Check<Stream>] = checks![
    pieces_are_gathered_and_scattered,
    pieces_are_copied_as_if_in_order,
    pieces_outlive_their_handles,
    one_bad_piece_stops_them_all,
    pieces_that_conflict_with_a_view_are_copied_all_or_none,
];

fn piece<'a>(
    src: &'a Buffer,
    dst: &'a Buffer,
    (from, to, len): (usize, usize, usize),
) -> CopyPiece<'a> {
    CopyPiece::new(src, dst, CopyRange::new(from, to, len))
}

fn filled(stream: &Stream, bytes: &[u8]) -> Result<Buffer> {
    let buffer = stream.device().alloc(bytes.len(), "filled")?;
    stream.upload(bytes, &buffer).map(|()| buffer)
}

fn pieces_are_gathered_and_scattered(stream: &Stream) -> Result<()> {
    // More buffers than one view can have.
    let whole = filled(stream, &Vec::from_iter(0..140))?;
    let layers = (0..70).map(|layer| whole.slice(2 * layer..2 * layer + 2));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let pinned = || stream.device().alloc_pinned(70, "block");
    let blocks = [pinned()?, pinned()?];
    let places = || (0..2).flat_map(|block| (0..70).map(move |layer| (block, layer)));

    let gather = |(block, layer)| piece(&layers[layer], &blocks[block], (block, layer, 1));
    stream.copy_pieces(&Vec::from_iter(places().map(gather)))?;
    let swap = |(block, layer)| piece(&blocks[block], &layers[layer], (layer, 1 - block, 1));
    stream.copy_pieces(&Vec::from_iter(places().map(swap)))?;

    assert_eq!(bytes_of(stream, &whole)?, Vec::from_iter((0..140).map(|byte| byte ^ 1)));
    assert_eq!(blocks[1].map(<[u8]>::to_vec)?, Vec::from_iter((1..140).step_by(2)));
    Ok(())
}

fn pieces_are_copied_as_if_in_order(stream: &Stream) -> Result<()> {
    let (a, b) = (filled(stream, &[1, 2, 3, 4])?, filled(stream, &[5, 6, 7, 8])?);
    let (pinned, tail) = (stream.device().alloc_pinned(4, "pinned")?, a.slice(2..)?);
    stream.copy_pieces(&[])?;
    stream.copy_pieces(&[piece(&a, &a, (4, 4, 0))])?;
    stream.copy_pieces(&[
        piece(&a, &pinned, (0, 0, 4)),
        piece(&b, &a, (0, 0, 4)),
        piece(&pinned, &b, (0, 0, 0)),
        piece(&pinned, &b, (0, 0, 4)),
        piece(&b, &tail, (0, 1, 1)),
        piece(&tail, &a, (1, 0, 1)),
    ])?;
    assert_eq!(
        (bytes_of(stream, &a)?, bytes_of(stream, &b)?),
        (vec![1, 6, 7, 1], vec![1, 2, 3, 4])
    );
    Ok(())
}

fn pieces_outlive_their_handles(stream: &Stream) -> Result<()> {
    let (sources, dst) = ([filled(stream, &[1])?, filled(stream, &[2])?], filled(stream, &[0; 2])?);
    let through = stream.device().alloc(1, "through")?;
    // An inline stream cannot be held.
    let hold = stream.hold().ok();
    stream.copy_pieces(&[
        piece(&sources[0], &dst, (0, 0, 1)),
        piece(&sources[1], &through, (0, 0, 1)),
        piece(&through, &dst, (0, 1, 1)),
    ])?;
    assert!(hold.is_none() || !sources.iter().chain([&through]).any(Buffer::is_unique));
    drop((sources, through));
    drop(hold);
    assert_eq!(bytes_of(stream, &dst)?, [1, 2]);
    assert!(dst.is_unique());
    Ok(())
}

fn one_bad_piece_stops_them_all(stream: &Stream) -> Result<()> {
    let (src, dst) = (filled(stream, &[1, 2, 3, 4])?, filled(stream, &[0; 2])?);
    let (foreign, tail) = (Device::host().alloc(4, "foreign")?, src.slice(1..)?);
    let after_a_good_one = |bad| stream.copy_pieces(&[piece(&src, &dst, (0, 0, 2)), bad]);
    for span in [(3, 0, 2), (0, 1, 2), (usize::MAX, 0, 2), (0, usize::MAX, 0)] {
        assert!(matches!(
            after_a_good_one(piece(&src, &dst, span)),
            Err(Error::OutOfBounds { .. })
        ));
    }
    for bad in [piece(&src, &foreign, (0, 0, 1)), piece(&foreign, &dst, (0, 0, 1))] {
        assert!(matches!(after_a_good_one(bad), Err(Error::ForeignBuffer { .. })));
    }
    let outcome = after_a_good_one(piece(&src, &tail, (0, 0, 2)));
    assert!(matches!(outcome, Err(Error::OverlappingCopy { index: 1, len_bytes: 2 })));
    assert_eq!((bytes_of(stream, &src)?, bytes_of(stream, &dst)?), (vec![1, 2, 3, 4], vec![0; 2]));
    Ok(())
}

fn pieces_that_conflict_with_a_view_are_copied_all_or_none(stream: &Stream) -> Result<()> {
    let (src, first) = (filled(stream, &[7])?, filled(stream, &[0])?);
    let viewed = stream.device().alloc_pinned(1, "viewed")?;
    let pieces = [piece(&src, &first, (0, 0, 1)), piece(&src, &viewed, (0, 0, 1))];
    let wanted = match viewed.map(|_: &[u8]| stream.copy_pieces(&pieces))? {
        Err(Error::WouldDeadlock) => 0,
        outcome => outcome.map(|()| 7)?,
    };
    assert_eq!([bytes_of(stream, &first)?, bytes_of(stream, &viewed)?], [[wanted]; 2]);
    Ok(())
}
