use std::sync::Barrier;
use std::thread;

use infermem_device::StreamMode::{Inline, Queued};
use infermem_device::{Access, CopyPiece, CopyRange, Device, Error, with_claims, with_views};

use crate::Outcome;

#[test]
fn unordered_streams_take_turns_with_a_buffer() -> Outcome {
    let device = Device::host();
    let counter = device.alloc_typed::<u64>(1, "counter")?;
    let streams = [device.stream(Queued)?, device.stream(Queued)?, device.stream(Inline)?];
    let num_rounds = 300;
    for stream in streams.iter().cycle().take(3 * num_rounds) {
        let counter = counter.clone();
        stream.enqueue(move || {
            Ok(counter.map_mut(|count| {
                let before = count[0];
                thread::yield_now();
                count[0] = before + 1;
            })?)
        })?;
    }
    streams.iter().try_for_each(|stream| stream.synchronize())?;
    assert_eq!(counter.to_vec(&streams[2])?, [3 * num_rounds as u64]);
    Ok(())
}

#[test]
fn opposite_copies_neither_deadlock_nor_tear() -> Outcome {
    let device = Device::host();
    let (num_rounds, len) = (250, 1 << 16);
    let (a, b) = (device.alloc_typed::<u8>(len, "a")?, device.alloc_typed::<u8>(len, "b")?);
    let (there, back) = (device.stream(Queued)?, device.stream(Queued)?);
    for round in 0..num_rounds {
        there.memset(&a, round)?;
        there.copy(&a, &b)?;
        back.copy(&b, &a)?;
        assert!(b.map(|bytes| bytes[1..] == bytes[..len - 1])?);
    }
    Ok(there.synchronize().and(back.synchronize())?)
}

#[test]
fn a_claim_on_many_buffers_keeps_other_threads_from_each() -> Outcome {
    let device = Device::host();
    let buffers = (0..100).map(|_| device.alloc(8, "layer")).collect::<Result<Vec<_>, _>>()?;
    // Inside a claim of its own, a thread is refused where it would otherwise wait.
    let is_refused = |buffer, access| {
        let ask = move || with_claims([], || with_views(&[(buffer, access)], |_| ()).is_err());
        thread::scope(|scope| scope.spawn(ask).join().unwrap().unwrap())
    };
    for held in [Access::Read, Access::Write] {
        let twice = buffers.iter().chain(&buffers).map(|buffer| (buffer, held));
        with_claims(twice, || {
            for buffer in [&buffers[0], &buffers[99]] {
                assert!(is_refused(buffer, Access::Write));
                assert_eq!(is_refused(buffer, Access::Read), held == Access::Write);
            }
        })?;
    }
    assert!(!is_refused(&buffers[99], Access::Write));
    Ok(())
}

#[test]
fn readers_share_a_buffer() -> Outcome {
    let (buffer, both_inside) = (Device::host().alloc_typed::<u8>(1, "x")?, Barrier::new(2));
    let read = || buffer.map(|_| both_inside.wait().is_leader()).unwrap();
    assert!(thread::scope(|scope| {
        let other = scope.spawn(read);
        read() != other.join().unwrap()
    }));
    Ok(())
}

#[test]
fn writing_a_buffer_from_inside_its_own_view_is_an_error() -> Outcome {
    let device = Device::host();
    let (stream, buffer) = (device.stream(Inline)?, device.alloc_typed::<u8>(1, "x")?);
    assert!(matches!(buffer.map(|_| stream.memset(&buffer, 1))?, Err(Error::WouldDeadlock)));
    assert_eq!(buffer.to_vec(&stream)?, [0]);
    Ok(())
}

