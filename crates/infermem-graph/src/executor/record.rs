//! The launches as they stand, always valid, and the changes that the back end has yet to hear.

use infermem_device::Access::{Read, Write};
use infermem_device::Error::Unsupported;

use crate::edges::Unordered;
use crate::update::Value;
use crate::{Arg, Changes, Error, GraphBackend, Launch, MAX_ARGS, Result, Scalar, Update, Work};

struct Node {
    /// The least length of each argument that is a buffer.
    min_bytes: Box<[usize]>,
    /// What the current call has an entry in `replaced` for.
    touched: Changes,
    unsent: Changes,
    unordered: Unordered,
    is_in_graph: bool,
}

pub(super) struct Record<K> {
    launches: Vec<Launch<K>>,
    nodes: Vec<Node>,
    /// The launches that have unsent changes, the first one last.
    stale: Vec<usize>,
    /// The values from before the current call, until all its updates have proved good.
    replaced: Vec<Update>,
}

impl<K> Record<K> {
    pub(super) fn new(
        backend: &impl GraphBackend<Kernel = K>,
        launches: Vec<Launch<K>>,
    ) -> Result<Self> {
        let mut record = Self {
            nodes: Vec::with_capacity(launches.len()),
            // Room to update everything, so that not even the first replay allocates.
            stale: Vec::with_capacity(launches.len()),
            replaced: Vec::with_capacity(launches.iter().map(|launch| launch.args.len() + 1).sum()),
            launches,
        };
        for (index, launch) in record.launches.iter().enumerate() {
            let num_args = launch.args.len();
            if num_args > MAX_ARGS {
                return Err(Error::TooManyArgs { launch: index, num_args });
            }
            let refused = |cause| Error::BadLaunch { launch: index, cause };
            record.nodes.push(Node {
                min_bytes: min_bytes(launch).map_err(refused)?,
                touched: Changes::default(),
                unsent: Changes::default(),
                unordered: Unordered::default(),
                is_in_graph: false,
            });
            (0..num_args).try_for_each(|position| record.check_arg(backend, index, position))?;
            backend.check_launch(launch).map_err(refused)?;
        }
        Ok(record)
    }

    pub(super) fn launches(&self) -> &[Launch<K>] {
        &self.launches
    }

    /// Notes the launches of a graph, by what may run beside each.
    pub(super) fn add_graph(&mut self, first_launch: usize, unordered: Vec<Unordered>) {
        for (node, unordered) in self.nodes[first_launch..].iter_mut().zip(unordered) {
            (node.unordered, node.is_in_graph) = (unordered, true);
        }
    }

    /// Applies all of `updates`, or none.
    pub(super) fn accept(
        &mut self,
        backend: &impl GraphBackend<Kernel = K>,
        updates: impl IntoIterator<Item = Update>,
    ) -> Result<()> {
        // There is something to undo here only if the caller's iterator panicked last time.
        self.undo();
        self.apply(backend, updates).inspect_err(|_| self.undo())?;
        for Update { launch, value } in self.replaced.drain(..) {
            let Node { touched, unsent, .. } = &mut self.nodes[launch];
            *touched = Changes::default();
            if !value.is_in(&self.launches[launch]) {
                if unsent.is_empty() {
                    self.stale.push(launch);
                }
                unsent.add(&value);
            }
        }
        self.stale.sort_unstable_by(|a, b| b.cmp(a));
        Ok(())
    }

    /// Hands over, in order, the unsent changes of the launches before `end`. One that `send` fails
    /// stays unsent.
    #[inline]
    pub(super) fn send_changes(
        &mut self,
        end: usize,
        mut send: impl FnMut(usize, &[Launch<K>], Changes) -> Result<()>,
    ) -> Result<()> {
        while let Some(&launch) = self.stale.last().filter(|&&launch| launch < end) {
            let unsent = &mut self.nodes[launch].unsent;
            send(launch, &self.launches, *unsent)?;
            *unsent = Changes::default();
            self.stale.pop();
        }
        Ok(())
    }

