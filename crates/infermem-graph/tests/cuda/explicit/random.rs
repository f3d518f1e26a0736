//! Seeded random programs with random updates.

use std::cell::Cell;

use fastrand::Rng;
use infermem_device::BoxError;
use infermem_device::cuda::Kernel;
use infermem_graph::{Error, GraphBackend, GraphBatchExecutor, Launch, Partition};

use super::Rig;
use super::model::{self, NUM_SLABS, Part, SLAB_WORDS};

const PARTITIONS: [Partition; 3] =
    [Partition::Doubling, Partition::Capped { first: 3, max: 10 }, Partition::Single];
pub const NUM_LAUNCHES: usize = 48;

pub struct Trial {
    /// The slabs that replay gave, those that eager launches gave, and the model's.
    pub memories: [Vec<Vec<u32>>; 3],
    pub num_rebinds: usize,
}

/// Runs a program several times over, waiting for the stream only at the end.
pub fn trial(
    rig: &Rig,
    backend: impl GraphBackend<Kernel = Kernel>,
    seed: u64,
) -> Result<Trial, BoxError> {
    let mut rng = Rng::with_seed(seed);
    let mut program = model::program(&mut rng, NUM_LAUNCHES);
    let mut memory = vec![[0; SLAB_WORDS]; NUM_SLABS + NUM_LAUNCHES];
    memory[..NUM_SLABS].as_flattened_mut().fill_with(|| rng.u32(..));
    let (slabs, eager_slabs) = (model::slabs(rig, &memory)?, model::slabs(rig, &memory)?);

    let builder = GraphBatchExecutor::builder(backend).partition(PARTITIONS[seed as usize % 3]);
    let builder = builder.in_order(seed % 4 == 3);
    let mut replayed = builder.build(model::launches(&program, rig, &slabs))?;
    let eager = model::launches(&program, rig, &eager_slabs).into_iter().map(Launch::eager);
    let mut eager = rig.executor(eager.collect())?;
    assert!(replayed.graphs().count() > 0 && eager.graphs().count() == 0);

    let mut num_rebinds = 0;
    for _ in 0..8 {
        let mut next = program.clone();
        let changes = Vec::from_iter((0..rng.usize(..6)).map(|_| {
            let launch = rng.usize(..NUM_LAUNCHES);
            (launch, next[launch].mutate(&mut rng))
        }));
        let updates = |slabs| {
            Vec::from_iter(changes.iter().map(|&(at, part)| next[at].update(at, part, slabs)))
        };
        match replayed.execute(updates(&slabs)) {
            Err(Error::Aliased { .. } | Error::Unordered { .. }) => continue,
            outcome => outcome?,
        }
        eager.execute(updates(&eager_slabs))?;
        num_rebinds += changes.iter().filter(|(_, part)| matches!(part, Part::X | Part::Y)).count();
        program = next;
        program.iter().for_each(|op| op.run(&mut memory));
    }
    drop((replayed, eager));
    let read = |slabs: &[_]| slabs.iter().map(|slab| rig.read(slab)).collect::<Result<_, _>>();
    let modelled = memory[..NUM_SLABS].iter().map(Vec::from).collect();
    Ok(Trial { memories: [read(&slabs)?, read(&eager_slabs)?, modelled], num_rebinds })
}

#[test]
fn replay_equals_eager_execution_and_the_model() {
    let num_rebinds = Cell::new(0);
    for seed in 0..36 {
        Rig::on_gpu(2, |rig| {
            let trial = trial(&rig, rig.backend(), seed)?;
            let [replayed, eager, modelled] = trial.memories;
            assert_eq!(eager, modelled, "program {seed}, eagerly");
            assert_eq!(replayed, modelled, "program {seed}, replayed");
            num_rebinds.set(num_rebinds.get() + trial.num_rebinds);
            Ok(())
        });
    }
    assert!(num_rebinds.get() > 100, "only {} rebinds were accepted", num_rebinds.get());
}
