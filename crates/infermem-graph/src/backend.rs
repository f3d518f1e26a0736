//! What the executor asks of a device.

use infermem_device::{Buffer, Error, Result, Stream};

use crate::edges::ones;
use crate::update::Value;
use crate::{Edges, Launch, Work};

/// Creates, updates and launches graphs.
///
/// The executor has checked every launch that it passes here: kinds, sizes, aliasing and the
/// `check_` methods below. Graphs and eager launches run one after another, in the order of the
/// calls.
pub trait GraphBackend {
    /// What a launch runs.
    type Kernel;
    /// A graph that is ready to launch.
    type Instance;

    /// Captures a run of launches, never empty, as the nodes of one graph. The first of them has
    /// the index `first_launch` in the recorded list. Nodes may run in any order that keeps `edges`.
    fn create_graph(
        &mut self,
        first_launch: usize,
        launches: &[Launch<Self::Kernel>],
        edges: &Edges,
    ) -> Result<Self::Instance>;

    /// Gives a node the parts of `launch` that `changes` names. Launches of the instance that were
    /// made earlier keep the old values, and keep the old buffers alive.
    fn update_node(
        &mut self,
        instance: &mut Self::Instance,
        node: usize,
        launch: &Launch<Self::Kernel>,
        changes: Changes,
    ) -> Result<()>;

    /// Whether a new graph could take the `launch` that [`update_node`](Self::update_node) has just
    /// refused. If so, the executor creates that graph again, with the same edges.
    fn needs_new_graph(&self, _launch: &Launch<Self::Kernel>, _refusal: &Error) -> bool {
        false
    }

    /// Launches a graph once.
    fn exec_instance(&mut self, instance: &mut Self::Instance) -> Result<()>;

    /// Runs one launch outside any graph. It has the index `index` in the recorded list.
    fn exec_launch(&mut self, index: usize, launch: &Launch<Self::Kernel>) -> Result<()>;

    /// Whether a launch can be a node. If not, it runs eagerly between graphs, and no node can be
    /// updated to it.
    fn can_capture(&self, _launch: &Launch<Self::Kernel>) -> bool {
        true
    }

    /// The stream that it launches on. Intermediates and the checking mode need one.
    fn stream(&self) -> Option<&Stream> {
        None
    }

    /// Refuses a launch that this back end cannot run, when it is recorded or its dimensions change.
    fn check_launch(&self, _launch: &Launch<Self::Kernel>) -> Result<()> {
        Ok(())
    }

    /// Refuses a buffer that this back end's kernels cannot use, before anything has changed.
    fn check_buffer(&self, _buffer: &Buffer) -> Result<()> {
        Ok(())
    }

    /// Refuses to give a node the buffer `new` in place of `old`, before anything has changed.
    fn check_rebinding(&self, _: &Work<Self::Kernel>, _old: &Buffer, _new: &Buffer) -> Result<()> {
        Ok(())
    }
}

/// The parts of one launch whose values have changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    positions: u64,
    dims: bool,
}

impl Changes {
    /// The positions of the updated arguments, in rising order.
    #[inline]
    pub fn positions(self) -> impl Iterator<Item = usize> {
        ones(self.positions)
    }

    /// Whether the launch dimensions were updated.
    #[inline]
    pub fn has_dims(self) -> bool {
        self.dims
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// Adds the part that `value` is for, and says whether it is new.
    #[inline]
    pub(crate) fn add(&mut self, value: &Value) -> bool {
        let before = *self;
        match value.position() {
            Some(position) => self.positions |= 1 << position,
            None => self.dims = true,
        }
        *self != before
    }
}
