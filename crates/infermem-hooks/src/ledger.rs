//! Keeps the table and the handlers in step. No lock is held in a handler or in the driver.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use infermem_device::AllocEvents;

use crate::Allocation;
use crate::table::{Family, Record, Selection, Table};

pub(crate) static EVENTS: LazyLock<AllocEvents> = LazyLock::new(AllocEvents::new);
static TABLE: Mutex<Table> = Mutex::new(Table::new());
static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
static IS_RETIRED: AtomicBool = AtomicBool::new(false);

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A child forked after CUDA was used has none of its parent's memory and cannot use CUDA, and
/// another thread may have held our locks at the fork. So there the ledger is never touched.
pub(crate) extern "C" fn retire_after_fork() {
    IS_RETIRED.store(next_serial() > 0, SeqCst);
}

pub(crate) fn is_retired() -> bool {
    IS_RETIRED.load(SeqCst)
}

pub(crate) fn next_serial() -> u64 {
    NEXT_SERIAL.load(SeqCst)
}

pub(crate) fn lookup(address: usize) -> Option<Allocation> {
    if is_retired() {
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
    EVENTS.emit_alloc(&record.allocation);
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
        EVENTS.emit_free(&record.allocation);
        table().remove(record);
    }
    records
}
