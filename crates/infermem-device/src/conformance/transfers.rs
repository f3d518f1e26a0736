//! The work of one stream, in either mode.

use std::sync::mpsc::channel;

use super::{Check, bytes_of, checks};
use crate::{CopyRange, Device, Error, Result, Stream};

pub(super) const CHECKS: &[Check<Stream>] = checks![
    bytes_pass_through_every_kind_of_memory,
    operations_stay_inside_their_slices,
    empty_operations_succeed,
    batched_ranges_are_copied_as_if_in_order,
    the_last_range_to_write_a_byte_wins,
    pinned_memory_is_viewed_in_order_with_copies,
    bad_operations_change_nothing,
    another_devices_buffer_is_refused,
    host_functions_run_in_order,
    a_failed_host_function_is_reported_once,
];

fn bytes_pass_through_every_kind_of_memory(stream: &Stream) -> Result<()> {
    let device = stream.device();
    let values = Vec::from_iter(0..1000u32);
    let route = [
        device.alloc_pinned(4000, "pinned")?,
        device.alloc(4000, "first")?,
        device.alloc(4000, "second")?,
        device.alloc_managed(4000, "managed")?,
        device.alloc_pinned(4000, "back")?,
    ];
    stream.upload(&values, &route[0])?;
    route.windows(2).try_for_each(|pair| stream.copy(&pair[0], &pair[1]))?;
    assert_eq!(route[4].typed::<u32>()?.to_vec(stream)?, values);
    Ok(())
}

fn operations_stay_inside_their_slices(stream: &Stream) -> Result<()> {
    let buffer = stream.device().alloc(12, "x")?;
    stream.memset(&buffer.slice(1..3)?, 9)?;
    stream.upload(&[1u8, 2], &buffer.slice(4..)?)?;
    stream.copy(&buffer.slice(2..6)?, &buffer.slice(7..)?)?;
    assert_eq!(bytes_of(stream, &buffer)?, [0, 9, 9, 0, 1, 2, 0, 9, 0, 1, 2, 0]);
    let mut start = [0u8; 2];
    stream.download(&buffer.slice(4..)?, &mut start)?;
    assert_eq!(start, [1, 2]);
    Ok(())
}

fn empty_operations_succeed(stream: &Stream) -> Result<()> {
    let (empty, buffer) = (stream.device().alloc(0, "empty")?, stream.device().alloc(4, "x")?);
    stream.upload::<f32>(&[], &empty)?;
    stream.memset(&empty, 1)?;
    stream.memset(&buffer.slice(4..)?, 1)?;
    stream.copy(&empty, &buffer)?;
    stream.copy_ranges(&buffer, &buffer, &[])?;
    stream.copy_ranges(&buffer, &buffer, &[CopyRange::new(4, 4, 0)])?;
    assert_eq!((bytes_of(stream, &empty)?, bytes_of(stream, &buffer)?), (vec![], vec![0; 4]));
    Ok(())
}

fn batched_ranges_are_copied_as_if_in_order(stream: &Stream) -> Result<()> {
    let buffer = stream.device().alloc(8, "x")?;
    stream.upload(&[1u8, 2, 3, 4, 5, 6, 7, 8], &buffer)?;
    // These are adjacent, but each reads what the one before it wrote.
    let chain = [CopyRange::new(0, 2, 2), CopyRange::new(2, 4, 2), CopyRange::new(4, 6, 1)];
    stream.copy_ranges(&buffer, &buffer, &chain)?;
    assert_eq!(bytes_of(stream, &buffer)?, [1, 2, 1, 2, 1, 2, 1, 8]);
    Ok(())
}

fn the_last_range_to_write_a_byte_wins(stream: &Stream) -> Result<()> {
    let (src, dst) = (stream.device().alloc(8, "src")?, stream.device().alloc(4, "dst")?);
    stream.upload(&[1u8, 2, 3, 4, 5, 6, 7, 8], &src)?;
    let ranges = [(0, 0, 2), (6, 2, 2), (4, 1, 2), (0, 3, 1)];
    stream.copy_ranges(&src, &dst, &ranges.map(|(src, dst, len)| CopyRange::new(src, dst, len)))?;
    assert_eq!(bytes_of(stream, &dst)?, [1, 5, 6, 1]);
    Ok(())
}

