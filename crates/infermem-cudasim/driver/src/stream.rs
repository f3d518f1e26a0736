//! Stream and event handles.

use crate::call::{Call, is_per_thread};
use crate::error::{INVALID_HANDLE, NOT_READY, Result, failure, misuse, require};
use crate::schedule::{Role, Stream, SyncPoint, Work};
use crate::state::{Event, new_handle};
use crate::types::*;

impl Call {
    /// The key of a live stream. The default streams belong to the current context.
    pub fn stream(&mut self, handle: CUstream) -> Result<CUstream> {
        let role = match handle {
            0 if is_per_thread(self.name) => Role::PerThread(self.thread),
            CU_STREAM_PER_THREAD => Role::PerThread(self.thread),
            0 | CU_STREAM_LEGACY => Role::Legacy,
            _ => return self.created_stream(handle).map(|_| handle),
        };
        let context = self.current()?;
        let known = self.streams.iter().find(|(_, s)| s.context == context && s.role == role);
        let key = known.map_or_else(new_handle, |(&key, _)| key);
        self.streams.entry(key).or_insert_with(|| Stream::new(context, role, true));
        Ok(key)
    }

    fn created_stream(&mut self, handle: CUstream) -> Result<&mut Stream> {
        let stream = self.streams.get_mut(&handle).filter(|stream| stream.role == Role::Created);
        stream.ok_or_else(|| misuse(INVALID_HANDLE, format!("{handle:#x} is not a live stream")))
    }

    /// A stream that is about to be given work, so its context must be current.
    pub fn stream_for_work(&mut self, handle: CUstream) -> Result<CUstream> {
        let stream = self.stream(handle)?;
        let (current, owner) = (self.current()?, self.streams[&stream].context);
        require!(
            current == owner,
            INVALID_CONTEXT,
            "the stream's context is {owner:#x}, but {current:#x} is current"
        );
        self.join_capture_of(stream)?;
        Ok(stream)
    }

    pub fn stream_context(&mut self, handle: CUstream) -> Result<CUcontext> {
        let stream = self.stream(handle)?;
        Ok(self.streams[&stream].context)
    }

    pub fn create_stream(&mut self, flags: u32) -> Result<CUstream> {
        let context = self.current()?;
        require!(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE, "unknown flags {flags:#x}");
        let handle = new_handle();
        self.streams.insert(handle, Stream::new(context, Role::Created, flags == 0));
        Ok(handle)
    }

    pub fn destroy_stream(&mut self, handle: CUstream) -> Result {
        self.created_stream(handle)?;
        self.leave_capture(handle);
        let stream = self.created_stream(handle)?;
        stream.role = Role::Destroyed;
        if stream.queue.is_empty() {
            self.streams.remove(&handle);
        }
        Ok(())
    }

    /// What waiting for a stream waits for. The legacy one covers every blocking stream.
    fn stream_end(&mut self, handle: CUstream) -> Result<Vec<SyncPoint>> {
        let stream = self.stream(handle)?;
        self.join_capture_of(stream)?;
        self.refuse_if_unsafe()?;
        let mut points = self.ahead_of(stream);
        if self.streams[&stream].role != Role::Legacy {
            points.retain(|point| point.stream == stream);
        }
        Ok(points)
    }

    pub fn query_stream(&mut self, handle: CUstream) -> Result {
        let points = self.stream_end(handle)?;
        if self.poll(&points) { Ok(()) } else { Err(failure(NOT_READY)) }
    }

    pub fn synchronize_stream(&mut self, handle: CUstream) -> Result {
        let points = self.stream_end(handle)?;
        let context = self.stream_context(handle)?;
        let sleeps = self.contexts[&context].sleeps;
        self.synchronize(&points, sleeps)
    }

    pub fn wait_for_event(&mut self, stream: CUstream, event: CUevent, flags: u32) -> Result {
        let stream = self.stream_for_work(stream)?;
        require!(flags == 0, INVALID_VALUE, "flags {flags:#x} are not simulated");
        if let Some(record) = self.event(event)?.captured.clone() {
            return self.wait_for_captured(stream, record);
        }
        let point = self.event(event)?.point;
        if self.capture.is_some() {
            require!(
                point.is_none(),
                STREAM_CAPTURE_ISOLATION,
                "the event was recorded outside the capture"
            );
            return Ok(());
        }
        self.enqueue(stream, Work::Nothing, point).map(drop)
    }

    fn event(&mut self, handle: CUevent) -> Result<&mut Event> {
        let event = self.events.get_mut(&handle);
        event.ok_or_else(|| misuse(INVALID_HANDLE, format!("{handle:#x} is not a live event")))
    }

    pub fn create_event(&mut self, flags: u32) -> Result<CUevent> {
        let context = self.current()?;
        let known = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING;
        require!(flags & !known == 0, INVALID_VALUE, "flags {flags:#x} are not simulated");
        let (handle, sleeps) = (new_handle(), flags & CU_EVENT_BLOCKING_SYNC != 0);
        self.events.insert(handle, Event { context, point: None, captured: None, sleeps });
        Ok(handle)
    }

    pub fn destroy_event(&mut self, handle: CUevent) -> Result {
        self.event(handle)?;
        self.events.remove(&handle);
        Ok(())
    }

    pub fn record_event(&mut self, event: CUevent, stream: CUstream) -> Result {
        let stream = self.stream_for_work(stream)?;
        let same = self.event(event)?.context == self.streams[&stream].context;
        require!(same, INVALID_HANDLE, "the event and the stream belong to different contexts");
        let record = match self.capture {
            Some(graph) => (None, Some(self.capture_record(graph, stream))),
            None => (Some(self.enqueue(stream, Work::Nothing, None)?), None),
        };
        let event = self.event(event)?;
        (event.point, event.captured) = record;
        Ok(())
    }

    /// What waiting for an event waits for.
    fn event_end(&mut self, handle: CUevent) -> Result<Option<SyncPoint>> {
        if let Some(record) = self.event(handle)?.captured.clone() {
            self.refuse_captured_event(&record)?;
        }
        self.refuse_if_unsafe()?;
        Ok(self.event(handle)?.point)
    }

    pub fn query_event(&mut self, handle: CUevent) -> Result {
        let point = self.event_end(handle)?;
        if self.poll(point.as_slice()) { Ok(()) } else { Err(failure(NOT_READY)) }
    }

    pub fn synchronize_event(&mut self, handle: CUevent) -> Result {
        let point = self.event_end(handle)?;
        let sleeps = self.event(handle)?.sleeps;
        self.synchronize(point.as_slice(), sleeps)
    }
}
