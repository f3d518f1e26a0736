//! One graph's launches, laid out flat for replay.
//!
//! Kernels that stream weights push everything else out of the CPU's caches, so a replay costs a
//! miss for each cache line that it reads. It therefore reads a few dense arrays in order, and never
//! the launches themselves.

use std::hint::black_box;

use infermem_device::{BoxError, HostTask, Result, ViewPlan};

use super::args::Slot;
use crate::{Arg, Args, Dims, HostKernel, Launch};

/// How many launches are brought into the cache together.
const WARM_LAUNCHES: usize = 16;

#[derive(Debug)]
pub(super) enum Edit {
    Arg(usize, Arg),
    Dims(Dims),
}

#[derive(Clone, Debug)]
struct Node {
    kernel: HostKernel,
    dims: Dims,
    first_slot: u32,
    num_slots: u32,
}

#[derive(Clone, Debug)]
pub(super) struct Graph {
    first_launch: usize,
    nodes: Vec<Node>,
    slots: Vec<Slot>,
    /// Beside `slots`. Only the buffers are kept up to date.
    args: Vec<Arg>,
    /// Empty from when a buffer changes until [`plan`](Self::plan) is called.
    views: ViewPlan,
}

impl Node {
    fn slots(&self) -> std::ops::Range<usize> {
        self.first_slot as usize..self.first_slot as usize + self.num_slots as usize
    }
}

impl Graph {
    pub(super) fn new(first_launch: usize, launches: &[Launch]) -> Result<Self> {
        let (mut nodes, mut slots, mut args) = (Vec::new(), Vec::new(), Vec::new());
        for launch in launches {
            let (first_slot, num_slots) = (slots.len() as u32, launch.args.len() as u32);
            nodes.push(Node {
                kernel: HostKernel::doing(launch.work()),
                dims: launch.dims,
                first_slot,
                num_slots,
            });
            let mut num_views = 0;
            slots.extend(launch.args.iter().map(|arg| match arg {
                Arg::Scalar(scalar) => Slot::Scalar(*scalar),
                _ => {
                    num_views += 1;
                    Slot::View(num_views - 1)
                }
            }));
            args.extend_from_slice(&launch.args);
        }
        let mut graph = Self { first_launch, nodes, slots, args, views: ViewPlan::new() };
        graph.plan()?;
        Ok(graph)
    }

    pub(super) fn edit(&mut self, node: usize, edit: Edit) {
        let node = &mut self.nodes[node];
        match edit {
            Edit::Arg(position, Arg::Scalar(scalar)) => {
                self.slots[node.slots()][position] = Slot::Scalar(scalar)
            }
            Edit::Arg(position, buffer) => {
                self.args[node.slots()][position] = buffer;
                self.views.clear();
            }
            Edit::Dims(dims) => node.dims = dims,
        }
    }

    /// Reads the next launches in one go, so that their cache misses overlap.
    fn warm(&self, first: usize) {
        let nodes = &self.nodes[first..self.nodes.len().min(first + WARM_LAUNCHES)];
        let num_slots: u32 = nodes.iter().map(|node| node.num_slots).sum();
        let slots = self.slots[nodes[0].slots().start..].iter().take(num_slots as usize);
        black_box(slots.step_by(4).filter(|slot| matches!(slot, Slot::View(_))).count());
    }

    /// Works out the views again, if a buffer has changed.
    pub(super) fn plan(&mut self) -> Result<()> {
        if !self.views.is_empty() {
            return Ok(());
        }
        let push = |node: &Node| {
            self.views.push(self.args[node.slots()].iter().filter_map(Arg::as_buffer))
        };
        self.nodes.iter().try_for_each(push).inspect_err(|_| self.views.clear())
    }
}

impl HostTask for Graph {
    fn run(&self) -> Result<(), BoxError> {
        Ok(self.views.for_each(|index, views| {
            if index.is_multiple_of(WARM_LAUNCHES) {
                self.warm(index);
            }
            let node = &self.nodes[index];
            let args = Args::new(&self.slots[node.slots()], node.dims, views);
            node.kernel.run(self.first_launch + index, &args)
        })??)
    }
}
