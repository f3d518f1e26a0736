//! The allocator's side of an open arena.

use std::sync::{Arc, Mutex};

use infermem_device::{Buffer, Stream};

use super::State;
use crate::caching::arena::Route;
use crate::caching::heap::Heap;
use crate::caching::{Error, Result};

impl State {
    pub(in crate::caching) fn new_heap(&self) -> Result<Heap> {
        Ok(self.heap.sibling()?)
    }

    /// Serves `stream`, which is idle, from `heap`.
    pub(in crate::caching) fn open_route(
        &mut self,
        stream: &Stream,
        heap: &Arc<Mutex<Heap>>,
    ) -> Result<()> {
        if self.routes.iter().any(|route| route.stream == *stream || Arc::ptr_eq(&route.heap, heap))
        {
            return Err(Error::AlreadyOpen);
        }
        // Raw work does not say which buffers it uses. A block that only older graphs hold is out
        // of its reach, and holding that block would pass it from graph to graph for ever.
        let reachable = self.live.iter_mut().filter(|(_, block)| block.has_buffer);
        let guards = reachable.map(|(slot, block)| block.hold_for_graph(slot, &self.drop_queue));
        self.routes.push(Route::new(stream, heap, guards.collect()));
        self.order.forget(stream);
        Ok(())
    }

    pub(in crate::caching) fn close_route(&mut self, stream: &Stream) -> Option<Route> {
        self.route_of(stream).map(|index| self.routes.swap_remove(index))
    }

    pub(super) fn route_of(&self, stream: &Stream) -> Option<usize> {
        self.routes.iter().position(|route| route.stream == *stream)
    }

    pub(super) fn place_in_arena(
        &mut self,
        index: usize,
        len_bytes: usize,
        label: &str,
    ) -> Result<Buffer> {
        match self.routes[index].place(len_bytes, label) {
            Err(Error::OutOfMemory { .. }) if self.trim()? > 0 => {
                self.routes[index].place(len_bytes, label)
            }
            outcome => outcome,
        }
    }
}
