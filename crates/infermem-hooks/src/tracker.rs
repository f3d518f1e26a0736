//! Records each allocation and free in the table, and announces it to the handlers.
//!
//! The table's lock is never held during a handler or a call of the driver, since either may
//! allocate. So a free has two steps: `begin_free` gives the record to one thread, which runs the
//! handlers while `lookup` still finds it, and then the record is removed.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use infermem_device::AllocEvents;

use crate::Allocation;
use crate::install::without_cancellation;
use crate::table::{Family, Record, Selection, Table};

pub(crate) static EVENTS: LazyLock<AllocEvents> = LazyLock::new(AllocEvents::new);
static TABLE: Mutex<Table> = Mutex::new(Table::new());
static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
static IS_RECORDING: AtomicBool = AtomicBool::new(false);

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts recording. Call it once every function is patched, or a free could go unseen.
pub(crate) fn start() {
    IS_RECORDING.store(true, SeqCst);
}

/// A child forked after CUDA was used has none of its parent's memory and cannot use CUDA, and
/// another thread may have held our locks at the fork. So such a child records nothing.
pub(crate) extern "C" fn stop_after_fork() {
    IS_RECORDING.fetch_and(next_serial() == 0, SeqCst);
}

pub(crate) fn is_recording() -> bool {
    IS_RECORDING.load(SeqCst)
}

pub(crate) fn next_serial() -> u64 {
    NEXT_SERIAL.load(SeqCst)
}

pub(crate) fn lookup(address: usize) -> Option<Allocation> {
    // As in `remove`: a child forked before the first allocation must find the lock free.
    if !is_recording() || next_serial() == 0 {
        return None;
    }
    table().lookup(address).map(|record| record.allocation.clone())
}

/// Records an allocation and announces it.
pub(crate) fn add(allocation: Allocation, family: Family, context: Option<usize>) {
    let serial = NEXT_SERIAL.fetch_add(1, SeqCst);
    let record = Record { allocation, family, context, serial };
    // The driver has reused these addresses, so we missed the free of whatever the table has there.
    remove(&Selection::Overlapping(record.range()));
    table().insert(record.clone());
    without_cancellation(|| EVENTS.emit_alloc(&record.allocation));
}

/// Announces frees and forgets the allocations. Call it before the driver frees them, after which
/// another thread may be given their addresses.
pub(crate) fn remove(selection: &Selection) -> Vec<Record> {
    // Before the first allocation there is nothing to remove. Taking no lock then means that a
    // child forked at that time cannot inherit a locked table.
    if next_serial() == 0 {
        return Vec::new();
    }
    let records = table().begin_free(selection);
    for record in &records {
        without_cancellation(|| EVENTS.emit_free(&record.allocation));
        table().remove(record);
    }
    records
}
