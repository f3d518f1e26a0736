//! `pool/suballoc`: the offset allocator beside `xalloc` and `offset-allocator`.

use anyhow::{Context, Result};
use infermem_pool::offset::{OffsetAllocator, Span};
use peers::{Report, nanos_each};
use xalloc::{SysTlsf, SysTlsfRegion};

use crate::PAIRS_A_TURN;
use crate::workload::{Step, Workload};

/// 512 GiB in units, which no trace fills and which 32-bit peers can address.
const CAPACITY: u32 = 1 << 31;

trait Contestant {
    type Handle;

    /// A handle and its offset.
    fn take(&mut self, size: u32) -> Option<(Self::Handle, u64)>;
    fn give(&mut self, handle: Self::Handle) -> Option<()>;
}

impl Contestant for OffsetAllocator {
    type Handle = Span;

    #[inline]
    fn take(&mut self, size: u32) -> Option<(Span, u64)> {
        let span = self.allocate(size.into(), 1).ok()?;
        let offset = span.offset();
        Some((span, offset))
    }

    #[inline]
    fn give(&mut self, span: Span) -> Option<()> {
        self.free(span).ok()
    }
}

/// xalloc at its fastest: pooled raw pointers, and no check of the handle.
impl<T: xalloc::int::BinaryUInteger + From<u32> + Into<u64>> Contestant for SysTlsf<T> {
    type Handle = SysTlsfRegion;

    #[inline]
    fn take(&mut self, size: u32) -> Option<(SysTlsfRegion, u64)> {
        self.alloc(size.into()).map(|(region, offset)| (region, offset.into()))
    }

    #[inline]
    #[allow(unsafe_code)]
    fn give(&mut self, region: SysTlsfRegion) -> Option<()> {
        // SAFETY: a `Player` gives its allocator only the handles that it took from it.
        unsafe { self.dealloc_unchecked(region) };
        Some(())
    }
}

impl Contestant for offset_allocator::Allocator {
    type Handle = offset_allocator::Allocation;

    #[inline]
    fn take(&mut self, size: u32) -> Option<(Self::Handle, u64)> {
        self.allocate(size).map(|allocation| (allocation, allocation.offset.into()))
    }

    #[inline]
    fn give(&mut self, allocation: Self::Handle) -> Option<()> {
        self.free(allocation);
        Some(())
    }
}

struct Player<'a, C: Contestant> {
    allocator: C,
    workload: &'a Workload,
    slots: Vec<Option<C::Handle>>,
    peak: u64,
}

impl<'a, C: Contestant> Player<'a, C> {
    fn new(allocator: C, workload: &'a Workload) -> Self {
        let slots = (0..workload.num_slots).map(|_| None).collect();
        Self { allocator, workload, slots, peak: 0 }
    }

    #[inline(never)]
    fn replay(&mut self) -> Result<()> {
        let mut peak = 0;
        for &step in &self.workload.steps {
            match step {
                Step::Allocate { slot, size } => {
                    let (handle, offset) = self.allocator.take(size).context("no room")?;
                    peak = peak.max(offset + u64::from(size));
                    self.slots[slot as usize] = Some(handle);
                }
                Step::Free { slot } => {
                    let handle = self.slots[slot as usize].take();
                    handle.and_then(|handle| self.allocator.give(handle)).context("a bad free")?;
                }
            }
        }
        self.peak = peak;
        Ok(())
    }
}

pub fn run(workloads: &[Workload], report: Report) -> Result<()> {
    report.text("ns a pair, then peak address over peak live: ours, xalloc, offset-allocator");
    let (mut speeds, mut peaks) = (Vec::new(), Vec::new());
    for workload in workloads {
        let max_nodes = u32::try_from(2 * workload.num_slots + 8)?;
        let mut ours = Player::new(OffsetAllocator::new(CAPACITY.into()), workload);
        let mut narrow = Player::new(SysTlsf::<u32>::new(CAPACITY), workload);
        let mut wide = Player::new(SysTlsf::<u64>::new(CAPACITY.into()), workload);
        let other = offset_allocator::Allocator::<u32>::with_max_allocs(CAPACITY, max_nodes);
        let mut other = Player::new(other, workload);
        let [our_nanos, narrow_nanos, wide_nanos, other_nanos] = nanos_each(
            PAIRS_A_TURN,
            workload.num_pairs(),
            [&mut || ours.replay(), &mut || narrow.replay(), &mut || wide.replay(), &mut || {
                other.replay()
            }],
        )
        .with_context(|| workload.name.clone())?;

        let xalloc_nanos = narrow_nanos.min(wide_nanos);
        speeds.push(xalloc_nanos.min(other_nanos) / our_nanos);
        peaks.push(wide.peak as f64 / ours.peak as f64);
        let [our_peak, xalloc_peak, other_peak] =
            [ours.peak, wide.peak, other.peak].map(|peak| peak as f64 / workload.peak_live as f64);
        report.text(&format!(
            "{:<32}{our_nanos:6.1}{xalloc_nanos:6.1}{other_nanos:6.1}  \
             {our_peak:8.4}{xalloc_peak:8.4}{other_peak:8.4}",
            workload.name
        ));
    }
    let mean = |ratios: &[f64]| {
        (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
    };
    let worst = |ratios: &[f64]| ratios.iter().copied().fold(f64::INFINITY, f64::min);
    let detail = format!("geometric mean of {}; worst {:.3}×", speeds.len(), worst(&speeds));
    report.ratio("pool/suballoc", "faster of xalloc and offset-allocator", mean(&speeds), &detail);
    let detail = format!("their peak over ours at worst; geometric mean {:.3}×", mean(&peaks));
    report.ratio("pool/suballoc_peak", "xalloc", worst(&peaks), &detail);
    Ok(())
}
