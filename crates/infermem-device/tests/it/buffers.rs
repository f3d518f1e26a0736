use infermem_device::Access::{Read, Write};
use infermem_device::{CopyRange, DType, Device, Error, StreamMode, with_views};

use crate::Outcome;

#[test]
fn slices_are_checked_in_their_own_unit() -> Outcome {
    let words = Device::host().alloc_typed::<u32>(4, "words")?;
    let inner = words.slice(1..)?.slice(1..=1)?;
    assert_eq!((inner.address(), inner.len(), inner.len_bytes()), (words.address() + 8, 1, 4));
    assert!(matches!(words.slice(2..5), Err(Error::OutOfBounds { start: 2, end: 5, len: 4 })));
    assert!(words.slice(5..).is_err() && words.slice(..=usize::MAX).is_err());
    assert!(words.slice(4..)?.is_empty());
    Ok(())
}

#[test]
fn a_cast_needs_alignment_and_whole_elements() -> Outcome {
    let bytes = Device::host().alloc(16, "bytes")?;
    for range in [1..5, 0..6] {
        let cast = bytes.slice(range)?.typed::<f32>();
        assert!(matches!(cast, Err(Error::BadCast { dtype: DType::F32, .. })));
    }
    assert_eq!(bytes.slice(4..12)?.typed::<f32>()?.len(), 2);
    Ok(())
}

#[test]
fn disjoint_parts_of_one_allocation_can_be_written_together() -> Outcome {
    let all = Device::host().alloc_typed::<u8>(3, "all")?;
    let (a, b, c) = (all.slice(..1)?, all.slice(1..2)?, all.slice(2..)?);
    with_views(&[(&a, Write), (&b, Read), (&b, Read), (&c, Write)], |views| {
        let (a, c) = (views.write::<u8>(0).unwrap(), views.write::<u8>(3).unwrap());
        (a[0], c[0]) = (1, views.read::<u8>(1).unwrap()[0] + 2);
    })?;
    assert_eq!(all.map(<[u8]>::to_vec)?, [1, 0, 2]);
    Ok(())
}

#[test]
fn views_never_alias_a_mutable_slice() -> Outcome {
    let device = Device::host();
    let (x, y) = (device.alloc(8, "x")?, device.alloc(8, "y")?);
    let aliased = with_views(&[(&y, Read), (&x, Read), (&x.slice(7..)?, Write)], |_| ());
    assert!(matches!(aliased, Err(Error::Aliased { first: 1, second: 2, .. })));
    with_views(&[(&x, Write), (&y, Read)], |views| {
        assert!(views.write::<u8>(0).is_ok());
        let refused = [
            views.write::<u8>(0).err(),
            views.read::<u8>(0).err(),
            views.write::<u8>(1).err(),
            views.write::<u8>(64).err(),
        ];
        assert!(refused.iter().all(|error| matches!(error, Some(Error::NoSuchView { .. }))));
    })?;
    let too_many = with_views(&[(&x, Read); 65], |_| ());
    assert!(matches!(too_many, Err(Error::TooManyViews { count: 65, max: 64, .. })));
    Ok(())
}

#[test]
fn random_batches_within_one_buffer_match_copying_one_range_at_a_time() -> Outcome {
    let mut rng = fastrand::Rng::with_seed(7);
    let device = Device::host();
    let (stream, buffer) = (device.stream(StreamMode::Inline)?, device.alloc_typed::<u8>(96, "x")?);
    for _ in 0..500 {
        let (mut model, mut ranges) = (Vec::from_iter(0..96u8), Vec::new());
        buffer.upload(&stream, &model)?;
        let (mut src, mut dst) = (0, 5);
        for _ in 0..12 {
            if rng.usize(..4) == 0 {
                (src, dst) = (rng.usize(..16), rng.usize(..16));
            }
            let len = rng.usize(..=src.abs_diff(dst).min(6));
            ranges.push(CopyRange::new(src, dst, len));
            model.copy_within(src..src + len, dst);
            (src, dst) = (src + len, dst + len);
        }
        stream.copy_ranges(&buffer, &buffer, &ranges)?;
        assert_eq!(buffer.to_vec(&stream)?, model, "{ranges:?}");
    }
    Ok(())
}
