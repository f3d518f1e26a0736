//! Chunks and the fetcher, on any device.

use infermem_device::{Device, FaultSite, Faulty, MemoryType, Stream, StreamMode, Tracked};
use infermem_pool::chunk::{Chunk, Error, Fetcher, FetcherBuilder, Result, TensorId};

use crate::{backend, device, once, thoroughly};

const WORDS: usize = 64;
pub const CHUNK_BYTES: usize = 4 * WORDS;

/// Chunks of one tensor each, which is filled with the chunk's number from 1.
pub fn numbered(device: &Device, count: usize) -> Result<(Vec<Chunk>, Vec<TensorId>)> {
    let one = |index| {
        let mut chunk = Chunk::new(device, CHUNK_BYTES)?;
        let id = chunk.push(&contents(index))?;
        Ok((chunk, id))
    };
    (0..count).map(one).collect()
}

pub fn contents(index: usize) -> [u32; WORDS] {
    [index as u32 + 1; WORDS]
}

pub fn cycle<'a>(stream: &Stream, chunks: &'a [Chunk], num_blocks: usize) -> FetcherBuilder<'a> {
    Fetcher::builder(stream, num_blocks * CHUNK_BYTES).steps(chunks.iter().map(|chunk| [chunk]))
}

pub fn read(fetcher: &Fetcher, id: TensorId, stream: &Stream) -> Result<Vec<u32>> {
    Ok(fetcher.tensor(id)?.typed::<u32>()?.to_vec(stream)?)
}

fn queued(device: &Device) -> Stream {
    device.stream(StreamMode::Queued).unwrap()
}

#[test]
fn a_chunk_packs_aligned_tensors_and_says_what_it_would_need() {
    once(|| {
        let device = device();
        assert_eq!(Chunk::capacity_for([3, 0, 8]), 264);
        assert_eq!(Chunk::capacity_for([usize::MAX - 1, 1]), usize::MAX);
        let mut chunk = Chunk::new(&device, 264).unwrap();
        let bytes = chunk.push(&[1u8, 2, 3]).unwrap();
        assert!(matches!(
            chunk.push(&[0u8; 265]),
            Err(Error::TensorTooLarge { needed_bytes: 265, capacity_bytes: 264, .. })
        ));
        assert!(matches!(chunk.push(&[0u8; 9]), Err(Error::ChunkFull { needed_bytes: 265, .. })));
        assert_eq!(chunk.len_bytes(), 3);
        let empty = chunk.push::<f32>(&[]).unwrap();
        let words = chunk.push(&[7u32, 8]).unwrap();
        assert_eq!(chunk.home(bytes).unwrap().map(<[u8]>::to_vec).unwrap(), [1, 2, 3]);
        assert_eq!(chunk.home(bytes).unwrap().memory_type(), MemoryType::HostPinned);

        let (stream, nothing) = (queued(&device), Chunk::new(&device, 0).unwrap());
        let builder = Fetcher::builder(&stream, 1 << 20).steps([[&chunk, &nothing]]);
        let mut fetcher = builder.build().unwrap();
        drop(chunk);
        fetcher.fetch(0).unwrap();
        assert_eq!(read(&fetcher, words, &stream).unwrap(), [7, 8]);
        assert_eq!(fetcher.tensor(words).unwrap().address() % 256, 0);
        assert_eq!(fetcher.tensor(empty).unwrap().len_bytes(), 0);
    });
}

