//! Keeps the table and the handlers in step. No lock is held in a handler or in the driver.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use infermem_device::AllocEvents;

use crate::Allocation;
use crate::install::without_cancellation;
use crate::table::{Family, Record, Selection, Table};

pub(crate) static EVENTS: LazyLock<AllocEvents> = LazyLock::new(AllocEvents::new);
static TABLE: Mutex<Table> = Mutex::new(Table::new());
static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
static IS_OPEN: AtomicBool = AtomicBool::new(false);

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts recording. Until every function is patched, an allocation's free could go unseen.
pub(crate) fn open() {
    IS_OPEN.store(true, SeqCst);
}

/// A child forked after CUDA was used has none of its parent's memory and cannot use CUDA, and
/// another thread may have held our locks at the fork. So there the ledger is never touched.
pub(crate) extern "C" fn retire_after_fork() {
    IS_OPEN.fetch_and(next_serial() == 0, SeqCst);
}

pub(crate) fn is_open() -> bool {
    IS_OPEN.load(SeqCst)
}

pub(crate) fn next_serial() -> u64 {
    NEXT_SERIAL.load(SeqCst)
}

pub(crate) fn lookup(address: usize) -> Option<Allocation> {
    // As in `remove`: a child forked before the first allocation must find the lock free.
    if !is_open() || next_serial() == 0 {
        return None;
    }
    table().lookup(address).map(|record| record.allocation.clone())
}

/// Records an allocation and announces it.
pub(crate) fn add(allocation: Allocation, family: Family, context: Option<usize>) {
    let serial = NEXT_SERIAL.fetch_add(1, SeqCst);
    let record = Record { allocation, family, context, serial };
    // The driver has reused these addresses, so whatever we still have there went unseen.
    remove(&Selection::Overlapping(record.range()));
    table().insert(record.clone());
    without_cancellation(|| EVENTS.emit_alloc(&record.allocation));
}

/// Announces frees and forgets the allocations. Once the driver has freed them another thread
/// may be given their addresses, so this comes first.
pub(crate) fn remove(selection: &Selection) -> Vec<Record> {
    // Nothing to remove, and no lock for a fork to catch, until there has been an allocation.
    if next_serial() == 0 {
        return Vec::new();
    }
    let records = table().claim(selection);
    for record in &records {
        without_cancellation(|| EVENTS.emit_free(&record.allocation));
        table().remove(record);
    }
    records
}
