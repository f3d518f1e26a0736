//! Which graph serves a step, and when one is captured or evicted.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use infermem_device::{BoxError, Buffer, Stream};
use infermem_pool::caching::{Arena, Footprint};

use super::check::{Reader, preserving, replay_checked};
use super::graph::{self, Graph};
use super::input::Inputs;
use super::pass::{Copier, Origin};
use super::{Error, Feed, GraphCacheBuilder, Output, Pass, Result};

/// The captured graphs of a forward pass that returns `T`, by a key `K` and a bucket of rows. The
/// [module page](super) has an example.
///
/// The key stands for whatever else decides the launches: the phase, an adapter, a bound on the
/// context length. On a device with no graphs, capturing does nothing and every step is eager.
pub struct GraphCache<K, T> {
    pub(super) stream: Stream,
    /// Rising. There are none on a device with no graphs.
    pub(super) buckets: Vec<usize>,
    pub(super) inputs: Inputs,
    pub(super) state: Vec<Buffer>,
    pub(super) num_warm_ups: usize,
    pub(super) max_graphs: usize,
    pub(super) is_strict: bool,
    pub(super) reader: Option<Reader<T>>,
    pub(super) copier: Option<Copier<T>>,
    pub(super) graphs: HashMap<(K, usize), Graph<T>>,
    /// Whether every graph has the memory that it needs beside the others' results.
    pub(super) are_all_mapped: bool,
    /// The clock for eviction.
    pub(super) num_uses: u64,
    pub(super) arena: Option<Arc<Arena>>,
    /// The graph whose output is in the arena now.
    pub(super) in_arena: Option<Arc<Footprint>>,
}

/// The device memory that graphs hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphMemory {
    /// The cache's arena, for the buffers of its allocator.
    pub arena_bytes: usize,
    /// What the driver holds for stream-ordered allocations in graphs: all those on the GPU, not
    /// only this cache's.
    pub driver_bytes: usize,
}

impl GraphMemory {
    /// The sum of its parts.
    pub fn total_bytes(&self) -> usize {
        self.arena_bytes + self.driver_bytes
    }
}

