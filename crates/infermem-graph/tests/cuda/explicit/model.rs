//! Random programs, and what they should do, worked out with no executor and no driver.

use fastrand::Rng;
use infermem_device::cuda::Kernel;
use infermem_device::{Access, Buffer, Result};
use infermem_graph::{Arg, Dims, Intermediate, Launch, Update, Work};

use super::Rig;

pub const NUM_SLABS: usize = 6;
pub const SLAB_WORDS: usize = 48;
/// What every operation may work on.
const WORDS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Fill,
    Scale,
    Mix,
    Affine,
    Copy,
    Memset,
}

/// Slabs from `NUM_SLABS` on are intermediates.
#[derive(Clone, Copy)]
struct Place {
    slab: usize,
    start: usize,
}

impl Place {
    fn random(rng: &mut Rng) -> Self {
        Self { slab: rng.usize(..NUM_SLABS), start: rng.usize(..SLAB_WORDS - WORDS) }
    }

    fn is_intermediate(self) -> bool {
        self.slab >= NUM_SLABS
    }

    fn buffer(self, slabs: &[Buffer], len: usize) -> Buffer {
        slabs[self.slab].slice(4 * self.start..4 * (self.start + len)).unwrap()
    }
}

#[derive(Clone, Copy)]
pub struct Op {
    kind: Kind,
    x: Place,
    y: Place,
    a: u32,
    n: u32,
    dims: Dims,
    is_eager: bool,
}

fn random_dims(rng: &mut Rng) -> Dims {
    Dims::new([rng.u32(1..4), 1, 1], [rng.u32(1..9), 1, 1])
        .with_shared_memory_bytes(rng.u32(..3) * 256)
}

pub fn program(rng: &mut Rng, len: usize) -> Vec<Op> {
    use Kind::*;
    let mut num_slabs = NUM_SLABS;
    Vec::from_iter((0..len).map(|_| {
        let (mut x, y) = (Place::random(rng), Place::random(rng));
        while x.slab == y.slab && x.start.abs_diff(y.start) < WORDS {
            x = Place::random(rng);
        }
        if num_slabs > NUM_SLABS && rng.u8(..3) == 0 {
            x = Place { slab: rng.usize(NUM_SLABS.max(num_slabs - 2)..num_slabs), start: 0 };
        }
        let kind = [Fill, Scale, Mix, Mix, Mix, Affine, Copy, Memset][rng.usize(..8)];
        let (a, n, is_eager) = (rng.u32(..), rng.u32(..=WORDS as u32), rng.u8(..16) == 0);
        let op = Op { kind, x, y, a, n, dims: random_dims(rng), is_eager };
        if rng.u8(..6) > 0 {
            return op;
        }
        // An intermediate holds leftovers, so all of it is written.
        num_slabs += 1;
        let y = Place { slab: num_slabs - 1, start: 0 };
        Op { kind: Scale, y, n: WORDS as u32, dims: super::WARP, ..op }
    }))
}

pub fn launches(program: &[Op], rig: &Rig, slabs: &[Buffer]) -> Vec<Launch<Kernel>> {
    let intermediates = Vec::from_iter(program.iter().map(|_| Intermediate::new(4 * WORDS)));
    let arg = |place: Place, access| match place.slab.checked_sub(NUM_SLABS) {
        Some(index) => Arg::Intermediate(intermediates[index].clone(), access),
        None => Arg::Buffer(place.buffer(slabs, WORDS), access),
    };
    Vec::from_iter(program.iter().map(|op| {
        let (x, y, len_bytes) = (arg(op.x, Access::Read), arg(op.y, Access::Write), 4 * WORDS);
        let launch = match op.kind {
            Kind::Fill => Launch::new(&rig.kernels.fill).arg(y).scalar(op.a).scalar(op.n),
            Kind::Scale => Launch::new(&rig.kernels.scale).arg(x).arg(y).scalar(op.a).scalar(op.n),
            Kind::Mix => Launch::new(&rig.kernels.mix).arg(x).arg(y).scalar(op.a).scalar(op.n),
            Kind::Affine => Launch::new(&rig.kernels.affine).arg(y).bytes(&op.affine_struct()),
            Kind::Copy => Launch::of(Work::Copy { len_bytes }).arg(x).arg(y),
            Kind::Memset => Launch::of(Work::Memset { len_bytes }).arg(y).scalar(op.a as u8),
        };
        if op.is_eager { launch.eager() } else { launch }.with_dims(op.dims)
    }))
}