#[test]
fn waiting_inside_a_view_for_work_that_needs_its_buffer_is_an_error() -> Outcome {
    let device = Device::host();
    let (queued, inline) = (device.stream(Queued)?, device.stream(Inline)?);
    let (buffer, other) = (device.alloc_typed::<u8>(1, "x")?, device.alloc(1, "y")?);
    let earlier = queued.record()?;
    earlier.synchronize()?;
    buffer.map_mut(|bytes| -> Outcome {
        queued.memset(&buffer, 7)?;
        let blocked = queued.record()?;
        assert!(matches!(queued.synchronize(), Err(Error::WouldDeadlock)));
        assert!(matches!(queued.download(&other, bytes), Err(Error::WouldDeadlock)));
        assert!(matches!(blocked.synchronize(), Err(Error::WouldDeadlock)));
        assert!(matches!(inline.wait(&blocked), Err(Error::WouldDeadlock)));
        inline.wait(&earlier)?;
        Ok(inline.download(&other, bytes)?)
    })??;
    assert_eq!(buffer.to_vec(&queued)?, [7]);
    Ok(())
}

#[test]
fn a_host_function_that_waits_for_its_own_stream_gets_an_error() -> Outcome {
    let stream = Device::host().stream(Queued)?;
    let own = stream.clone();
    stream.enqueue(move || {
        assert!(matches!(own.synchronize(), Err(Error::WouldDeadlock)));
        assert!(matches!(own.record()?.synchronize(), Err(Error::WouldDeadlock)));
        Ok(())
    })?;
    Ok(stream.synchronize()?)
}

#[test]
fn a_panic_inside_a_view_releases_the_buffer() -> Outcome {
    let device = Device::host();
    let (stream, buffer) = (device.stream(Queued)?, device.alloc_typed::<u8>(1, "x")?);
    let inner = buffer.clone();
    stream.enqueue(move || Ok(inner.map_mut(|bytes| bytes[1] = 1)?))?;
    assert!(stream.synchronize().unwrap_err().to_string().contains("index out of bounds"));
    stream.memset(&buffer, 2)?;
    assert_eq!(buffer.to_vec(&stream)?, [2]);
    Ok(())
}

#[test]
fn a_copy_of_pieces_holds_nothing_while_it_waits_for_a_view() -> Outcome {
    let device = Device::host();
    let (queued, inline) = (device.stream(Queued)?, device.stream(Inline)?);
    let [src, first, viewed] = [(); 3].map(|()| device.alloc_typed::<u8>(1, "x").unwrap());
    inline.memset(&src, 7)?;
    let pieces = [&first, &viewed].map(|dst| CopyPiece::new(&src, dst, CopyRange::new(0, 0, 1)));
    let both_there = Barrier::new(2);
    thread::scope(|scope| -> Outcome {
        scope.spawn(|| viewed.map(|_| [both_there.wait(), both_there.wait()]));
        both_there.wait();
        queued.copy_pieces(&pieces)?;
        while first.to_vec(&inline)? != [7] {
            thread::yield_now();
        }
        inline.memset(&first, 1)?;
        both_there.wait();
        Ok(())
    })?;
    assert_eq!([first.to_vec(&queued)?, viewed.to_vec(&queued)?], [[1], [7]]);
    Ok(())
}

#[test]
fn opposite_copies_of_pieces_and_views_of_all_their_buffers_neither_deadlock_nor_tear() -> Outcome {
    let (device, len) = (Device::host(), 256 << 10);
    let buffers = [(); 8].map(|()| device.alloc(len, "x").unwrap());
    let piece = |from: usize, to: usize| {
        CopyPiece::new(&buffers[from % 8], &buffers[to % 8], CopyRange::new(0, 0, len))
    };
    let (there, back) = (device.stream(Queued)?, device.stream(Queued)?);
    for round in 0..50 {
        there.copy_pieces(&Vec::from_iter((0..16).map(|at| piece(at, at + 1))))?;
        back.copy_pieces(&Vec::from_iter((0..16).rev().map(|at| piece(at + 1, at))))?;
        with_views(&buffers.each_ref().map(|buffer| (buffer, Access::Write)), |views| {
            (0..8).try_for_each(|at| {
                let bytes = views.write::<u8>(at)?;
                assert!(bytes[1..] == bytes[..len - 1]);
                bytes.fill(round + at as u8);
                Ok::<_, Error>(())
            })
        })??;
    }
    Ok(there.synchronize().and(back.synchronize())?)
}
