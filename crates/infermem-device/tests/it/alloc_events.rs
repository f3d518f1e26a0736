use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::thread;

use infermem_device::AllocEventFilter::{Alloc, Both, Free};
use infermem_device::{
    AllocEventKind, AllocEvents, Allocation, Device, HostBackend, MemoryType, Registration, Tracked,
};

use crate::Outcome;

#[test]
fn handlers_run_by_priority_then_by_registration_for_the_events_they_chose() -> Outcome {
    let (device, (sender, calls)) = (Device::host(), channel());
    let handlers =
        [("a", Both, 5), ("b", Alloc, -1), ("c", Both, 5), ("d", Free, 0), ("e", Both, 4)];
    let [a, _b, _c, _d, _e] = handlers.map(|(name, filter, priority)| {
        let sender = sender.clone();
        device.alloc_events().register(filter, priority, move |_| sender.send(name).unwrap())
    });
    let buffer = device.alloc(1, "x")?;
    assert_eq!(String::from_iter(calls.try_iter()), "beac");
    drop(buffer);
    assert_eq!(String::from_iter(calls.try_iter()), "deac");
    a.unregister();
    device.alloc(1, "x")?;
    assert_eq!(String::from_iter(calls.try_iter()), "becdec");
    Ok(())
}

#[test]
fn the_memory_is_live_during_both_events() -> Outcome {
    let tracked = Tracked::new(HostBackend::new());
    let (device, (sender, seen)) = (Device::new(tracked.clone()), channel());
    let _handler = device.alloc_events().register(Both, 0, move |event| {
        sender.send((event.kind, tracked.stats().num_live)).unwrap();
    });
    device.alloc(1, "x")?;
    let wanted = [(AllocEventKind::Alloc, 1), (AllocEventKind::Free, 1)];
    assert_eq!(Vec::from_iter(seen.try_iter()), wanted);
    Ok(())
}

#[test]
fn cuda_managed_memory_is_freed_as_cuda_memory() {
    let (events, (sender, seen)) = (AllocEvents::new(), channel());
    let _handler = events.register(Free, 0, move |event| sender.send(event.clone()).unwrap());
    let allocation = Allocation::new(0x1000, 64, MemoryType::CudaManaged, "x");
    events.emit_free(&allocation);
    let event = seen.try_recv().unwrap();
    assert_eq!((event.memory_type, event.allocation), (MemoryType::Cuda, allocation));
}

#[test]
fn a_handler_may_allocate_panic_or_unregister_itself() -> Outcome {
    let (device, (sender, calls)) = (Device::host(), channel());
    let events = device.alloc_events();
    let _panics = events.register(Alloc, 0, |_| panic!("a bad handler"));
    let inner = device.clone();
    let _allocates = events.register(Alloc, 1, move |_| drop(inner.alloc(1, "inner")));
    let slot = Arc::new(Mutex::new(None::<Registration>));
    let (own, once) = (Arc::clone(&slot), sender.clone());
    *slot.lock().unwrap() = Some(events.register(Alloc, 2, move |_| {
        once.send("once".to_owned()).unwrap();
        own.lock().unwrap().take();
    }));
    let _last = events.register(Alloc, 3, move |event| {
        sender.send(event.allocation.label.to_string()).unwrap();
    });
    drop((device.alloc(1, "first")?, device.alloc(1, "second")?));
    assert_eq!(Vec::from_iter(calls.try_iter()), ["once", "first", "second"]);
    Ok(())
}

#[test]
fn a_handler_is_not_running_once_it_is_unregistered() {
    let (device, (sender, entered)) = (Device::host(), channel());
    let has_finished = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&has_finished);
    let handler = device.alloc_events().register(Alloc, 0, move |_| {
        sender.send(()).unwrap();
        (0..200).for_each(|_| thread::yield_now());
        flag.store(true, SeqCst);
    });
    thread::scope(|scope| {
        scope.spawn(|| device.alloc(1, "x").unwrap());
        entered.recv().unwrap();
        handler.unregister();
        assert!(has_finished.load(SeqCst));
    });
}

#[test]
fn no_event_is_lost_or_doubled_across_threads() {
    let (device, count) = (Device::host(), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&count);
    let _handler = device.alloc_events().register(Both, 0, move |_| {
        counter.fetch_add(1, SeqCst);
    });
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..50).for_each(|_| drop(device.alloc(8, "x").unwrap())));
        }
    });
    assert_eq!(count.load(SeqCst), 800);
}
