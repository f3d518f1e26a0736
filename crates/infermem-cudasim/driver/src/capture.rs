//! Stream capture, and the calls that it forbids.

use std::collections::{BTreeMap, BTreeSet};

use crate::call::Call;
use crate::error::{
    CAPTURED_EVENT, ILLEGAL_STATE, Result, STREAM_CAPTURE_INVALIDATED, STREAM_CAPTURE_MERGE,
    failure, misuse, require,
};
use crate::lookup::base_name;
use crate::schedule::{Role, Work};
use crate::state::State;
use crate::types::*;

/// The calls that are "potentially unsafe" whatever their arguments. The header names only
/// allocation, so this errs on the strict side.
const UNSAFE_CALLS: &[&str] = &[
    "cuMemAlloc",
    "cuMemAllocManaged",
    "cuMemAllocPitch",
    "cuMemAllocHost",
    "cuMemHostAlloc",
    "cuMemHostRegister",
    "cuMemHostUnregister",
    "cuMemFree",
    "cuMemFreeHost",
    "cuModuleUnload",
    "cuGraphInstantiateWithFlags",
    "cuGraphExecDestroy",
    "cuDeviceGraphMemTrim",
];

/// An open capture. It is known by the handle of the graph that it builds.
pub struct Capture {
    pub context: CUcontext,
    origin: CUstream,
    thread: usize,
    mode: CUstreamCaptureMode,
    invalidated: bool,
    /// Each stream in the capture, with the nodes that its next work waits for.
    tails: BTreeMap<CUstream, BTreeSet<usize>>,
}

/// An event's record in a capture.
#[derive(Clone)]
pub struct CapturedRecord {
    graph: CUgraph,
    tail: BTreeSet<usize>,
}

impl State {
    pub fn capture_of(&self, stream: CUstream) -> Option<CUgraph> {
        let mut captures = self.captures.iter();
        captures.find(|(_, capture)| capture.tails.contains_key(&stream)).map(|(&graph, _)| graph)
    }

    pub fn invalidate(&mut self, graph: CUgraph) {
        if let Some(capture) = self.captures.get_mut(&graph) {
            capture.invalidated = true;
        }
    }

    /// Invalidates the chosen captures, and says whether there were any.
    fn invalidate_all(&mut self, chosen: impl Fn(&Self, &Capture) -> bool) -> bool {
        let found = self.captures.iter().filter(|(_, capture)| chosen(self, capture));
        let graphs: Vec<_> = found.map(|(&graph, _)| graph).collect();
        graphs.iter().for_each(|&graph| self.invalidate(graph));
        !graphs.is_empty()
    }

    /// Whether `stream` is a legacy stream that would have to take turns with a capture.
    fn blocks(&self, capture: &Capture, stream: CUstream) -> bool {
        let stream = &self.streams[&stream];
        let mut members = capture.tails.keys().filter_map(|member| self.streams.get(member));
        stream.role == Role::Legacy && members.any(|m| m.blocking && m.context == stream.context)
    }

    fn tail(&mut self, graph: CUgraph, stream: CUstream) -> &mut BTreeSet<usize> {
        let capture = self.captures.get_mut(&graph).expect("the capture is open");
        capture.tails.entry(stream).or_default()
    }

    pub fn capture_work(&mut self, graph: CUgraph, stream: CUstream, work: Work) {
        let after = std::mem::take(self.tail(graph, stream));
        let index = self.push_node(graph, after, work);
        self.tail(graph, stream).insert(index);
    }

    pub fn capture_record(&mut self, graph: CUgraph, stream: CUstream) -> CapturedRecord {
        CapturedRecord { graph, tail: self.tail(graph, stream).clone() }
    }
}

fn check_mode(mode: CUstreamCaptureMode) -> Result {
    require!(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE, "unknown capture mode {mode}");
    Ok(())
}

impl Call {
    /// Notes the capture that a stream is in, so that a mistake in this call invalidates it.
    pub fn join_capture_of(&mut self, stream: CUstream) -> Result {
        require!(
            !self.invalidate_all(|state, capture| state.blocks(capture, stream)),
            STREAM_CAPTURE_IMPLICIT,
            "the legacy stream is used while a blocking stream is capturing"
        );
        self.capture = self.capture_of(stream);
        self.check_capture_is_valid()
    }

    /// Whatever invalidated it has been reported already.
    fn check_capture_is_valid(&self) -> Result {
        let invalidated = self.capture.is_some_and(|graph| self.captures[&graph].invalidated);
        if invalidated { Err(failure(STREAM_CAPTURE_INVALIDATED)) } else { Ok(()) }
    }

