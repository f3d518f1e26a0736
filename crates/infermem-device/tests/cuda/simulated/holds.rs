//! Work beside a held stream, which a real driver may make wait for it.

use infermem_device::StreamMode::{Inline, Queued};
use infermem_device::{Device, Error, backend::deferred};

use crate::{bytes_of, on_sim};

#[test]
fn a_host_function_is_refused_memory_that_an_unordered_copy_uses() {
    on_sim(0, |_| {
        let device = Device::cuda(0)?;
        let (copying, viewing) = (device.stream(Queued)?, device.stream(Queued)?);
        let (own, pinned) = (device.alloc(2, "x")?, device.alloc_pinned(2, "pinned")?);
        let _hold = copying.hold()?;
        copying.copy(&own, &pinned)?;
        viewing.enqueue(move || {
            assert!(matches!(pinned.map(<[u8]>::len), Err(Error::WouldDeadlock)));
            Ok(())
        })?;
        Ok(viewing.synchronize()?)
    });
}

#[test]
fn memory_can_be_freed_and_mapped_again_while_a_stream_is_held() {
    on_sim(0, |_| {
        let device = Device::cuda(0)?;
        let (held, free) = (device.stream(Queued)?, device.stream(Inline)?);
        let (mut pages, buffer) = (device.reserve(1, "pages")?, device.alloc(4, "x")?);
        pages.map(..)?;
        free.memset(&pages.buffer(..4)?, 1)?;
        let hold = held.hold()?;
        drop(buffer);
        pages.unmap(..)?;
        pages.map(..)?;
        drop(hold);
        assert_eq!(bytes_of(&free, &pages.buffer(..4)?)?, [0; 4]);
        Ok(())
    });
}

#[test]
fn a_held_stream_takes_an_upload_larger_than_the_staging_memory() {
    on_sim(0, |_| {
        let (device, values) = (Device::cuda(0)?, Vec::from_iter(0..10 << 18));
        let (stream, buffer) =
            (device.stream(Queued)?, device.alloc_typed::<u32>(values.len(), "x")?);
        let hold = stream.hold()?;
        buffer.upload(&stream, &values)?;
        drop(hold);
        assert!(buffer.to_vec(&stream)? == values);
        Ok(())
    });
}

#[test]
fn holding_a_stream_frees_nothing_behind_the_hold() {
    on_sim(0, |sim| {
        sim.set_patience(std::time::Duration::from_secs(2));
        let device = Device::cuda(0)?;
        let (stream, pinned) = (device.stream(Queued)?, device.alloc_pinned(4, "pinned")?);
        let (gate, opened) = std::sync::mpsc::channel::<()>();
        stream.enqueue(move || Ok(opened.recv()?))?;
        stream.copy(&device.alloc(4, "dropped")?, &pinned)?;
        gate.send(())?;
        // Now the copy is known to be done, and only the stream has its source.
        pinned.map(<[u8]>::len)?;
        drop(stream.hold()?);
        Ok(stream.synchronize()?)
    });
}

#[test]
fn a_host_function_does_not_wait_for_a_release_that_waits_for_it() {
    on_sim(0, |sim| {
        sim.set_patience(std::time::Duration::from_secs(2));
        let device = Device::cuda(0)?;
        let (inline, queued) = (device.stream(Inline)?, device.stream(Queued)?);
        let (buffer, pinned) = (device.alloc(4, "x")?, device.alloc_pinned(4, "pinned")?);
        let (sender, outcome) = std::sync::mpsc::channel();
        let (stream, dst) = (inline.clone(), buffer.clone());
        let function = move || Ok(sender.send(stream.memset(&dst, 1))?);
        // Like a free, this waits for the device. The view puts it off until `inline` next retires.
        let release = move || queued.enqueue(function).and_then(|()| queued.synchronize()).unwrap();
        pinned.map(|_: &[u8]| deferred::release(release))?;
        inline.memset(&buffer, 2)?;
        assert!(matches!(outcome.try_recv()?, Err(Error::Unsupported { .. })));
        Ok(())
    });
}
