//! What the executor asks of a device.

use infermem_device::{Buffer, Result};

use crate::Launch;
use crate::update::Value;

/// Creates, updates and launches graphs.
///
/// The executor has checked every launch that it passes here: kinds, sizes, aliasing and
/// [`check_buffer`](Self::check_buffer).
pub trait GraphBackend {
    /// What a launch runs.
    type Kernel;
    /// A graph that is ready to launch.
    type Instance;

    /// Captures a run of launches, never empty, as the nodes of one graph. The first of them has
    /// the index `first_launch` in the recorded list.
    fn create_graph(
        &mut self,
        first_launch: usize,
        launches: &[Launch<Self::Kernel>],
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

    /// Launches a graph once.
    fn exec_instance(&mut self, instance: &mut Self::Instance) -> Result<()>;

    /// Refuses a buffer that this back end's kernels cannot use, before anything has changed.
    fn check_buffer(&self, _buffer: &Buffer) -> Result<()> {
        Ok(())
    }
}

/// The parts of one launch that have been updated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    positions: u64,
    dims: bool,
}

impl Changes {
    /// The positions of the updated arguments, in rising order.
    #[inline]
    pub fn positions(self) -> impl Iterator<Item = usize> {
        let mut left = self.positions;
        std::iter::from_fn(move || {
            let position = (left != 0).then(|| left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some(position)
        })
    }

    /// Whether the launch dimensions were updated.
    #[inline]
    pub fn has_dims(self) -> bool {
        self.dims
    }

    #[inline]
    pub(crate) fn add(&mut self, value: &Value) {
        match value {
            Value::Scalar { position, .. } | Value::Buffer { position, .. } => {
                self.positions |= 1 << position;
            }
            Value::Dims(_) => self.dims = true,
        }
    }
}