/// Slab 0 is pinned.
pub fn slabs(rig: &Rig, model: &[[u32; SLAB_WORDS]]) -> Result<Vec<Buffer>> {
    let slab = |index: usize| {
        let slab = match index {
            0 => rig.stream.device().alloc_pinned(4 * SLAB_WORDS, "pinned"),
            _ => rig.words(SLAB_WORDS),
        }?;
        rig.stream.upload(&model[index], &slab).map(|()| slab)
    };
    (0..NUM_SLABS).map(slab).collect()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    X,
    Y,
    A,
    N,
    Dims,
}

impl Op {
    fn reads_x(&self) -> bool {
        matches!(self.kind, Kind::Scale | Kind::Mix | Kind::Copy)
    }

    fn affine_struct(&self) -> [u8; 12] {
        bytemuck::cast([self.a, !self.a, self.n])
    }

    /// Changes one of the parts that may change.
    pub fn mutate(&mut self, rng: &mut Rng) -> Part {
        let is_kernel = !matches!(self.kind, Kind::Copy | Kind::Memset);
        loop {
            let (part, to) = (
                [Part::X, Part::Y, Part::A, Part::N, Part::Dims][rng.usize(..5)],
                Place::random(rng),
            );
            let can_move = |from: Place| {
                !from.is_intermediate() && (is_kernel || (from.slab == 0) == (to.slab == 0))
            };
            let can_shrink = is_kernel && !self.y.is_intermediate();
            match part {
                Part::X if self.reads_x() && can_move(self.x) => self.x = to,
                Part::Y if can_move(self.y) => self.y = to,
                Part::A if self.kind != Kind::Copy => self.a = rng.u32(..),
                Part::N if can_shrink => self.n = rng.u32(..=WORDS as u32),
                Part::Dims if can_shrink => self.dims = random_dims(rng),
                _ => continue,
            }
            return part;
        }
    }

    pub fn update(&self, launch: usize, part: Part, slabs: &[Buffer]) -> Update {
        let y_position = usize::from(self.reads_x());
        // Half of them are longer than what was recorded.
        let buffer = |place: Place| place.buffer(slabs, WORDS + place.start % 2);
        match (part, self.kind) {
            (Part::X, _) => Update::buffer(launch, 0, &buffer(self.x)),
            (Part::Y, _) => Update::buffer(launch, y_position, &buffer(self.y)),
            (Part::Dims, _) => Update::dims(launch, self.dims),
            (_, Kind::Affine) => Update::bytes(launch, 1, self.affine_struct()),
            (_, Kind::Memset) => Update::scalar(launch, 1, self.a as u8),
            (Part::A, _) => Update::scalar(launch, y_position + 1, self.a),
            (Part::N, _) => Update::scalar(launch, y_position + 2, self.n),
        }
    }

    pub fn run(&self, memory: &mut [[u32; SLAB_WORDS]]) {
        let Self { kind, x, y, a, n, dims, .. } = *self;
        let len = match kind {
            Kind::Copy | Kind::Memset => WORDS,
            _ => n.min(dims.grid[0] * dims.block[0]) as usize,
        };
        for i in 0..len {
            let x = memory[x.slab][x.start + i];
            let y = &mut memory[y.slab][y.start + i];
            *y = match kind {
                Kind::Fill => a.wrapping_add(i as u32 + dims.shared_memory_bytes),
                Kind::Scale => x.wrapping_mul(a).wrapping_add(1),
                Kind::Mix => x.wrapping_mul(a).wrapping_add(y.wrapping_mul(31)),
                Kind::Affine => y.wrapping_mul(a).wrapping_add(!a),
                Kind::Copy => x,
                Kind::Memset => u32::from_ne_bytes([a as u8; 4]),
            };
        }
    }
}
