//! Memory that lives only from the launch that first writes it to the last that uses it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use infermem_device::{ALIGNMENT_BYTES, Access, Buffer};

use crate::plan::{Effort, Lifetime, Plan};
use crate::{Arg, Error, Launch, Result};

/// Memory that launches pass to each other within one replay, such as an activation.
///
/// The executor [plans](crate::plan) all of them into one arena, where those that are not needed at
/// the same time share bytes. So an intermediate holds leftovers until it is written, on every
/// replay. Clones are the same intermediate.
///
/// ```
/// use infermem_device::{Device, StreamMode};
/// use infermem_graph::{GraphBatchExecutor, HostGraphs, HostKernel, Intermediate, Launch};
///
/// let double = HostKernel::new("double", |args| {
///     let (x, y): (&[f32], &mut [f32]) = args.unpack()?;
///     y.iter_mut().zip(x).for_each(|(y, x)| *y = 2.0 * x);
///     Ok(())
/// });
/// let stream = Device::host().stream(StreamMode::Inline)?;
/// let x = stream.device().alloc_typed::<f32>(256, "x")?;
/// x.upload(&stream, &[1.0; 256])?;
///
/// let [a, b, c] = [1024; 3].map(Intermediate::new);
/// let launches = vec![
///     Launch::new(&double).read(&x).write_intermediate(&a),
///     Launch::new(&double).read_intermediate(&a).write_intermediate(&b),
///     Launch::new(&double).read_intermediate(&b).write_intermediate(&c),
///     Launch::new(&double).read_intermediate(&c).write(&x),
/// ];
/// let mut step = GraphBatchExecutor::new(HostGraphs::new(&stream), launches)?;
/// assert_eq!(step.arena_bytes(), 2048); // `c` takes the place of `a`
/// step.execute([])?;
/// assert_eq!(x.to_vec(&stream)?, [16.0; 256]);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Intermediate {
    id: u64,
    whole_bytes: usize,
    part: Range<usize>,
}

impl Intermediate {
    /// A new intermediate, which will be aligned like an allocation.
    pub fn new(len_bytes: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { id, whole_bytes: len_bytes, part: 0..len_bytes }
    }

    /// Its length.
    pub fn len_bytes(&self) -> usize {
        self.part.len()
    }

    /// A part of it. The whole lives as long as any part is in use.
    pub fn slice(&self, range_bytes: Range<usize>) -> infermem_device::Result<Self> {
        let (Range { start, end }, len) = (range_bytes, self.len_bytes());
        if start > end || end > len {
            return Err(infermem_device::Error::OutOfBounds { start, end, len });
        }
        Ok(Self { part: self.part.start + start..self.part.start + end, ..*self })
    }
}

/// Where the intermediates of a list of launches go in one arena.
///
/// An executor makes and binds one by itself. Do it first to take the arena from a pool, to search
/// for a smaller one, or to share it among executors that run one after another.
#[derive(Clone, Debug)]
pub struct ArenaPlan {
    offsets_by_id: HashMap<u64, usize>,
    arena_bytes: usize,
    unshared_bytes: usize,
}

impl ArenaPlan {
    /// Plans the intermediates of `launches`, which are given in the order in which they run.
    pub fn new<'a, K: 'a>(
        launches: impl IntoIterator<Item = &'a Launch<K>>,
        effort: Effort,
    ) -> Result<Self> {
        // In order of first use, so that the plan does not depend on the ids.
        let mut lives: Vec<(&Intermediate, Range<u64>)> = Vec::new();
        let mut indices_by_id = HashMap::new();
        for (launch, recorded) in launches.into_iter().enumerate() {
            for (position, arg) in recorded.args.iter().enumerate() {
                let Arg::Intermediate(intermediate, access) = arg else { continue };
                let index = *indices_by_id.entry(intermediate.id).or_insert_with(|| {
                    lives.push((intermediate, launch as u64..0));
                    lives.len() - 1
                });
                let (_, life) = &mut lives[index];
                if *access == Access::Read && life.start == launch as u64 {
                    return Err(Error::Unwritten { launch, position });
                }
                life.end = launch as u64 + 1;
            }
        }

        let lifetimes = Vec::from_iter(lives.iter().map(|(intermediate, life)| {
            Lifetime::new(life.clone(), intermediate.whole_bytes as u64)
                .with_align_bytes(ALIGNMENT_BYTES as u64)
        }));
        let plan = Plan::new(&lifetimes, effort).map_err(Error::Plan)?;
        // What does not fit in the address space cannot be allocated either.
        let narrow = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        let intermediates = lives.iter().map(|(intermediate, _)| intermediate);
        let offsets = plan.offsets().iter().map(|&offset| narrow(offset));
        Ok(Self {
            offsets_by_id: intermediates.clone().map(|one| one.id).zip(offsets).collect(),
            arena_bytes: narrow(plan.peak_bytes()),
            unshared_bytes: intermediates.map(|one| one.whole_bytes).fold(0, usize::saturating_add),
        })
    }

    /// The size of the arena that it needs.
    pub fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }

    /// What the intermediates would take if each had memory of its own.
    pub fn unshared_bytes(&self) -> usize {
        self.unshared_bytes
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.offsets_by_id.is_empty()
    }

    /// Replaces the intermediates of some or all of the planned launches with slices of `arena`,
    /// which must be aligned like an allocation.
    pub fn bind<K>(&self, launches: &mut [Launch<K>], arena: &Buffer) -> Result<()> {
        let arena_bytes = self.arena_bytes;
        let unfit = |cause| Error::Arena { arena_bytes, cause };
        let arena = arena.slice(..arena_bytes).map_err(unfit)?;
        if !arena.address().is_multiple_of(ALIGNMENT_BYTES) {
            let operation = "an arena that is not aligned like an allocation";
            return Err(unfit(infermem_device::Error::Unsupported { operation }));
        }
        let mut bound = Vec::new();
        for (launch, recorded) in launches.iter().enumerate() {
            for (position, arg) in recorded.args.iter().enumerate() {
                let Arg::Intermediate(Intermediate { id, part, .. }, access) = arg else {
                    continue;
                };
                let offset =
                    self.offsets_by_id.get(id).ok_or(Error::Unplanned { launch, position })?;
                let buffer = arena.slice(offset + part.start..offset + part.end).map_err(unfit)?;
                bound.push((launch, position, Arg::Buffer(buffer, *access)));
            }
        }
        bound.into_iter().for_each(|(launch, position, arg)| launches[launch].args[position] = arg);
        Ok(())
    }
}