#[test]
fn the_budget_that_an_error_names_is_enough_and_is_kept() {
    once(|| {
        let tracked = Tracked::new(backend());
        let device = Device::new(tracked.clone());
        let stream = queued(&device);
        let filled = |len_bytes| {
            let mut chunk = Chunk::new(&device, len_bytes).unwrap();
            chunk.push(&vec![1u8; len_bytes]).unwrap();
            chunk
        };
        let [resident, a, b, c] = [1000, 300_001, 5, 5].map(filled);
        let homes = tracked.stats();
        let steps = [vec![&a, &b, &a, &resident], vec![], vec![&c]];
        let build =
            |bytes| Fetcher::builder(&stream, bytes).resident([&resident]).steps(steps.clone());
        let needed = 1024 + 2 * (320 << 10);
        for budget in [0, needed - 1] {
            let Err(Error::BudgetTooSmall { needed_bytes, .. }) = build(budget).build() else {
                panic!("{budget} bytes were accepted");
            };
            assert_eq!(needed_bytes, needed);
        }
        assert_eq!(tracked.stats().num_allocations, homes.num_allocations);

        let mut fetcher = build(needed).build().unwrap();
        (0..9).for_each(|step| fetcher.fetch(step % 3).unwrap());
        let peak_bytes = tracked.stats().peak_reserved_bytes - homes.reserved_bytes;
        assert_eq!(fetcher.stats().device_bytes, peak_bytes);
        assert!(peak_bytes <= needed);
        assert_eq!(fetcher.stats().loaded_bytes, tracked.stats().copied_bytes);
    });
}

#[test]
fn only_resident_and_pinned_tensors_are_given_out() {
    once(|| {
        let device = device();
        let (stream, (chunks, ids)) = (queued(&device), numbered(&device, 4).unwrap());
        let mut growing = Chunk::new(&device, 8).unwrap();
        let builder = cycle(&stream, &chunks[..2], 4).resident([&chunks[2], &growing]);
        let mut fetcher = builder.build().unwrap();
        assert_eq!(read(&fetcher, ids[2], &stream).unwrap(), contents(2));
        assert!(matches!(fetcher.tensor(ids[0]), Err(Error::NotPinned { step: 0, .. })));
        fetcher.fetch(0).unwrap();
        assert!(matches!(fetcher.fetch(2), Err(Error::NoSuchStep { step: 2, num_steps: 2, .. })));
        assert_eq!(read(&fetcher, ids[0], &stream).unwrap(), contents(0));
        assert!(matches!(fetcher.tensor(ids[1]), Err(Error::NotPinned { step: 1, .. })));
        for unknown in [ids[3], growing.push(&[1u8]).unwrap()] {
            assert!(matches!(fetcher.tensor(unknown), Err(Error::UnknownTensor)));
            assert!(matches!(chunks[0].home(unknown), Err(Error::UnknownTensor)));
        }
        let foreign = cycle(&queued(&Device::host()), &chunks, 4).build();
        assert!(matches!(
            foreign,
            Err(Error::Device(infermem_device::Error::ForeignBuffer { .. }))
        ));
    });
}

#[test]
fn steps_that_are_queued_far_ahead_each_read_their_own_chunk() {
    thoroughly(|| {
        let device = device();
        let (stream, (chunks, ids)) = (queued(&device), numbered(&device, 4).unwrap());
        let mut fetcher = cycle(&stream, &chunks, 2).build().unwrap();
        let order = [0, 1, 2, 3, 0, 3, 1];
        let seen = device.alloc_typed::<u32>(order.len() * WORDS, "seen").unwrap();
        for (turn, step) in order.into_iter().enumerate() {
            fetcher.fetch(step).unwrap();
            let slot = seen.slice(turn * WORDS..).unwrap();
            stream.copy(&fetcher.tensor(ids[step]).unwrap(), &slot).unwrap();
        }
        assert_eq!(seen.to_vec(&stream).unwrap(), order.map(contents).concat());
    });
}

