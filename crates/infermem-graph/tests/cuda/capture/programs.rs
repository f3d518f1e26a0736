//! Random forward passes and steps, against eager execution and a model on the host.

use fastrand::Rng;
use infermem_device::cuda::KernelArg;
use infermem_device::{Access, BoxError};
use infermem_graph::capture::Pass;

use super::{PADDING, Rig, Tensor, capture, launch};
use crate::{HARNESS, Outcome};

const BUCKETS: [usize; 4] = [1, 3, 8, 20];
const MAX_ROWS: usize = 24;

/// Works on a list of tensors, which starts with a copy of the tokens. The last is the output.
#[derive(Clone, Copy)]
enum Op {
    Scale { x: usize, a: u32, is_raw: bool },
    Mix { x: usize, y: usize, a: u32 },
    Copy { x: usize },
    Free { x: usize },
    WriteState { x: usize },
    ReadState { y: usize },
}

fn program(rng: &mut Rng) -> Vec<Op> {
    let mut len = 1;
    let op = |_| {
        let (x, y, a) = (rng.usize(..len), rng.usize(..len), rng.u32(..));
        let op = match rng.u8(..8) {
            0 | 1 if len > 1 => Op::Free { x },
            2 if x != y => Op::Mix { x, y, a },
            3 => Op::Copy { x },
            4 => Op::WriteState { x },
            5 => Op::ReadState { y },
            _ => Op::Scale { x, a, is_raw: rng.u8(..4) > 0 },
        };
        len += usize::from(matches!(op, Op::Scale { .. } | Op::Copy { .. }));
        len -= usize::from(matches!(op, Op::Free { .. }));
        op
    };
    (0..16).map(op).collect()
}

fn forward(rig: &Rig, ops: &[Op], state: &Tensor, n: usize) -> Result<Tensor, BoxError> {
    let (scale, mix) = (&rig.kernels.scale, &rig.kernels.mix);
    let mut list = vec![rig.tensor(n)?];
    rig.stream.copy(&rig.tokens.buffer().slice(..n)?.into(), &list[0])?;
    for &op in ops {
        match op {
            Op::Scale { x, a, is_raw } => {
                let y = rig.tensor(n)?;
                let held = [
                    KernelArg::Buffer(&list[x], Access::Read),
                    KernelArg::Buffer(&y, Access::Write),
                ];
                if is_raw {
                    rig.raw(scale, [&list[x], &y], a, n)
                } else {
                    launch(&rig.stream, scale, held, a, n)
                }?;
                list.push(y);
            }
            Op::Mix { x, y, a } => rig.raw(mix, [&list[x], &list[y]], a, n)?,
            Op::Copy { x } => {
                let y = rig.tensor(n)?;
                rig.stream.copy(&list[x], &y)?;
                list.push(y);
            }
            Op::Free { x } => drop(list.remove(x)),
            Op::WriteState { x } => rig.raw(mix, [&list[x], state], 1, n)?,
            Op::ReadState { y } => rig.raw(mix, [state, &list[y]], 1, n)?,
        }
    }
    Ok(list.pop().unwrap())
}

fn model(ops: &[Op], state: &mut [u32], tokens: Vec<u32>) -> Vec<u32> {
    let mix = |xs: &[u32], ys: &mut [u32], a: u32| {
        for (x, y) in xs.iter().zip(ys) {
            *y = y.wrapping_mul(31).wrapping_add(a.wrapping_mul(*x));
        }
    };
    let mut list = vec![tokens];
    for &op in ops {
        match op {
            Op::Scale { x, a, .. } => {
                list.push(list[x].iter().map(|x| a.wrapping_mul(*x).wrapping_add(1)).collect());
            }
            Op::Mix { x, y, a } => mix(&list[x].clone(), &mut list[y], a),
            Op::Copy { x } => list.push(list[x].clone()),
            Op::Free { x } => drop(list.remove(x)),
            Op::WriteState { x } => mix(&list[x], state, 1),
            Op::ReadState { y } => mix(state, &mut list[y], 1),
        }
    }
    list.pop().unwrap()
}

/// Three keys share five graphs. Steps queue up, and are compared only at the end.
fn serve(seed: u64, num_steps: usize) -> Result<usize, BoxError> {
    let (rig, mut rng) = (Rig::new()?, Rng::with_seed(seed));
    let programs = [(); 3].map(|()| program(&mut rng));
    let state = rig.tensor(MAX_ROWS)?;
    rig.stream.memset(&state, 0)?;
    let builder =
        if seed.is_multiple_of(2) { rig.builder(&BUCKETS) } else { rig.checking(&BUCKETS) };
    let mut graphs = builder.state(&state).max_graphs(5).num_warm_ups(rng.usize(..3)).build()?;
    capture(&mut graphs, 0, |pass| forward(&rig, &programs[0], &state, pass.num_rows()))?;

    let log = rig.device.alloc_typed::<u32>(num_steps * MAX_ROWS, "log")?;
    let (mut expected, mut expected_state) = (Vec::<u32>::new(), [0; MAX_ROWS]);
    let (mut last, mut num_replays) = (None::<(Tensor, Vec<u32>)>, 0);
    for _ in 0..num_steps {
        let (key, last) = (rng.u32(..3), &mut last);
        let fed_back = last.take().filter(|_| rng.u8(..3) == 0);
        let fresh = Vec::from_iter((0..rng.usize(1..=MAX_ROWS)).map(|_| rng.u32(..)));
        let (feed, mut tokens) = match &fed_back {
            Some((rows, values)) => (rig.tokens.copy(rows), values.clone()),
            None => (rig.tokens.upload(&fresh), fresh.clone()),
        };
        let (ops, num_rows) = (&programs[key as usize], tokens.len());
        let pass = |pass: &mut Pass| forward(&rig, ops, &state, pass.num_rows());
        let output = match rng.bool() {
            // SAFETY: the pass uses only the input, the state and the allocator's buffers.
            true => unsafe { graphs.capture_and_run(key, num_rows, &[feed], pass) },
            false => graphs.run(key, num_rows, &[feed], pass),
        }?;
        if output.is_replay() {
            tokens.resize(BUCKETS.into_iter().find(|&rows| rows >= num_rows).unwrap(), PADDING);
            num_replays += 1;
        }
        let rows = output.slice(..num_rows)?;
        rig.stream.copy(&rows, &log.slice(expected.len()..)?.into())?;
        let values = model(ops, &mut expected_state, tokens)[..num_rows].to_vec();
        expected.extend(&values);
        *last = Some((rows, values));
        assert!(graphs.num_graphs() <= 5);
    }
    assert_eq!(log.slice(..expected.len())?.to_vec(&rig.stream)?, expected);
    assert_eq!(state.to_vec(&rig.stream)?, expected_state);
    Ok(num_replays)
}

#[test]
fn replay_equals_eager_execution_and_the_model() {
    for seed in 0..24 {
        HARNESS.with_seeds(1, || assert!((10..40).contains(&serve(seed, 40).unwrap())));
    }
}

#[test]
fn a_failed_driver_call_leaks_nothing_and_gives_no_wrong_byte() {
    let steps = || -> Outcome {
        let rig = Rig::new()?;
        let mut graphs = rig.builder(&[2]).max_graphs(1).build()?;
        for a in [2, 3] {
            capture(&mut graphs, a, rig.scale(a))?;
            assert_eq!(rig.replay(&mut graphs, a, &[5])?, [5 * a + 1, PADDING * a + 1]);
        }
        Ok(())
    };
    HARNESS.thoroughly(|| steps().unwrap());
}
