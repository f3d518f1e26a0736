//! Calls that overlap.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use rstest::rstest;

use super::memory::{Call, Memory};
use crate::conformance::Samples;
use crate::{Result, Store, lock};

/// Runs `quick` while `slow` is held up in the first such call that it makes.
fn overlap(folder: &Memory, stalled: Call, slow: impl FnOnce() + Send, quick: impl FnOnce()) {
    let ((arrive, arrived), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let gate = Arc::new(Mutex::new(Some((arrive, released))));
    folder.on_call(move |call| {
        let gate = lock(&gate).take_if(|_| call == stalled);
        if let Some((arrive, released)) = gate {
            arrive.send(()).unwrap();
            released.recv_timeout(Duration::from_secs(30)).expect("the other call was held up");
        }
        Ok(())
    });
    thread::scope(|scope| {
        scope.spawn(slow);
        arrived.recv_timeout(Duration::from_secs(30)).expect("the call was never made");
        quick();
        release.send(()).unwrap();
    });
}

#[rstest]
fn a_stalled_writer_holds_up_no_reader(
    #[values(Call::Create, Call::Write, Call::Sync, Call::SyncFolder, Call::Truncate)] call: Call,
) -> Result<()> {
    let (folder, small, large) = (Memory::default(), Samples::new(600), Samples::new(900));
    let store = folder.store(2 * 4096 + 4000)?;
    small.put(&store, 0..13)?;
    let write = || large.put(&store, [0]).and_then(|_| store.flush()).unwrap();
    overlap(&folder, call, write, || {
        assert_eq!(store.contains(&small.keys([12])).unwrap(), [true]);
        assert_eq!(small.served(&store, [12]).unwrap(), [12]);
        assert!(store.used_bytes().is_some());
    });
    Ok(())
}

#[test]
fn a_slot_that_is_reused_under_a_reader_is_a_miss_and_keeps_its_new_block() -> Result<()> {
    let (folder, samples) = (Memory::default(), Samples::new(600));
    let store = folder.store(4096 + 600)?;
    samples.put(&store, [0])?;
    let read = || assert_eq!(samples.served(&store, [0]).unwrap(), []);
    overlap(&folder, Call::Read { len_bytes: 600 }, read, || _ = samples.put(&store, [1]).unwrap());
    assert_eq!(samples.served(&store, 0..2)?, [1]);
    Ok(())
}

#[test]
fn a_block_that_is_moved_under_a_reader_is_still_served() -> Result<()> {
    let (folder, small, large) = (Memory::default(), Samples::new(600), Samples::new(900));
    let store = folder.store(2 * 4096 + 4000)?;
    small.put(&store, 0..13)?;
    let read = || assert_eq!(small.served(&store, [12]).unwrap(), [12]);
    overlap(&folder, Call::Read { len_bytes: 600 }, read, || _ = large.put(&store, [0]).unwrap());
    Ok(())
}
