//! Buckets, keys, warm-up and eviction.

use std::sync::Arc;
use std::thread;

use infermem_device::StreamMode;
use infermem_graph::capture::{GraphCache, Pass};

use super::{PADDING, Rig, capture, no_graph};

#[test]
fn a_step_takes_the_smallest_bucket_of_its_key_or_runs_eagerly() {
    Rig::on_gpu(4, |rig| {
        let mut graphs = rig.builder(&[4, 1, 4]).build()?;
        capture(&mut graphs, 2, rig.scale(2))?;
        capture(&mut graphs, 3, rig.scale(3))?;
        let mut step = |key, num_rows| {
            let tokens = vec![10; num_rows];
            let output =
                graphs.run(key, num_rows, &[rig.tokens.upload(&tokens)], rig.scale(key)).unwrap();
            (output.is_replay(), output.len(), output.to_vec(&rig.stream).unwrap()[0])
        };
        assert_eq!(
            [step(2, 1), step(2, 2), step(3, 4)],
            [(true, 1, 21), (true, 4, 21), (true, 4, 31)]
        );
        assert_eq!([step(2, 5), step(4, 2)], [(false, 5, 21), (false, 2, 41)]);
        assert_eq!(step(2, 0), (true, 1, 2 * PADDING + 1));
        Ok(())
    });
}

#[test]
fn warm_ups_see_only_padding_and_leave_inputs_and_state_as_they_were() {
    Rig::on_gpu(4, |rig| {
        let (state, tokens) = (rig.device.alloc_typed::<u32>(2, "state")?, rig.tokens.buffer());
        state.upload(&rig.stream, &[1, 2])?;
        tokens.upload(&rig.stream, &[3, 4])?;
        let mut graphs = rig.builder(&[1, 2]).state(&state).num_warm_ups(2).build()?;
        let mut calls = Vec::new();
        let mut forward = |pass: &mut Pass| {
            calls.push((pass.num_rows(), rig.stream.is_capturing()));
            if !rig.stream.is_capturing() {
                let seen = tokens.slice(..pass.num_rows())?.to_vec(&rig.stream)?;
                assert_eq!(seen, vec![PADDING; pass.num_rows()]);
            }
            rig.raw(&rig.kernels.mix, [tokens, &state], 1, pass.num_rows())?;
            rig.raw(&rig.kernels.scale, [tokens, tokens], 2, pass.num_rows())?;
            Ok(state.clone())
        };
        capture(&mut graphs, 0, &mut forward)?;
        capture(&mut graphs, 0, &mut forward)?;
        assert_eq!(calls, [(2, false), (2, false), (2, true), (1, false), (1, false), (1, true)]);
        assert_eq!(state.to_vec(&rig.stream)?, [1, 2]);
        assert_eq!(tokens.slice(..2)?.to_vec(&rig.stream)?, [3, 4]);
        Ok(())
    });
}

#[test]
fn a_cache_captured_on_one_thread_replays_on_another() {
    Rig::on_gpu(4, |rig| {
        let mut graphs = rig.builder(&[1]).build()?;
        capture(&mut graphs, 0, rig.scale(2))?;
        let output = thread::scope(|scope| scope.spawn(|| rig.replay(&mut graphs, 0, &[4])).join());
        assert_eq!(output.unwrap()?, [9]);
        Ok(())
    });
}

#[test]
fn an_inline_stream_is_captured_too() {
    Rig::on_gpu(4, |mut rig| {
        rig.stream = rig.device.stream(StreamMode::Inline)?;
        let mut graphs = rig.builder(&[2]).build()?;
        capture(&mut graphs, 0, rig.scale(2))?;
        assert_eq!(rig.replay(&mut graphs, 0, &[4])?, [9, 2 * PADDING + 1]);
        Ok(())
    });
}

#[test]
fn a_full_cache_evicts_the_graph_used_longest_ago() {
    Rig::on_gpu(4, |rig| {
        let mut graphs = rig.builder(&[1]).max_graphs(2).build()?;
        capture(&mut graphs, 1, rig.scale(1))?;
        capture(&mut graphs, 2, rig.scale(2))?;
        rig.replay(&mut graphs, 1, &[0])?;
        capture(&mut graphs, 3, rig.scale(3))?;
        let outputs = [1, 2, 3].map(|key| rig.replay(&mut graphs, key, &[10]).ok());
        assert_eq!(outputs, [Some(vec![11]), None, Some(vec![31])]);
        Ok(())
    });
}

#[test]
fn a_graph_dropped_in_flight_keeps_its_result_and_memory_until_it_is_done() {
    Rig::on_gpu(4, |mut rig| {
        let (result, seen) = (Arc::new(()), rig.device.alloc_typed::<u32>(1, "seen")?);
        let builder = GraphCache::builder(&rig.stream, [1]);
        let mut graphs = builder.allocator(&rig.allocator).input(&rig.tokens).build()?;
        capture(&mut graphs, 0, |pass| {
            rig.raw(&rig.kernels.scale, [&*rig.scale(2)(pass)?, &seen], 10, 1)?;
            Ok(Arc::clone(&result))
        })?;
        let hold = rig.stream.hold()?;
        graphs.run(0, 1, &[rig.tokens.upload(&[3])], no_graph)?;
        drop(graphs);
        rig.allocator = infermem_pool::caching::CachingAllocator::new(&rig.device)?;
        assert_eq!(Arc::strong_count(&result), 2);
        drop(hold);
        assert_eq!((seen.to_vec(&rig.stream)?, Arc::strong_count(&result)), (vec![71], 1));
        Ok(())
    });
}

mod simulated {
    use infermem_graph::capture::Pass;

    use super::{Rig, capture, no_graph};
    use crate::on_sim;

    #[test]
    fn replay_allocates_nothing_and_is_one_upload_and_one_launch() {
        on_sim(0, |sim| {
            let rig = Rig::new()?;
            let mut graphs = rig.builder(&[2, 8]).build()?;
            // No kernel, as their twins allocate.
            let forward = |pass: &mut Pass| {
                let y = rig.tensor(pass.num_rows())?;
                rig.stream.copy(&rig.tokens.buffer().slice(..pass.num_rows())?.into(), &y)?;
                Ok(y)
            };
            capture(&mut graphs, 0, forward)?;
            let mut steps = |is_fed_back| {
                for num_rows in (1..=8).cycle().take(100) {
                    let feeds = [rig.tokens.upload(&[7; 8][..num_rows])];
                    let output = graphs.run(0, num_rows, &feeds, no_graph).unwrap();
                    let rows = output.slice(..1).unwrap();
                    if is_fed_back {
                        graphs.run(0, 1, &[rig.tokens.copy(&rows)], no_graph).unwrap();
                    }
                }
            };
            let mut count = || {
                let counts = allocation_counter::measure(|| steps(true));
                rig.stream.synchronize().unwrap();
                counts.count_total
            };
            (0..3).for_each(|_| _ = count());
            assert_eq!(count(), 0);

            let calls = || {
                ["cuMemcpyAsync", "cuGraphLaunch", "cuStreamSynchronize"]
                    .map(|name| sim.calls(name))
            };
            let [copies, launches, waits] = calls();
            steps(false);
            assert_eq!(calls(), [copies + 100, launches + 100, waits]);
            Ok(())
        });
    }
}
