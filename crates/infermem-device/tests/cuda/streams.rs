use std::thread;

use infermem_device::StreamMode::Queued;
use infermem_device::cuda::{CudaBackend, wait_for_dropped_streams};
use infermem_device::{CopyRange, Device, Error, Tracked};

use crate::{Outcome, bytes_of, on_gpu};

/// Copies random ranges, many of which depend on each other, and compares with doing so in order.
pub fn copy_random_ranges(seed: u64) -> Outcome {
    let (device, mut random) = (Device::cuda(0)?, fastrand::Rng::with_seed(seed));
    let (stream, buffer) = (device.stream(Queued)?, device.alloc(256, "x")?);
    for _ in 0..40 {
        let mut model = Vec::from_iter(0..=255u8);
        stream.upload(&model, &buffer)?;
        let count = random.usize(2..30);
        let range = |_| CopyRange::new(random.usize(..248), random.usize(..248), random.usize(..9));
        let is_valid =
            |r: &CopyRange| r.src_offset_bytes.abs_diff(r.dst_offset_bytes) >= r.len_bytes;
        let ranges = Vec::from_iter((0..count).map(range).filter(is_valid));
        stream.copy_ranges(&buffer, &buffer, &ranges)?;
        for &CopyRange { src_offset_bytes: src, dst_offset_bytes: dst, len_bytes } in &ranges {
            model.copy_within(src..src + len_bytes, dst);
        }
        assert_eq!(bytes_of(&stream, &buffer)?, model, "{ranges:?}");
    }
    Ok(())
}

#[test]
fn random_ranges_are_copied_as_if_in_order() {
    (0..8).for_each(|seed| on_gpu(1, || copy_random_ranges(seed)));
}

#[test]
fn an_upload_larger_than_the_staging_memory_arrives_whole() {
    let values = Vec::from_iter(0..(11 << 18) + 1u32);
    on_gpu(3, || {
        let device = Device::cuda(0)?;
        let (stream, buffer) = (device.stream(Queued)?, device.alloc_typed(values.len(), "x")?);
        buffer.upload(&stream, &values)?;
        assert!(buffer.to_vec(&stream)? == values);
        Ok(())
    });
}

#[test]
fn uploads_and_batches_allocate_nothing_in_steady_state() {
    on_gpu(4, || {
        let device = Device::cuda(0)?;
        let (stream, buffer) = (device.stream(Queued)?, device.alloc(4096, "x")?);
        let ranges = [CopyRange::new(0, 64, 8), CopyRange::new(16, 128, 8)];
        let steps = |count| {
            for _ in 0..count {
                for _ in 0..20 {
                    stream.upload(&[1u8; 4096], &buffer).unwrap();
                    stream.copy_ranges(&buffer, &buffer, &ranges).unwrap();
                }
                stream.download(&buffer, &mut [0u8; 4]).unwrap();
            }
        };
        // With the stream held, every list grows past what a step can need.
        let hold = stream.hold()?;
        (0..200).try_for_each(|_| stream.upload(&[1u8], &buffer))?;
        drop(hold);
        steps(4);
        assert_eq!(allocation_counter::measure(|| steps(20)).count_total, 0);
        assert!(allocation_counter::measure(|| drop(stream.record())).count_total > 0);
        Ok(())
    });
}

#[test]
fn a_host_function_may_drop_anything_but_not_call_the_driver() {
    on_gpu(8, || {
        let (device, other) = (Device::cuda(0)?, Device::cuda(0)?);
        let (stream, side) = (device.stream(Queued)?, other.stream(Queued)?);
        let mut pages = other.reserve(1, "pages")?;
        pages.map(..)?;
        let buffer = other.alloc(4, "x")?;
        side.upload(&[1u8], &buffer)?;
        let rest = (side.record()?, other.alloc_pinned(4, "pinned")?, pages);
        stream.enqueue(move || {
            assert!(matches!(other.alloc(4, "x"), Err(Error::Unsupported { .. })));
            assert!(matches!(side.memset(&buffer, 0), Err(Error::Unsupported { .. })));
            assert!(matches!(side.synchronize(), Err(Error::WouldDeadlock)));
            drop(rest);
            Ok(())
        })?;
        Ok(stream.synchronize()?)
    });
}

#[test]
fn a_stream_dropped_while_busy_lets_go_of_its_buffers_unasked() {
    on_gpu(8, || {
        let tracked = Tracked::new(CudaBackend::new(0)?);
        let device = Device::new(tracked.clone());
        let (stream, buffer) = (device.stream(Queued)?, device.alloc(4, "x")?);
        let hold = stream.hold()?;
        stream.upload(&[1u8], &buffer)?;
        drop((stream, buffer, device));
        assert_eq!(tracked.stats().num_live, 1);
        drop(hold);
        wait_for_dropped_streams();
        assert_eq!(tracked.stats().num_live, 0);
        Ok(())
    });
}

#[test]
fn many_threads_share_a_device_and_a_stream() {
    on_gpu(4, || {
        let device = Device::cuda(0)?;
        let stream = device.stream(Queued)?;
        let work = |id: u8| -> Outcome {
            for round in 0..20 {
                let (own, pinned) = (device.alloc(2, "x")?, device.alloc_pinned(2, "pinned")?);
                stream.upload(&[id, round], &own)?;
                stream.copy(&own, &pinned)?;
                assert_eq!(pinned.map(<[u8]>::to_vec)?, [id, round]);
            }
            Ok(stream.synchronize()?)
        };
        thread::scope(|scope| {
            let threads = [0, 1, 2, 3].map(|id| scope.spawn(move || work(id)));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    });
}
