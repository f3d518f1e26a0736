//! The cache's settings.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use infermem_device::{BoxError, Buffer, Stream};
use infermem_pool::caching::{self, CachingAllocator};

use super::check::Reader;
use super::input::{Inputs, Layout};
use super::pass::Copier;
use super::{Error, GraphCache, Input, Result, graph};

const DEFAULT_MAX_GRAPHS: usize = 128;

/// The settings of a [`GraphCache`].
#[must_use]
pub struct GraphCacheBuilder<K, T> {
    stream: Stream,
    buckets: Vec<usize>,
    allocator: Option<CachingAllocator>,
    layouts: Vec<Arc<Layout>>,
    state: Vec<Buffer>,
    num_warm_ups: usize,
    max_graphs: usize,
    is_strict: bool,
    reader: Option<Reader<T>>,
    copier: Option<Copier<T>>,
    key: PhantomData<fn(K)>,
}

impl<K, T> GraphCacheBuilder<K, T> {
    pub(super) fn new(stream: &Stream, mut buckets: Vec<usize>) -> Self {
        buckets.sort_unstable();
        buckets.dedup();
        Self {
            stream: stream.clone(),
            max_graphs: DEFAULT_MAX_GRAPHS.max(buckets.len()),
            buckets,
            allocator: None,
            layouts: Vec::new(),
            state: Vec::new(),
            num_warm_ups: 1,
            is_strict: false,
            reader: None,
            copier: None,
            key: PhantomData,
        }
    }

    /// The allocator that the forward pass uses. In a capture its buffers come from one arena, which
    /// all graphs share. Any other allocator refuses the stream meanwhile.
    pub fn allocator(self, allocator: &CachingAllocator) -> Self {
        Self { allocator: Some(allocator.clone()), ..self }
    }

    /// Adds an input, which every step must then give.
    pub fn input<E>(mut self, input: &Input<E>) -> Self {
        self.layouts.push(Arc::clone(&input.layout));
        self
    }

    /// Adds a buffer that the forward pass changes even for padding rows, or changes again when it is
    /// repeated: a random generator's counter, or recurrent state. It is saved on the host and put
    /// back around each capture, and around the eager run of checking mode, which also compares it.
    pub fn state(mut self, buffer: &Buffer) -> Self {
        self.state.push(buffer.clone());
        self
    }

    /// Ends each graph by copying its result into memory that was made beforehand. `copy` queues
    /// that copy and returns the copied part, which becomes the step's output. The original is
    /// dropped inside the graph.
    ///
    /// Use it when results are allocated through the driver, as candle's and cudarc's are. Otherwise
    /// each graph holds pages of its own for its result, and the driver remaps the other graphs
    /// around them. `copy` is part of the forward pass in warm-ups and captures. An eager step does
    /// not call it, so the memory need only hold the largest bucket.
    pub fn copy_results(
        self,
        copy: impl Fn(&T) -> Result<T, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { copier: Some(Box::new(copy)), ..self }
    }

    /// Refuses a graph, before it ever runs, if it copies from or to pageable host memory
    /// ([`Error::PageableCopy`]) or leaves an allocation of the driver unfreed ([`Error::Unfreed`]).
    ///
    /// Use it for code that you do not control, such as candle's: nothing can tell whether the
    /// source of a copy is still alive. Without it, such a copy is only logged as a warning.
    pub fn strict(self) -> Self {
        Self { is_strict: true, ..self }
    }

    /// How often the forward pass runs eagerly before each capture, to load kernels and make
    /// workspaces. Every row is padding then. The default is once.
    pub fn num_warm_ups(self, num_warm_ups: usize) -> Self {
        Self { num_warm_ups, ..self }
    }

    /// The most graphs that it holds, over all keys and buckets. A capture past that evicts the one
    /// used longest ago. The default is 128, or the number of buckets if that is more.
    pub fn max_graphs(self, max_graphs: usize) -> Self {
        Self { max_graphs, ..self }
    }

    /// Runs the forward pass before each replay, and fails with [`Error::Mismatch`] unless the output,
    /// the inputs and the [state](Self::state) end up the same, bit for bit. This is slow.
    ///
    /// `read` is given an output and the step's number of rows, and returns the bytes to compare. If
    /// the pass writes its output to an older buffer, make that state, or the replay finds it written.
    pub fn checking(
        self,
        read: impl Fn(&T, usize) -> Result<Vec<u8>, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { reader: Some(Box::new(read)), ..self }
    }

    /// Makes the cache, which has no graphs yet.
    pub fn build(self) -> Result<GraphCache<K, T>> {
        let Self { stream, buckets, state, num_warm_ups, max_graphs, reader, copier, .. } = self;
        if buckets.contains(&0) {
            return Err(Error::EmptyBucket);
        }
        if max_graphs < buckets.len() {
            return Err(Error::TooFewGraphs { max_graphs, num_buckets: buckets.len() });
        }
        let inputs = Inputs::new(&stream, self.layouts, buckets.last().copied().unwrap_or(0))?;
        state.iter().try_for_each(|buffer| stream.check_buffer(buffer))?;
        if self.allocator.as_ref().is_some_and(|allocator| allocator.device() != stream.device()) {
            return Err(caching::Error::ForeignStream.into());
        }
        let buckets = if graph::is_supported(&stream) { buckets } else { Vec::new() };
        let allocator = self.allocator.filter(|_| !buckets.is_empty());
        Ok(GraphCache {
            arena: allocator.map(|allocator| allocator.arena()).transpose()?.map(Arc::new),
            stream,
            buckets,
            inputs,
            state,
            num_warm_ups,
            max_graphs,
            is_strict: self.is_strict,
            reader,
            copier,
            graphs: HashMap::new(),
            are_all_mapped: true,
            num_uses: 0,
            in_arena: None,
        })
    }
}

impl<K, T> fmt::Debug for GraphCacheBuilder<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphCacheBuilder").field("buckets", &self.buckets).finish_non_exhaustive()
    }
}
