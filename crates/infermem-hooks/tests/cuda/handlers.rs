//! What handlers are promised, and what they may do.

use std::collections::HashMap;
use std::sync::{Arc, Barrier, Mutex, mpsc};

use infermem_hooks::AllocEventFilter::{self, Both};
use infermem_hooks::AllocEventKind::{Alloc, Free};
use infermem_hooks::MemoryType::Cuda;
use infermem_hooks::Registration;

use crate::rig::{Rig, alloc};

#[test]
fn handlers_run_by_priority_then_by_age_until_unregistered() {
    let rig = Rig::new();
    let (sender, calls) = mpsc::channel();
    let register = |name: char, filter, priority| {
        let sender = sender.clone();
        rig.hooks.register(filter, priority, move |_| sender.send(name).unwrap())
    };
    let handlers = [
        register('a', Both, 5),
        register('b', AllocEventFilter::Alloc, -1),
        register('c', Both, 5),
        register('d', AllocEventFilter::Free, 0),
    ];
    rig.free(rig.alloc(64));
    drop(handlers);
    rig.free(rig.alloc(64));
    assert_eq!(String::from_iter(calls.try_iter()), "bacdac");
}

#[test]
fn a_handler_finds_the_memory_alive_on_both_events() {
    let rig = Rig::new();
    let (sender, results) = mpsc::channel();
    let (hooks, driver) = (rig.hooks, Arc::clone(&rig.driver));
    let _handler = hooks.register(Both, 0, move |event| {
        let read = status!(driver, "cuMemcpyDtoH_v2", &mut [0u8; 64], event.address, 64);
        sender.send((event.kind, read, hooks.lookup(event.address).is_some())).unwrap();
    });
    rig.free(rig.alloc(64));
    assert_eq!(Vec::from_iter(results.try_iter()), [(Alloc, 0, true), (Free, 0, true)]);
}

#[test]
fn a_handler_may_allocate_and_free_without_recursion() {
    let rig = Rig::new();
    let (sender, kept) = mpsc::channel();
    let driver = Arc::clone(&rig.driver);
    let _handler = rig.hooks.register(Both, 0, move |_| {
        ok!(driver, "cuMemFree_v2", alloc(&driver, 8));
        sender.send(alloc(&driver, 16)).unwrap();
    });
    let address = rig.alloc(64);
    rig.free(address);
    assert_eq!(rig.seen(), [Alloc, Free].map(|kind| (kind, address, 64, Cuda)));
    let sizes = kept.try_iter().map(|address| rig.hooks.lookup(address).unwrap().size_bytes);
    assert_eq!(Vec::from_iter(sizes), [16, 16]);
}

#[test]
fn a_handler_may_unregister_itself() {
    let rig = Rig::new();
    let (sender, calls) = mpsc::channel();
    let slot = Arc::new(Mutex::new(None::<Registration>));
    let own = Arc::clone(&slot);
    *slot.lock().unwrap() = Some(rig.hooks.register(Both, 0, move |event| {
        sender.send(event.kind).unwrap();
        drop(own.lock().unwrap().take());
    }));
    rig.free(rig.alloc(64));
    assert_eq!(Vec::from_iter(calls.try_iter()), [Alloc]);
}

#[test]
fn a_panic_reaches_neither_the_caller_nor_later_handlers() {
    let rig = Rig::new();
    let _handler = rig.hooks.register(Both, -1, |_| panic!("as the test intends"));
    let address = rig.alloc(64);
    rig.free(address);
    assert_eq!(rig.seen(), [Alloc, Free].map(|kind| (kind, address, 64, Cuda)));
}

#[test]
fn eight_threads_lose_and_double_nothing() {
    const NUM_ROUNDS: usize = 250;
    let rig = Rig::new();
    let (driver, context, start) = (&rig.driver, rig.context, &Barrier::new(8));
    std::thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || {
                ok!(driver, "cuCtxSetCurrent", context);
                start.wait();
                for round in 1..=NUM_ROUNDS {
                    ok!(driver, "cuMemFree_v2", alloc(driver, thread * NUM_ROUNDS + round));
                }
            });
        }
    });
    // Threads are handed each other's addresses, so the order of events matters too.
    let (mut live, mut freed) = (HashMap::new(), Vec::new());
    for (kind, address, size, _) in rig.seen() {
        if kind == Alloc {
            assert_eq!(live.insert(address, size), None);
        } else {
            assert_eq!(live.remove(&address), Some(size));
            freed.push(size);
        }
    }
    freed.sort_unstable();
    assert_eq!(freed, Vec::from_iter(1..=8 * NUM_ROUNDS));
    assert!(live.is_empty());
}
