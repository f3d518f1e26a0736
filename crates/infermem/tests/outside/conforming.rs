//! The device suite, and what `start_transfer` gives a back end.

use std::thread;

use infermem::Device;
use infermem::device::StreamMode::Queued;
use infermem::device::{
    Access, Error, MemoryType, Result, Tracked, backend, conformance, with_views,
};

use crate::accelerator::{Accelerator, borrow};
use crate::device;
use crate::queue::Queue;

#[test]
fn it_conforms_and_leaks_nothing() {
    let tracked = Tracked::new(Accelerator::new());
    conformance::run(|| Device::new(tracked.clone()));
    assert!(tracked.leak_report().is_empty(), "{}", tracked.leak_report());
}

#[test]
fn without_start_transfer_it_does_not_conform() {
    let mut failure = None;
    conformance::for_each(|name, check| {
        if name == "a_copy_does_not_land_under_a_view" {
            // SAFETY: the back end does not keep copies from views, but this check's view is empty.
            let device = Device::new(unsafe { Accelerator::forgetful() });
            // On a busy machine the copy may be too late to be seen.
            failure = (0..200).find_map(|_| check(&device).err());
        }
    });
    assert!(failure.unwrap().to_string().contains("written during a view"));
}

#[test]
fn a_view_waits_for_the_copies_that_conflict_with_it() -> Result<()> {
    let device = device();
    let (stream, own) = (device.stream(Queued)?, device.alloc(4, "x")?);
    let (pinned, other) = (device.alloc_pinned(4, "pinned")?, device.alloc_pinned(4, "other")?);
    let outcome = own.map(<[u8]>::len);
    assert!(matches!(outcome, Err(Error::NotMappable { memory_type: MemoryType::Device })));

    // A view inside another fails wherever it would have to wait.
    let would_wait = |access| {
        let view = || with_views(&[(&pinned, access)], |_| ());
        other.map(|_: &[u8]| matches!(view(), Err(Error::WouldDeadlock)))
    };
    let hold = stream.hold()?;
    stream.copy(&pinned, &own)?;
    assert_eq!((would_wait(Access::Read)?, would_wait(Access::Write)?), (false, true));
    // One allocation as both source and destination counts as written.
    stream.copy(&pinned.slice(..2)?, &pinned.slice(2..)?)?;
    assert!(would_wait(Access::Read)?);
    stream.memset(&pinned, 7)?;
    drop(hold);
    assert_eq!(pinned.map(<[u8]>::to_vec)?, [7; 4]);
    Ok(())
}

#[test]
fn views_and_transfers_on_different_threads_never_overlap() -> Result<()> {
    let device = device();
    let pinned = device.alloc_pinned(256, "pinned")?;
    let fill = |value| {
        let stream = device.stream(Queued)?;
        (0..2000).try_for_each(|_| stream.memset(&pinned, value).and(stream.synchronize()))
    };
    thread::scope(|scope| {
        let fillers = [1, 2].map(|value| scope.spawn(move || fill(value)));
        while !fillers.iter().all(|filler| filler.is_finished()) {
            pinned.map_mut(|bytes: &mut [u8]| {
                bytes.fill(3);
                thread::yield_now();
                assert_eq!(std::hint::black_box(bytes), [3; 256]);
            })?;
            thread::yield_now();
        }
        fillers.into_iter().try_for_each(|filler| filler.join().unwrap())
    })
}

#[test]
fn its_own_kernel_reaches_a_stream_through_a_wrapper() -> Result<()> {
    let device = Device::new(Tracked::new(Accelerator::new()));
    let (stream, pinned) = (device.stream(Queued)?, device.alloc_pinned(1, "pinned")?);
    // SAFETY: the handle is the accelerator's, and lives as long as `stream`.
    let queue = unsafe { borrow::<Queue>(stream.native_handle().unwrap()) };
    stream.memset(&pinned, 20)?;
    let state = backend::start_transfer([(&pinned, Access::Write)], queue, || Ok(queue.lock()))?;
    let held = pinned.clone();
    let double = move || {
        // SAFETY: the byte is alive, and the transfer keeps views away.
        unsafe { *held.as_ptr() *= 2 };
        Ok(())
    };
    queue.push(state, Box::new(double))?;
    assert_eq!(pinned.map(<[u8]>::to_vec)?, [40]);
    Ok(())
}
