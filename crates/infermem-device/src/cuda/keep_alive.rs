//! What queued work and graphs keep alive.

use std::sync::Arc;

use crate::Buffer;

/// Something that the GPU may still use. A buffer has its own variant to save a heap allocation.
pub(super) enum KeepAlive {
    Buffer { _keep_alive: Buffer },
    Other { _keep_alive: Arc<dyn Send + Sync> },
}

impl From<Buffer> for KeepAlive {
    fn from(buffer: Buffer) -> Self {
        Self::Buffer { _keep_alive: buffer }
    }
}

impl KeepAlive {
    pub(super) fn other(value: impl Send + Sync + 'static) -> Self {
        Self::Other { _keep_alive: Arc::new(value) }
    }
}

/// The allocations of a graph that the host can view, each with its number of readers and of
/// writers. Every launch announces them as a transfer.
#[derive(Default)]
pub(super) struct MappableBuffers(Vec<(Buffer, [usize; 2])>);

impl MappableBuffers {
    pub(super) fn add(&mut self, buffer: &Buffer, writes: bool) {
        if buffer.is_mappable() {
            let place = self.find(buffer).unwrap_or_else(|| {
                self.0.push((buffer.clone(), [0; 2]));
                self.0.len() - 1
            });
            self.0[place].1[usize::from(writes)] += 1;
        }
    }

    /// Undoes one `add`.
    pub(super) fn remove(&mut self, buffer: &Buffer, writes: bool) {
        if buffer.is_mappable()
            && let Some(place) = self.find(buffer)
        {
            self.0[place].1[usize::from(writes)] -= 1;
            if self.0[place].1 == [0; 2] {
                self.0.swap_remove(place);
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Buffer, bool)> + Clone {
        self.0.iter().map(|(buffer, [_, num_writes])| (buffer, *num_writes > 0))
    }

    fn find(&self, buffer: &Buffer) -> Option<usize> {
        self.0.iter().position(|(known, _)| known.shares_allocation(buffer))
    }
}