#[test]
fn a_prefetch_ends_while_compute_is_held_and_spares_the_block_in_use() {
    once(|| {
        let device = device();
        let (stream, side, probe) = (queued(&device), queued(&device), queued(&device));
        let (chunks, ids) = numbered(&device, 3).unwrap();
        let seen = device.alloc_typed::<u32>(WORDS, "seen").unwrap();
        let mut fetcher = cycle(&stream, &chunks, 2).side_stream(&side).build().unwrap();
        fetcher.fetch(0).unwrap();
        let hold = stream.hold().unwrap();
        let first = fetcher.tensor(ids[0]).unwrap();
        stream.copy(&first, &seen).unwrap();
        side.synchronize().unwrap();

        // Step 0 has not run, yet chunk 1 is there. Chunk 2 must wait for chunk 0's block.
        fetcher.fetch(1).unwrap();
        assert_eq!(read(&fetcher, ids[1], &probe).unwrap(), contents(1));
        assert_eq!(fetcher.stats().num_loads, 3);
        assert!(!side.record().unwrap().is_complete().unwrap());
        drop(hold);
        assert_eq!(seen.to_vec(&stream).unwrap(), contents(0));
        fetcher.fetch(2).unwrap();
        assert_eq!(fetcher.tensor(ids[2]).unwrap().address(), first.address());
        assert_eq!(read(&fetcher, ids[2], &stream).unwrap(), contents(2));
    });
}

#[test]
fn compute_ends_while_a_prefetch_is_held_and_then_waits_for_it() {
    once(|| {
        let device = device();
        let (stream, side) = (queued(&device), queued(&device));
        let (chunks, ids) = numbered(&device, 3).unwrap();
        let mut fetcher = cycle(&stream, &chunks, 2).side_stream(&side).build().unwrap();
        fetcher.fetch(0).unwrap();
        let hold = side.hold().unwrap();
        fetcher.fetch(1).unwrap();
        assert_eq!(read(&fetcher, ids[1], &stream).unwrap(), contents(1));
        fetcher.fetch(2).unwrap();
        assert!(!stream.record().unwrap().is_complete().unwrap());
        drop(hold);
        assert_eq!(read(&fetcher, ids[2], &stream).unwrap(), contents(2));
    });
}

#[test]
fn failing_each_device_call_in_turn_loses_nothing() {
    fn twice<T>(mut call: impl FnMut() -> Result<T>) -> T {
        call().or_else(|_| call()).unwrap()
    }
    once(|| {
        for nth in 0.. {
            let tracked = Tracked::new(backend());
            let faulty = Faulty::new(tracked.clone());
            let device = Device::new(faulty.clone());
            let (stream, side) = (device.stream(StreamMode::Inline).unwrap(), queued(&device));
            faulty.fail_nth(FaultSite::Any, nth);
            let (chunks, ids) = twice(|| numbered(&device, 5));
            let builder = cycle(&stream, &chunks[..4], 4).resident(&chunks[4..]).side_stream(&side);
            let mut fetcher = twice(|| builder.clone().build());
            for step in (0..4).cycle().take(12) {
                twice(|| fetcher.fetch(step));
                for index in [step, 4] {
                    assert_eq!(twice(|| read(&fetcher, ids[index], &stream)), contents(index));
                }
            }
            faulty.disarm();
            side.synchronize().unwrap();
            drop((fetcher, builder));
            drop((chunks, stream, side));
            assert!(tracked.leak_report().is_empty(), "failing call {nth}");
            if faulty.num_injected() == 0 {
                return assert!(nth > 50);
            }
        }
    });
}

#[test]
fn a_failure_of_queued_work_is_returned_and_then_passes() {
    once(|| {
        let device = device();
        let (stream, side) = (queued(&device), queued(&device));
        let (chunks, ids) = numbered(&device, 3).unwrap();
        let mut fetcher = cycle(&stream, &chunks, 2).side_stream(&side).build().unwrap();
        stream.enqueue(|| Err("a kernel failed".into())).unwrap();
        fetcher.fetch(0).unwrap();
        assert!(stream.synchronize().is_err());
        assert!(side.record().unwrap().synchronize().is_err());
        assert!(fetcher.fetch(1).unwrap_err().to_string().contains("a kernel failed"));
        assert!(matches!(fetcher.tensor(ids[0]), Err(Error::NotPinned { .. })));
        for step in [1, 2, 0] {
            fetcher.fetch(step).unwrap();
            assert_eq!(read(&fetcher, ids[step], &stream).unwrap(), contents(step));
        }
    });
}