impl<K: Clone + Eq + Hash, T: Send + Sync + 'static> GraphCache<K, T> {
    /// Starts to describe a cache for the work on `stream`. A step is padded to the smallest of
    /// `buckets` that holds its rows, and runs eagerly if there is none.
    pub fn builder(
        stream: &Stream,
        buckets: impl IntoIterator<Item = usize>,
    ) -> GraphCacheBuilder<K, T> {
        GraphCacheBuilder::new(stream, buckets.into_iter().collect())
    }

    /// Captures `forward` for each bucket that `key` lacks, the largest first, and waits for the
    /// stream. After an error or a panic, the graphs made so far stay and everything still works.
    ///
    /// For each bucket, `forward` is [warmed up](GraphCacheBuilder::num_warm_ups) and captured, and the graph is
    /// launched once so that it has all its memory. If the driver holds memory for graphs, every
    /// graph of the cache is then launched again, since the new ones may have taken its pages. Every
    /// row is padding meanwhile. The inputs and the [state](GraphCacheBuilder::state) are then put
    /// back. Any other side effect stays.
    ///
    /// A graph keeps alive the result of `forward`, what it [hands over](Pass::keep), the inputs and
    /// state, the arena, other buffers that it gives to the stream's own operations, and every buffer
    /// that the [allocator](GraphCacheBuilder::allocator) had out when the capture began.
    ///
    /// # Safety
    ///
    /// [`run`](Self::run) repeats the device work of `forward` and none of its host code. So:
    ///
    /// - That work is sound for any rows that later steps give, and for padding.
    /// - All else that it uses by address stays in place until the graph has been evicted, cleared or
    ///   dropped and its launches are done: weights, the KV pool, modules, and the host memory that a
    ///   copy reads. candle frees the source of its uploads at once, unless its
    ///   `enable_cuda_graph_htod_cache` is held over this call, on a thread that outlives the graphs.
    ///   A [strict](GraphCacheBuilder::strict) cache refuses such copies.
    /// - Memory allocated in the capture is shared with other graphs. None of it leaves `forward`
    ///   except in its result or through [`Pass::keep`], and none is used past the life of an
    ///   [`Output`]. A workspace made on first use must be made in a warm-up.
    /// - What it allocates through the driver is freed in the same call, or when the result or a kept
    ///   value is dropped. It frees nothing older through the driver.
    /// - Pinned memory that it uses by address is not viewed while a replay is queued.
    /// - It leaves the capture running. No other thread gives work to the stream meanwhile.
    pub unsafe fn capture(
        &mut self,
        key: K,
        mut forward: impl FnMut(&mut Pass) -> Result<T, BoxError>,
    ) -> Result<()> {
        let mut missing = self.buckets.clone();
        // Mark the key's existing graphs as used. Otherwise capturing the missing ones might evict
        // them.
        missing.retain(|&bucket| {
            self.num_uses += 1;
            let graph = self.graphs.get_mut(&(key.clone(), bucket));
            graph.map(|graph| graph.last_use = self.num_uses).is_none()
        });
        // SAFETY: the caller upholds the contract of `capture` for `forward`.
        unsafe { self.capture_buckets(&key, &missing, &mut forward) }?;
        self.map_all_graphs()
    }

    /// Runs a step of `num_rows`, for which `feeds` has every input once. It replays the graph of
    /// `key` and the step's bucket, or calls `forward` if there is none.
    ///
    /// A replay does not wait for the stream, and allocates nothing once the stream's queues have
    /// grown. Bad feeds are refused before anything is written.
    pub fn run(
        &mut self,
        key: K,
        num_rows: usize,
        feeds: &[Feed<'_>],
        forward: impl FnOnce(&mut Pass) -> Result<T, BoxError>,
    ) -> Result<Output<'_, T>> {
        let id = self.bucket(num_rows).map(|bucket| (key, bucket));
        let id = id.filter(|id| self.graphs.contains_key(id));
        self.feed(feeds, num_rows, id.as_ref().map_or(num_rows, |id| id.1))?;
        self.execute(id, num_rows, forward)
    }

    /// Like [`run`](Self::run), but first captures the step's graph if it has a bucket and no graph.
    /// The step's rows are computed once. If the capture fails, they are not computed.
    ///
    /// # Safety
    ///
    /// As for [`capture`](Self::capture).
    pub unsafe fn capture_and_run(
        &mut self,
        key: K,
        num_rows: usize,
        feeds: &[Feed<'_>],
        mut forward: impl FnMut(&mut Pass) -> Result<T, BoxError>,
    ) -> Result<Output<'_, T>> {
        let id = self.bucket(num_rows).map(|bucket| (key, bucket));
        // Write the inputs first, since a feed may be an output that the capture overwrites.
        self.feed(feeds, num_rows, id.as_ref().map_or(num_rows, |id| id.1))?;
        if let Some((key, bucket)) = id.as_ref().filter(|id| !self.graphs.contains_key(id)) {
            // SAFETY: the caller upholds the contract of `capture` for `forward`.
            unsafe { self.capture_buckets(key, &[*bucket], &mut forward) }?;
        }
        self.execute(id, num_rows, forward)
    }

    /// What its graphs hold. Read it after the last [`capture`](Self::capture) and before sizing the
    /// KV pool: replays add nothing to it then. After [`capture_and_run`](Self::capture_and_run) they
    /// may, if a graph leaves an allocation of the driver [unfreed](GraphCacheBuilder::copy_results).
    ///
    /// The allocator's own cache is apart: trim it to drop what the warm-ups left.
    pub fn memory(&self) -> Result<GraphMemory> {
        let arena_bytes = self.arena.as_deref().map_or(0, Arena::reserved_bytes);
        Ok(GraphMemory { arena_bytes, driver_bytes: graph::driver_bytes(&self.stream)? })
    }

    /// How many graphs it holds.
    pub fn num_graphs(&self) -> usize {
        self.graphs.len()
    }

    /// Forgets every graph, as is needed when weights or the KV pool move. Launches in flight finish,
    /// and the arena stays for the next captures.
    pub fn clear(&mut self) {
        self.in_arena = None;
        self.graphs.clear();
    }

    fn bucket(&self, num_rows: usize) -> Option<usize> {
        self.buckets.get(self.buckets.partition_point(|&bucket| bucket < num_rows)).copied()
    }

    fn feed(&mut self, feeds: &[Feed<'_>], num_rows: usize, padded_rows: usize) -> Result<()> {
        let is_stale = |buffer: &Buffer| {
            !self.in_arena.as_ref().is_some_and(|footprint| footprint.owns(buffer))
                && self.arena.as_ref().is_some_and(|arena| arena.contains(buffer))
        };
        self.inputs.check(feeds, num_rows, is_stale)?;
        self.inputs.write(feeds, padded_rows)
    }

    fn execute(
        &mut self,
        id: Option<(K, usize)>,
        num_rows: usize,
        forward: impl FnOnce(&mut Pass) -> Result<T, BoxError>,
    ) -> Result<Output<'_, T>> {
        let Some(graph) = id.and_then(|id| self.graphs.get_mut(&id)) else {
            return Ok(Output(Origin::Eager(Pass::run(num_rows, forward)?)));
        };
        self.num_uses += 1;
        (graph.last_use, self.in_arena) = (self.num_uses, None);
        match &self.reader {
            None => graph.launch(&self.stream)?,
            Some(reader) => {
                let state = self.inputs.with_state(graph.num_rows, &self.state)?;
                let read = |output: &T| reader(output, num_rows).map_err(Error::Forward);
                replay_checked(graph, (&self.stream, &state), read, forward)?;
            }
        }
        self.in_arena.clone_from(&graph.kept.footprint);
        Ok(Output(Origin::Replay(&graph.kept.output)))
    }

    /// # Safety
    ///
    /// As for [`capture`](Self::capture). `buckets` are rising.
    unsafe fn capture_buckets(
        &mut self,
        key: &K,
        buckets: &[usize],
        forward: &mut impl FnMut(&mut Pass) -> Result<T, BoxError>,
    ) -> Result<()> {
        let Some(&largest) = buckets.last() else { return Ok(()) };
        let saved = self.inputs.with_state(largest, &self.state)?;
        let stream = self.stream.clone();
        self.in_arena = None;
        preserving(&stream, &saved, || {
            for &bucket in buckets.iter().rev() {
                let _span = tracing::debug_span!("capture", num_rows = bucket).entered();
                let mut forward = |pass: &mut Pass| {
                    let result = forward(pass)?;
                    match &self.copier {
                        Some(copy) => copy(&result),
                        None => Ok(result),
                    }
                };
                for _ in 0..self.num_warm_ups {
                    self.inputs.write_padding(bucket)?;
                    let _kept = Pass::run(bucket, &mut forward)?;
                    stream.synchronize()?;
                }
                self.inputs.write_padding(bucket)?;
                // This also lets go of evicted graphs, whose results must not be freed in a capture.
                stream.synchronize()?;
                let known = saved.clone();
                let with_inputs = |pass: &mut Pass| {
                    pass.keep(known);
                    forward(pass)
                };
                // SAFETY: the caller upholds the contract of `capture` for `forward`. This cache
                // launches all the graphs of its arena on this one stream.
                let graph = unsafe {
                    Graph::capture(
                        &stream,
                        self.arena.as_ref(),
                        bucket,
                        self.is_strict,
                        with_inputs,
                    )
                }?;
                stream.synchronize()?;
                self.insert((key.clone(), bucket), graph);
            }
            Ok(())
        })
    }

    /// Launches every graph on padding, so that the driver's pool has its final size.
    ///
    /// A graph's unfreed result may lie in pages that an earlier graph has mapped. The driver then
    /// remaps the earlier graph at its next launch, which can take more memory.
    fn map_all_graphs(&mut self) -> Result<()> {
        if !self.are_all_mapped && self.graphs.len() > 1 && graph::driver_bytes(&self.stream)? > 0 {
            let largest = self.graphs.values().map(|graph| graph.num_rows).max().unwrap_or(0);
            let saved = self.inputs.with_state(largest, &self.state)?;
            self.in_arena = None;
            preserving(&self.stream, &saved, || {
                for graph in self.graphs.values_mut() {
                    self.inputs.write_padding(graph.num_rows)?;
                    graph.launch(&self.stream)?;
                }
                Ok(self.stream.synchronize()?)
            })?;
        }
        self.are_all_mapped = true;
        Ok(())
    }

    fn insert(&mut self, id: (K, usize), mut graph: Graph<T>) {
        if self.graphs.len() >= self.max_graphs {
            let oldest = self.graphs.values().map(|graph| graph.last_use).min();
            self.graphs.retain(|_, graph| Some(graph.last_use) != oldest);
            tracing::debug!(max_graphs = self.max_graphs, "evicted the least recently used graph");
        }
        self.num_uses += 1;
        graph.last_use = self.num_uses;
        self.graphs.insert(id, graph);
        tracing::debug!(num_graphs = self.graphs.len(), "captured a graph");
        self.are_all_mapped = false;
    }
}

impl<K, T> fmt::Debug for GraphCache<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphCache")
            .field("buckets", &self.buckets)
            .field("num_graphs", &self.graphs.len())
            .finish_non_exhaustive()
    }
}
