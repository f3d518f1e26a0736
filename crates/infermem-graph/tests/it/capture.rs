//! The capture cache on a device with no graphs, and its refusals, which are the same on all.

#![allow(unsafe_code)]

use infermem_device::{BoxError, Device, StreamMode};
use infermem_graph::capture::{Error, Feed, GraphCache, Input, Pass};
use infermem_pool::caching::CachingAllocator;

use crate::Outcome;

#[test]
fn on_the_host_each_step_calls_the_pass_once_with_its_own_rows() -> Outcome {
    let device = Device::host();
    let stream = device.stream(StreamMode::Queued)?;
    let ids = Input::rows(&device.alloc_typed::<u32>(8, "ids")?, 2, 0);
    let builder = GraphCache::builder(&stream, [4]).allocator(&CachingAllocator::new(&device)?);
    let (mut graphs, mut num_calls) = (builder.input(&ids).build()?, 0);
    let mut forward = |pass: &mut Pass| -> Result<_, BoxError> {
        num_calls += 1;
        Ok(ids.buffer().slice(..2 * pass.num_rows())?.to_vec(&stream)?)
    };
    // SAFETY: the forward pass launches nothing that reaches memory by address.
    unsafe {
        graphs.capture((), &mut forward)?;
        assert_eq!(*graphs.capture_and_run((), 1, &[ids.upload(&[1, 2])], &mut forward)?, [1, 2]);
    }
    let output = graphs.run((), 2, &[ids.upload(&[3, 4, 5, 6])], &mut forward)?;
    assert_eq!((output.is_replay(), &output[..], num_calls), (false, &[3, 4, 5, 6][..], 2));
    assert_eq!((graphs.num_graphs(), graphs.memory()?.total_bytes()), (0, 0));
    Ok(())
}

#[test]
fn bad_settings_are_refused() -> Outcome {
    let (device, other) = (Device::host(), Device::host());
    let (stream, memory) = (device.stream(StreamMode::Inline)?, device.alloc_typed::<u32>(8, "x")?);
    let builder = |buckets: &[usize]| GraphCache::<(), ()>::builder(&stream, buckets.to_vec());
    let (whole, tail) = (Input::offsets(&memory), Input::rows(&memory.slice(7..)?, 1, 0));
    let foreign = Input::rows(&other.alloc_typed::<u32>(1, "foreign")?, 1, 0);
    let messages = [
        builder(&[1, 0]),
        builder(&[1, 2]).max_graphs(1),
        builder(&[8]).input(&whole),
        builder(&[1]).input(&whole).input(&tail),
        builder(&[1]).input(&foreign),
        builder(&[1]).state(foreign.buffer()),
        builder(&[1]).allocator(&CachingAllocator::new(&other)?),
    ];
    let expected = [
        "a bucket must have at least one row",
        "`max_graphs` is 1, which is less than the 2 buckets",
        "input `x` has 32 bytes, and 8 rows need 36",
        "input `x` overlaps `x`",
        "buffer `foreign` belongs to another device",
        "buffer `foreign` belongs to another device",
        "the stream belongs to another device than the allocator",
    ];
    assert_eq!(messages.map(|builder| builder.build().unwrap_err().to_string()), expected);
    assert!(matches!(
        builder(&[usize::MAX]).input(&whole).build(),
        Err(Error::InputTooSmall { .. })
    ));
    Ok(())
}