    pub fn refuse_if_captured(&self) -> Result {
        require!(self.capture.is_none(), STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
        Ok(())
    }

    /// Refuses a potentially unsafe call, if the thread's mode and the open captures forbid it.
    pub fn refuse_if_unsafe(&mut self) -> Result {
        self.refuse_if_captured()?;
        let thread = self.thread;
        let mode =
            self.capture_modes.get(&thread).copied().unwrap_or(CU_STREAM_CAPTURE_MODE_GLOBAL);
        let forbids = |_: &State, capture: &Capture| {
            let modes = [mode, capture.mode];
            !modes.contains(&CU_STREAM_CAPTURE_MODE_RELAXED)
                && (capture.thread == thread || modes == [CU_STREAM_CAPTURE_MODE_GLOBAL; 2])
        };
        require!(
            !self.invalidate_all(forbids),
            STREAM_CAPTURE_UNSUPPORTED,
            "the mode of an open capture forbids this call"
        );
        Ok(())
    }

    pub fn refuse_if_always_unsafe(&mut self) -> Result {
        let applies = !self.captures.is_empty() && UNSAFE_CALLS.contains(&base_name(self.name));
        if applies { self.refuse_if_unsafe() } else { Ok(()) }
    }

    /// No mode allows waiting for a context that has a capture.
    pub fn refuse_if_capturing(&mut self, context: CUcontext) -> Result {
        let context = self.context(context)?;
        require!(
            !self.invalidate_all(|_, capture| capture.context == context),
            STREAM_CAPTURE_UNSUPPORTED,
            "a stream of the context is capturing"
        );
        Ok(())
    }

    pub fn exchange_capture_mode(&mut self, mode: CUstreamCaptureMode) -> Result<u32> {
        check_mode(mode)?;
        let thread = self.thread;
        Ok(self.capture_modes.insert(thread, mode).unwrap_or(CU_STREAM_CAPTURE_MODE_GLOBAL))
    }

    pub fn begin_capture(&mut self, stream: CUstream, mode: CUstreamCaptureMode) -> Result {
        let origin = self.stream_for_work(stream)?;
        check_mode(mode)?;
        let legacy = self.streams[&origin].role == Role::Legacy;
        require!(!legacy, STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
        require!(self.capture.is_none(), ILLEGAL_STATE, "the stream is capturing already");
        let (context, thread, graph) = (self.current()?, self.thread, self.create_graph(0)?);
        let tails = [(origin, BTreeSet::new())].into();
        let capture = Capture { context, origin, thread, mode, invalidated: false, tails };
        self.captures.insert(graph, capture);
        Ok(())
    }

    /// On the wrong stream or thread the capture stays open, for the right one to end.
    pub fn end_capture(&mut self, stream: CUstream) -> Result<CUgraph> {
        let stream = self.stream(stream)?;
        self.capture = self.capture_of(stream);
        let graph =
            self.capture.ok_or_else(|| misuse(ILLEGAL_STATE, "the stream is not capturing"))?;
        let capture = &self.captures[&graph];
        require!(capture.origin == stream, STREAM_CAPTURE_UNMATCHED, "it began on another stream");
        require!(
            capture.thread == self.thread || capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED,
            STREAM_CAPTURE_WRONG_THREAD,
            "it began on another thread"
        );
        let outcome = self.check_capture_is_valid().and_then(|()| self.check_joined(graph));
        self.captures.remove(&graph);
        outcome.map(|()| graph).inspect_err(|_| self.remove_graph(graph))
    }

    /// Every node must have a successor, or be one that the origin ends with.
    fn check_joined(&self, graph: CUgraph) -> Result {
        let (capture, nodes) = (&self.captures[&graph], &self.graphs[&graph]);
        let awaited =
            nodes.iter().flat_map(|node| &node.after).chain(&capture.tails[&capture.origin]);
        require!(
            awaited.collect::<BTreeSet<_>>().len() == nodes.len(),
            STREAM_CAPTURE_UNJOINED,
            "work on a forked stream was not joined"
        );
        Ok(())
    }

    /// The status, and the capture's id or 0. Asking invalidates nothing.
    pub fn capture_status(&mut self, stream: CUstream) -> Result<(CUstreamCaptureStatus, u64)> {
        let stream = self.stream(stream)?;
        if self.captures.values().any(|capture| self.blocks(capture, stream)) {
            return Err(failure(crate::error::STREAM_CAPTURE_IMPLICIT));
        }
        Ok(match self.capture_of(stream) {
            None => (CU_STREAM_CAPTURE_STATUS_NONE, 0),
            Some(graph) if self.captures[&graph].invalidated => {
                (CU_STREAM_CAPTURE_STATUS_INVALIDATED, graph as u64)
            }
            Some(graph) => (CU_STREAM_CAPTURE_STATUS_ACTIVE, graph as u64),
        })
    }

    /// Takes a stream that is being destroyed out of its capture.
    pub fn leave_capture(&mut self, stream: CUstream) {
        let Some(graph) = self.capture_of(stream) else { return };
        if self.captures[&graph].origin == stream {
            self.violate("the stream's capture has not ended");
            self.captures.remove(&graph);
            self.remove_graph(graph);
        } else if let Some(capture) = self.captures.get_mut(&graph) {
            capture.tails.remove(&stream);
        }
    }

    fn check_is_open(&self, record: &CapturedRecord) -> Result {
        let open = self.captures.contains_key(&record.graph);
        require!(open, INVALID_VALUE, "the event was last recorded in a capture that has ended");
        Ok(())
    }

    /// Forks the capture to `stream`, or joins two of its branches.
    pub fn wait_for_captured(&mut self, stream: CUstream, record: CapturedRecord) -> Result {
        self.check_is_open(&record)?;
        if self.capture.is_some_and(|own| own != record.graph) {
            self.invalidate(record.graph);
            return Err(misuse(STREAM_CAPTURE_MERGE, "the event is in another capture"));
        }
        self.capture = Some(record.graph);
        self.check_capture_is_valid()?;
        let legacy = self.streams[&stream].role == Role::Legacy;
        require!(!legacy, STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture");
        self.tail(record.graph, stream).extend(record.tail);
        Ok(())
    }

    /// Refuses to poll or wait for a captured record.
    pub fn refuse_captured_event(&mut self, record: &CapturedRecord) -> Result {
        self.check_is_open(record)?;
        self.invalidate(record.graph);
        Err(misuse(CAPTURED_EVENT, "the event was last recorded in an open capture"))
    }
}