    fn apply(
        &mut self,
        backend: &impl GraphBackend<Kernel = K>,
        updates: impl IntoIterator<Item = Update>,
    ) -> Result<()> {
        let num_launches = self.launches.len();
        for mut update in updates {
            let Some(target) = self.launches.get_mut(update.launch) else {
                return Err(Error::NoSuchLaunch { launch: update.launch, num_launches });
            };
            update.swap(target)?;
            if self.nodes[update.launch].touched.add(&update.value) {
                self.replaced.push(update);
            }
        }
        // Only the end state is checked, so that one call can exchange an input and an output.
        self.replaced.iter().try_for_each(|old| self.check_change(backend, old))
    }

    /// Checks the value that has taken the place of `old`.
    #[inline]
    fn check_change(&self, backend: &impl GraphBackend<Kernel = K>, old: &Update) -> Result<()> {
        let (launch, now) = (old.launch, &self.launches[old.launch]);
        let refused = |cause| Error::BadUpdate { launch, cause };
        let is_in_graph = self.nodes[launch].is_in_graph;
        match old.value {
            Value::Buffer { position, ref buffer } if !old.value.is_in(now) => {
                self.check_arg(backend, launch, position)?;
                if is_in_graph && let Some((new, _)) = now.args[position].as_buffer() {
                    backend.check_rebinding(now.work(), buffer, new).map_err(refused)?;
                }
            }
            Value::Dims(dims) if dims != now.dims => backend.check_launch(now).map_err(refused)?,
            _ => {}
        }
        if !backend.can_capture(now) && is_in_graph {
            let operation = "updating a node to a launch that cannot be captured";
            return Err(refused(Unsupported { operation }));
        }
        Ok(())
    }

    fn undo(&mut self) {
        while let Some(mut old) = self.replaced.pop() {
            self.nodes[old.launch].touched = Changes::default();
            let outcome = old.swap(&mut self.launches[old.launch]);
            debug_assert!(outcome.is_ok(), "a value fits the place that it came from");
        }
    }

    fn check_arg(&self, backend: &impl GraphBackend, launch: usize, position: usize) -> Result<()> {
        let (node, arg) = (&self.nodes[launch], &self.launches[launch].args[position]);
        let Some((buffer, _)) = arg.as_buffer() else { return Ok(()) };
        backend.check_buffer(buffer).map_err(|cause| Error::BadBuffer {
            launch,
            position,
            cause,
        })?;
        let (len_bytes, min_bytes) = (buffer.len_bytes(), node.min_bytes[position]);
        if len_bytes < min_bytes {
            return Err(Error::BufferTooSmall { launch, position, min_bytes, len_bytes });
        }
        if let Some(other) = self.launches[launch].conflict_with(arg) {
            let (first, second) = (position.min(other), position.max(other));
            return Err(Error::Aliased { launch, first, second });
        }
        node.unordered.launches().try_for_each(|other_launch| {
            match self.launches[other_launch].conflict_with(arg) {
                Some(other_position) => {
                    Err(Error::Unordered { launch, position, other_launch, other_position })
                }
                None => Ok(()),
            }
        })
    }
}

/// The least length of each argument, once a copy or a memset is seen to have the right ones.
fn min_bytes<K>(launch: &Launch<K>) -> infermem_device::Result<Box<[usize]>> {
    match (launch.work(), launch.args()) {
        (Work::Kernel(_), args) => {
            let len_bytes = |arg: &Arg| arg.as_buffer().map_or(0, |(buffer, _)| buffer.len_bytes());
            Ok(args.iter().map(len_bytes).collect())
        }
        (&Work::Copy { len_bytes }, [Arg::Buffer(_, Read), Arg::Buffer(_, Write)])
        | (&Work::Memset { len_bytes }, [Arg::Buffer(_, Write), Arg::Scalar(Scalar::U8(_))]) => {
            Ok([len_bytes; 2].into())
        }
        (Work::Copy { .. }, _) => {
            Err(Unsupported { operation: "a copy of other than a read and a written buffer" })
        }
        (Work::Memset { .. }, _) => {
            Err(Unsupported { operation: "a memset of other than a written buffer and a u8" })
        }
    }
}