#[test]
fn a_bad_step_is_refused_before_any_input_is_written() -> Outcome {
    let device = Device::host();
    let stream = device.stream(StreamMode::Inline)?;
    let [a, b, c, starts] =
        ["a", "b", "c", "starts"].map(|label| device.alloc_typed::<u32>(3, label).unwrap());
    let (a_head, b_tail, c_head, c_two) =
        (a.slice(..1)?, b.slice(2..)?, c.slice(..1)?, c.slice(..2)?);
    let foreign = Device::host().alloc_typed::<u32>(1, "foreign")?;
    let ([a, b, c], starts) = ([a, b, c].map(|x| Input::rows(&x, 1, 0)), Input::offsets(&starts));
    let mut graphs =
        GraphCache::builder(&stream, [2]).input(&a).input(&b).input(&starts).build()?;

    let (good_b, good_starts) = (b.upload(&[1]), starts.upload(&[0, 1]));
    let cases: [(&[Feed], &str); 9] = [
        (&[good_starts], "input `b` was given 0 times, and each step must give it once"),
        (&[good_b, good_b], "input `b` was given 2 times, and each step must give it once"),
        (&[good_b, good_starts, c.upload(&[1])], "`c` is not an input of this cache"),
        (&[b.upload(&[]), good_starts], "input `b` was given 0 bytes, and a step of 1 has 4"),
        (&[b.copy(&c_two), good_starts], "input `b` was given 8 bytes, and a step of 1 has 4"),
        (&[b.copy(&a_head), good_starts], "input `a` overlaps `a`"),
        (&[b.copy(&b_tail), good_starts], "input `b` overlaps `b`"),
        (&[b.copy(&foreign), good_starts], "buffer `foreign` belongs to another device"),
        (
            &[starts.copy(&c_two)],
            "input `starts` holds offsets, which must be uploaded rather than copied",
        ),
    ];
    for (feeds, message) in cases {
        let feeds = [&[a.upload(&[1])], feeds].concat();
        assert_eq!(graphs.run((), 1, &feeds, |_| Ok(())).unwrap_err().to_string(), message);
    }
    let too_many = graphs.run((), 4, &[a.upload(&[1; 4])], |_| Ok(()));
    assert!(matches!(too_many, Err(Error::InputTooSmall { num_rows: 4, .. })));
    assert_eq!(a.buffer().to_vec(&stream)?, [0; 3]);
    graphs.run((), 1, &[a.upload(&[1]), b.copy(&c_head), good_starts], |_| Ok(()))?;
    assert_eq!(a.buffer().to_vec(&stream)?, [1, 0, 0]);
    Ok(())
}

#[test]
fn a_ragged_list_is_refused_only_if_something_other_than_padding_would_be_lost() -> Outcome {
    let device = Device::host();
    let stream = device.stream(StreamMode::Inline)?;
    let [list, starts, other] =
        ["list", "starts", "other"].map(|label| device.alloc_typed::<u32>(5, label).unwrap());
    let (list, starts) = (Input::rows(&list, 2, 9).ragged(), Input::offsets(&starts).ragged());
    other.upload(&stream, &[1, 2, 3, 4, 5])?;
    let (one, three) = (other.slice(..1)?, other.slice(..3)?);
    let step = |input: &Input<u32>, num_rows, feed| -> Result<Vec<u32>, BoxError> {
        stream.memset(input.buffer(), 0)?;
        let mut graphs = GraphCache::builder(&stream, [64]).input(input).build()?;
        graphs.run((), num_rows, &[feed], |_| Ok(()))?;
        Ok(input.buffer().to_vec(&stream)?)
    };
    for (input, num_rows, feed, expected) in [
        (&list, 2, list.upload(&[]), [9, 9, 9, 9, 0]),
        (&list, 0, list.upload(&[9]), [0; 5]),
        (&list, 1, list.upload(&[1, 2, 9, 9, 9, 9, 9]), [1, 2, 0, 0, 0]),
        (&list, 64, list.upload(&[1]), [1, 9, 9, 9, 9]),
        (&list, 1, list.copy(&one), [1, 9, 0, 0, 0]),
        (&starts, 3, starts.upload(&[0, 3]), [0, 3, 3, 3, 0]),
        (&starts, 1, starts.upload(&[0, 3, 3, 3]), [0, 3, 0, 0, 0]),
    ] {
        assert_eq!(step(input, num_rows, feed).unwrap(), expected);
    }
    for (input, num_rows, feed) in [
        (&list, 1, list.upload(&[1, 2, 3])),
        (&list, 1, list.upload(&[1, 2, 9, 9, 3])),
        (&list, 64, list.upload(&[1; 6])),
        (&list, 1, list.copy(&three)),
        (&starts, 1, starts.upload(&[])),
        (&starts, 1, starts.upload(&[0, 3, 4, 4])),
    ] {
        let error = step(input, num_rows, feed).unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(Error::WrongLength { .. })), "{error}");
    }
    let no_room = Input::offsets(&other.slice(..0)?).ragged();
    let refused = GraphCache::<(), ()>::builder(&stream, [1]).input(&no_room).build();
    assert!(matches!(refused, Err(Error::InputTooSmall { needed_bytes: 4, .. })));
    Ok(())
}
