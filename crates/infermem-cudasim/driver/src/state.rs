//! Everything that the driver knows, behind one lock.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

use crate::capture::{Capture, CapturedRecord};
use crate::context::Context;
use crate::control::Injection;
use crate::graph::Node;
use crate::graph_memory::GraphPool;
use crate::instance::Instance;
use crate::memory::Region;
use crate::module::{Function, Module, Registration};
use crate::pages::Pages;
use crate::report;
use crate::schedule::{Stream, SyncPoint};
use crate::types::*;
use crate::virtual_memory::Physical;

static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
    let mut state = State::new(setting("INFERMEM_CUDASIM_SEED").unwrap_or(0));
    state.version = setting("INFERMEM_CUDASIM_VERSION").unwrap_or(state.version);
    state.device_count = setting("INFERMEM_CUDASIM_DEVICES").unwrap_or(state.device_count);
    report::write_at_exit();
    Mutex::new(state)
});

/// Signalled when a host function returns.
pub static HOST_FUNCTION_RETURNED: Condvar = Condvar::new();

pub fn lock() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn setting<T: FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}

/// A handle that this process has never seen, so that a stale one is always noticed.
pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x0c0d_0000_0000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

pub struct Event {
    pub context: CUcontext,
    /// The place of the latest record.
    pub point: Option<SyncPoint>,
    /// Set if the latest record was captured, and then there is no `point`.
    pub captured: Option<CapturedRecord>,
    /// Whether a thread sleeps while it waits for the event. Otherwise it spins.
    pub sleeps: bool,
}

/// Ordered maps throughout: the schedule must depend on the seed alone.
#[derive(Default)]
pub struct State {
    pub random: Random,
    pub version: i32,
    pub device_count: i32,
    pub device_bytes: usize,
    pub patience_ms: u64,
    /// Device attributes that a test has overridden.
    pub attributes: BTreeMap<u32, i32>,
    pub initialized: bool,

    pub contexts: BTreeMap<CUcontext, Context>,
    /// A device's primary context keeps its handle when it is released and retained again.
    pub primaries: BTreeMap<i32, CUcontext>,
    /// Each thread's stack of contexts.
    pub stacks: BTreeMap<usize, Vec<CUcontext>>,
    pub streams: BTreeMap<CUstream, Stream>,
    pub events: BTreeMap<CUevent, Event>,
    /// Whether a thread is looking after the queued host functions.
    pub watched: bool,

    pub kernels: BTreeMap<String, Registration>,
    pub modules: BTreeMap<CUmodule, Module>,
    pub functions: BTreeMap<CUfunction, Function>,
    pub graphs: BTreeMap<CUgraph, Vec<Node>>,
    /// Each node's graph, and its index there.
    pub nodes: BTreeMap<CUgraphNode, (CUgraph, usize)>,
    pub instances: BTreeMap<CUgraphExec, Instance>,
    pub captures: BTreeMap<CUgraph, Capture>,
    /// The capture mode of each thread that has set one.
    pub capture_modes: BTreeMap<usize, CUstreamCaptureMode>,
    pub graph_pools: BTreeMap<CUdevice, GraphPool>,

    /// Allocations and mappings, by address.
    pub regions: BTreeMap<usize, Region>,
    pub reservations: BTreeMap<usize, (usize, Pages)>,
    pub physical: BTreeMap<usize, Physical>,
    pub used_bytes: BTreeMap<i32, usize>,
    /// Addresses freed lately, kept from reuse so that a stale pointer is noticed.
    pub quarantine: VecDeque<Pages>,

    pub injection: Option<Injection>,
    pub failed_calls: Vec<&'static str>,
    pub calls: BTreeMap<&'static str, u64>,
    pub total_calls: u64,
    pub spinning_waits: u64,
    pub violations: Vec<String>,
    /// What was still alive when its context was destroyed, as the leak report lists it.
    pub abandoned: Vec<String>,
}

pub struct Random(pub fastrand::Rng);

impl Default for Random {
    fn default() -> Self {
        Self(fastrand::Rng::with_seed(0))
    }
}

impl State {
    pub fn new(seed: u64) -> Self {
        Self {
            random: Random(fastrand::Rng::with_seed(seed)),
            version: 13_000,
            device_count: 2,
            device_bytes: 8 << 30,
            patience_ms: 20_000,
            ..Self::default()
        }
    }

    /// A seeded number below `bound`.
    pub fn pick(&mut self, bound: usize) -> usize {
        self.random.0.usize(..bound)
    }

    pub fn record_violation(&mut self, call: &str, rule: &str) {
        let violation = format!("{call}: {rule}");
        if let Some(path) = std::env::var_os("INFERMEM_CUDASIM_VIOLATIONS")
            && let Ok(mut file) = std::fs::File::options().create(true).append(true).open(path)
        {
            // There is nobody to tell if this fails, and the list below still has it.
            let _ = file.write_all(format!("{violation}\n").as_bytes());
        }
        self.violations.push(violation);
    }
}
