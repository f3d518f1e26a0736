//! Executable graphs.
//!
//! A launch queues a copy of every node on its stream, in a seeded order that respects the edges.
//! So nothing that happens to the instance afterwards can change the launch.

use crate::call::Call;
use crate::error::{INVALID_VALUE, Result, failure, misuse, require};
use crate::graph::Node;
use crate::schedule::{SyncPoint, Work};
use crate::state::new_handle;
use crate::transfer::Source;
use crate::types::*;

pub struct Instance {
    pub context: CUcontext,
    source: CUgraph,
    pub nodes: Vec<Node>,
    frees_on_launch: bool,
    /// The end of its latest launch or upload.
    latest: Option<SyncPoint>,
}

impl Call {
    pub fn instantiate(&mut self, source: CUgraph, flags: u64) -> Result<CUgraphExec> {
        let context = self.current()?;
        let nodes = self.graph(source)?.to_vec();
        let known = CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
            | CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
        require!(flags & !known == 0, INVALID_VALUE, "flags {flags:#x} are not simulated");
        let has_memory_nodes =
            nodes.iter().any(|node| matches!(node.work, Work::Allocate { .. } | Work::Free { .. }));
        require!(
            !has_memory_nodes || self.instances.values().all(|other| other.source != source),
            INVALID_VALUE,
            "a graph with memory nodes has one instance at a time"
        );
        let frees_on_launch = flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH != 0;
        let instance = Instance { context, source, nodes, frees_on_launch, latest: None };
        let handle = new_handle();
        self.instances.insert(handle, instance);
        Ok(handle)
    }

    fn instance(&mut self, handle: CUgraphExec) -> Result<&mut Instance> {
        let instance = self.instances.get_mut(&handle);
        instance.ok_or_else(|| misuse(INVALID_VALUE, format!("{handle:#x} is not a live instance")))
    }

    pub fn destroy_instance(&mut self, handle: CUgraphExec) -> Result {
        self.instance(handle)?;
        self.instances.remove(&handle);
        self.sweep_graph_memory();
        Ok(())
    }

    pub fn update_node(&mut self, handle: CUgraphExec, node: CUgraphNode, work: Work) -> Result {
        let (graph, index) = self.node(node)?;
        let instance = self.instance(handle)?;
        require!(
            instance.source == graph && index < instance.nodes.len(),
            INVALID_VALUE,
            "{node:#x} is not one of the nodes that were instantiated"
        );
        let old = &mut instance.nodes[index].work;
        require!(old.node_type() == work.node_type(), INVALID_VALUE, "the node has another type");
        match (&*old, &work) {
            (Work::Kernel(old), Work::Kernel(new)) => {
                require!(
                    old.context == new.context,
                    INVALID_VALUE,
                    "the function's context changed"
                );
            }
            // Trying is the only way to learn whether the driver takes such an update.
            (Work::Transfers(old), Work::Transfers(new)) if !old[0].can_become(&new[0]) => {
                return Err(failure(INVALID_VALUE));
            }
            _ => {}
        }
        *old = work;
        instance.nodes[index].pageable_source = old.read_pageable_source();
        Ok(())
    }

    /// The stream for a launch or an upload.
    fn stream_for_instance(&mut self, handle: CUgraphExec, stream: CUstream) -> Result<CUstream> {
        let stream = self.stream_for_work(stream)?;
        self.refuse_if_captured()?;
        let same = self.instance(handle)?.context == self.streams[&stream].context;
        require!(same, INVALID_VALUE, "the instance and the stream belong to different contexts");
        Ok(stream)
    }

    /// Queues work behind the instance's earlier launches, whatever their streams.
    fn take_turn(&mut self, handle: CUgraphExec, stream: CUstream, works: Vec<Work>) -> Result {
        let earlier = self.instance(handle)?.latest;
        let mut latest = self.enqueue(stream, Work::Nothing, earlier)?;
        for work in works {
            latest = self.enqueue(stream, work, None)?;
        }
        self.instance(handle)?.latest = Some(latest);
        Ok(())
    }

    pub fn upload_instance(&mut self, handle: CUgraphExec, stream: CUstream) -> Result {
        let stream = self.stream_for_instance(handle, stream)?;
        let nodes = self.instances[&handle].nodes.clone();
        self.back_graph_memory(&nodes)?;
        self.take_turn(handle, stream, Vec::new())
    }

    pub fn launch_instance(&mut self, handle: CUgraphExec, stream: CUstream) -> Result {
        let stream = self.stream_for_instance(handle, stream)?;
        let nodes = self.instances[&handle].nodes.clone();
        if nodes.iter().any(|node| matches!(node.work, Work::Host(_))) {
            self.watch_host_functions()?;
        }
        let mut works = self.book_graph_memory(&nodes, self.instances[&handle].frees_on_launch)?;
        for index in self.order(&nodes) {
            let mut work = self.check_pageable_source(&nodes[index]);
            if let Work::Transfers(transfers) = &mut work {
                self.follow_mappings(&mut transfers[0], self.device_of(0)?);
            }
            works.push(work);
        }
        self.take_turn(handle, stream, works)
    }

    /// Gives a node's work, and reports a copy whose pageable source has changed.
    ///
    /// A node holds only the address, so the real driver copies whatever is there by now. Freeing
    /// cannot be seen from here, but a heap soon writes over what it gets back. So a change counts
    /// as a free, and a program that means to change a source must pin it.
    fn check_pageable_source(&mut self, node: &Node) -> Work {
        let mut work = node.work.clone();
        // If the source is no longer mapped, that is reported when the copy runs.
        if let Some(now) = work.read_pageable_source()
            && node.pageable_source.as_ref() != Some(&now)
            && let Work::Transfers(transfers) = &mut work
        {
            let bytes = now.len();
            self.violate(&format!("copies {bytes} pageable bytes that were freed or changed"));
            transfers[0].from = Source::Staged(now.to_vec());
        }
        work
    }

    /// A seeded order of the nodes. An even choice among the ready ones would hardly ever let a
    /// long chain overtake a single node, so some launches go depth first, or newest first.
    fn order(&mut self, nodes: &[Node]) -> Vec<usize> {
        let mut waiting: Vec<_> = nodes.iter().map(|node| node.after.len()).collect();
        let mut dependents = vec![Vec::new(); nodes.len()];
        for (index, node) in nodes.iter().enumerate() {
            node.after.iter().for_each(|&earlier| dependents[earlier].push(index));
        }
        let mut ready: Vec<_> = (0..nodes.len()).filter(|&index| waiting[index] == 0).collect();
        self.random.0.shuffle(&mut ready);
        let (style, mut order) = (self.pick(4), Vec::new());
        while !ready.is_empty() {
            let place = match style {
                0 => ready.len() - 1,
                1 => (0..ready.len()).max_by_key(|&place| ready[place]).unwrap_or(0),
                _ => self.pick(ready.len()),
            };
            let index = ready.swap_remove(place);
            order.push(index);
            self.random.0.shuffle(&mut dependents[index]);
            for &dependent in &dependents[index] {
                waiting[dependent] -= 1;
                ready.extend((waiting[dependent] == 0).then_some(dependent));
            }
        }
        order
    }
}
