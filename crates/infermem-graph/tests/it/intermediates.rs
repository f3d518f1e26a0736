use infermem_device::{Device, StreamMode};
use infermem_graph::plan::Effort;
use infermem_graph::{
    ArenaPlan, Error, GraphBatchExecutor, HostGraphs, Intermediate, Launch, Work,
};

use crate::{Outcome, mix, mixed};

fn clear(intermediate: &Intermediate) -> Launch {
    let work = Work::Memset { len_bytes: intermediate.len_bytes() };
    Launch::of(work).write_intermediate(intermediate).scalar(0u8)
}

#[test]
fn random_programs_give_what_they_would_with_memory_of_their_own() -> Outcome {
    let stream = Device::host().stream(StreamMode::Inline)?;
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let out = stream.device().alloc_typed::<u32>(64, "out")?;
        let (mut launches, mut live, mut wanted) = (Vec::new(), Vec::new(), vec![0; 64]);
        for _ in 0..60 {
            let len = 64 * rng.usize(1..5);
            let (new, mut values) = (Intermediate::new(4 * len), vec![0; len]);
            launches.push(clear(&new));
            let (bias, launch) = (rng.u32(..), Launch::new(&mix()));
            let (launch, x) = match rng.choice(&live) {
                Some((old, values)) => (launch.read_intermediate(old), values),
                None => (launch.read(&out), &wanted),
            };
            launches.push(launch.scalar(bias).write_intermediate(&new));
            values.iter_mut().zip(x).for_each(|(y, &x)| *y = mixed(x, bias, 0));
            live.push((new, values));
            if live.len() > 4 {
                let (old, values) = live.swap_remove(rng.usize(..live.len()));
                let tail = old.slice(4..old.len_bytes())?.slice(4..252)?;
                launches
                    .push(Launch::new(&mix()).read_intermediate(&tail).scalar(0u32).write(&out));
                wanted.iter_mut().zip(&values[2..64]).for_each(|(y, &x)| *y = mixed(x, 0, *y));
            }
        }
        let unshared_bytes = ArenaPlan::new(&launches, Effort::Fast)?.unshared_bytes();
        let mut executor = GraphBatchExecutor::new(HostGraphs::new(&stream), launches)?;
        assert!(executor.arena_bytes() * 4 < unshared_bytes);
        executor.execute([])?;
        assert_eq!(out.to_vec(&stream)?, wanted, "seed {seed}");
    }
    Ok(())
}

#[test]
fn executors_pass_an_intermediate_through_a_shared_arena() -> Outcome {
    let stream = Device::host().stream(StreamMode::Inline)?;
    let (passed, out) = (Intermediate::new(4), stream.device().alloc_typed::<u32>(1, "out")?);
    let fill = Launch::new(&mix()).read(&out).scalar(7u32).write_intermediate(&passed);
    let copy = Launch::of(Work::Copy { len_bytes: 4 }).read_intermediate(&passed).write(&out);
    let parts = [vec![clear(&passed), fill], vec![copy]];
    let plan = ArenaPlan::new(parts.iter().flatten(), Effort::Fast)?;
    let arena = stream.device().alloc(plan.arena_bytes(), "arena")?;
    for mut part in parts {
        assert!(matches!(plan.bind(&mut part, &arena.slice(1..)?), Err(Error::Arena { .. })));
        plan.bind(&mut part, &arena)?;
        let mut executor = GraphBatchExecutor::new(HostGraphs::new(&stream), part)?;
        assert_eq!(executor.arena_bytes(), 0);
        executor.execute([])?;
    }
    assert_eq!(out.to_vec(&stream)?, [7]);

    let misaligned = stream.device().alloc(4 + plan.arena_bytes(), "arena")?.slice(4..)?;
    let error = plan.bind(&mut [clear(&passed)], &misaligned).unwrap_err();
    assert!(error.to_string().contains("not aligned"), "{error}");
    let outcome = plan.bind(&mut [clear(&passed), clear(&Intermediate::new(4))], &arena);
    assert!(matches!(outcome, Err(Error::Unplanned { launch: 1, position: 0, .. })));
    Ok(())
}

#[test]
fn mistakes_are_refused_when_they_are_recorded() -> Outcome {
    let stream = Device::host().stream(StreamMode::Inline)?;
    let refusal = |launch| match GraphBatchExecutor::new(HostGraphs::new(&stream), vec![launch]) {
        Ok(_) => String::new(),
        Err(error) => error.to_string(),
    };
    let (one, x) = (Intermediate::new(8), stream.device().alloc(8, "x")?);
    for (launch, cause) in [
        (Launch::new(&mix()).read_intermediate(&one), "that nothing has written"),
        (Launch::new(&mix()).write_intermediate(&one).write_intermediate(&one), "overlap"),
        (clear(&Intermediate::new(usize::MAX / 2)), "intermediates"),
        (Launch::copy(&x, &stream.device().alloc(4, "y")?), "needs 8 bytes, but got 4"),
        (Launch::copy(&x, &x), "overlap"),
        (Launch::memset(&x, 0).scalar(0), "a memset of other than"),
        (Launch::of(Work::Copy { len_bytes: 8 }).write(&x), "a copy of other than"),
        (Launch::new(&mix()).bytes(&[0; 4]), "passing a struct to a host kernel"),
    ] {
        let message = refusal(launch);
        assert!(message.contains(cause), "{cause}: {message}");
    }
    assert!(one.slice(4..9).is_err());
    Ok(())
}