fn pinned_memory_is_viewed_in_order_with_copies(stream: &Stream) -> Result<()> {
    let (pinned, own) =
        (stream.device().alloc_pinned(4, "pinned")?, stream.device().alloc(4, "x")?);
    for _ in 0..3 {
        let pinned_too = pinned.clone();
        stream.copy(&own, &pinned)?;
        stream.enqueue(move || Ok(pinned_too.map_mut(|bytes: &mut [u8]| bytes[1] += 2)?))?;
        stream.copy(&pinned, &own)?;
    }
    stream.synchronize()?;
    assert_eq!(pinned.map(<[u8]>::to_vec)?, [0, 6, 0, 0]);
    assert_eq!(bytes_of(stream, &own)?, [0, 6, 0, 0]);
    Ok(())
}

fn bad_operations_change_nothing(stream: &Stream) -> Result<()> {
    let (src, dst) = (stream.device().alloc(8, "src")?, stream.device().alloc(4, "dst")?);
    stream.upload(&[1u8, 2, 3, 4, 5, 6, 7, 8], &src)?;
    let good = CopyRange::new(0, 0, 2);
    for outcome in [
        stream.upload(&[1u8; 5], &dst),
        stream.download(&dst, &mut [0u8; 5]),
        stream.copy(&src, &dst),
        stream.copy_ranges(&src, &dst, &[good, CopyRange::new(0, 3, 2)]),
        stream.copy_ranges(&src, &dst, &[good, CopyRange::new(usize::MAX, 0, 2)]),
    ] {
        assert!(matches!(outcome, Err(Error::OutOfBounds { .. })), "{outcome:?}");
    }
    let outcome = stream.copy(&src.slice(..4)?, &src.slice(3..)?);
    assert!(matches!(outcome, Err(Error::OverlappingCopy { index: 0, len_bytes: 4 })));
    assert_eq!(bytes_of(stream, &src)?, [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(bytes_of(stream, &dst)?, [0; 4]);
    Ok(())
}

fn another_devices_buffer_is_refused(stream: &Stream) -> Result<()> {
    let (own, foreign) = (stream.device().alloc(4, "own")?, Device::host().alloc(4, "foreign")?);
    for outcome in [
        stream.upload(&[1u8], &foreign),
        stream.download(&foreign, &mut [0u8]),
        stream.copy(&own, &foreign),
        stream.copy(&foreign, &own),
        stream.memset(&foreign, 1),
    ] {
        assert!(matches!(outcome, Err(Error::ForeignBuffer { label }) if &*label == "foreign"));
    }
    let event = foreign.device().stream(stream.mode())?.record()?;
    assert!(matches!(stream.wait(&event), Err(Error::ForeignEvent)));
    Ok(())
}

fn host_functions_run_in_order(stream: &Stream) -> Result<()> {
    let (sender, calls) = channel();
    for index in 0..50 {
        let sender = sender.clone();
        stream.enqueue(move || Ok(sender.send(index)?))?;
    }
    stream.synchronize()?;
    assert!(calls.try_iter().eq(0..50));
    Ok(())
}

fn a_failed_host_function_is_reported_once(stream: &Stream) -> Result<()> {
    let failed = stream.enqueue(|| Err("no luck".into())).and(stream.synchronize());
    assert!(matches!(failed, Err(Error::HostFunction(cause)) if cause.to_string() == "no luck"));
    // Unwinding this way keeps the panic hook from printing.
    let panicked = stream.enqueue(|| std::panic::resume_unwind(Box::new("boom")));
    let panicked = panicked.and(stream.synchronize());
    assert!(matches!(panicked, Err(Error::Panicked { message }) if message == "boom"));
    stream.synchronize()
}
