//! What has gone wrong in engines' own graph code, and in checking mode.

use std::sync::Arc;

use infermem_graph::capture::{Error, Input, Pass};

use super::{PADDING, Rig, capture, no_graph};

#[test]
fn a_step_of_100_rows_in_a_graph_of_112_sees_nothing_of_the_step_before() {
    Rig::on_gpu(4, |rig| {
        let offsets = Input::offsets(&rig.device.alloc_typed::<u32>(113, "offsets")?);
        let tables = Input::rows(&rig.device.alloc_typed::<i64>(112 * 3, "tables")?, 3, -1);
        let mut graphs = rig.builder(&[112]).input(&offsets).input(&tables).build()?;
        capture(&mut graphs, 0, rig.scale(2))?;
        for num_rows in [112, 100] {
            let (tokens, blocks) = (vec![7; num_rows], vec![9; 3 * num_rows]);
            let starts = Vec::from_iter(0..=num_rows as u32);
            let feeds =
                [rig.tokens.upload(&tokens), offsets.upload(&starts), tables.upload(&blocks)];
            let output = graphs.run(0, num_rows, &feeds, no_graph)?.to_vec(&rig.stream)?;
            let num_padding = 112 - num_rows;
            assert_eq!(output, [vec![15; num_rows], vec![2 * PADDING + 1; num_padding]].concat());
            let empty_rows = vec![num_rows as u32; num_padding];
            assert_eq!(offsets.buffer().to_vec(&rig.stream)?, [starts, empty_rows].concat());
            let no_blocks = vec![-1; 3 * num_padding];
            assert_eq!(tables.buffer().to_vec(&rig.stream)?, [blocks, no_blocks].concat());
        }
        // Nor can a step leave an input out, or give it another number of rows.
        let (tokens, starts) = (rig.tokens.upload(&[1; 112]), offsets.upload(&[0; 113]));
        let missing = graphs.run(0, 112, &[tokens, starts], no_graph);
        assert!(
            matches!(missing, Err(Error::NotFedOnce { input, count: 0, .. }) if input == "tables")
        );
        let short = graphs.run(0, 112, &[tokens, starts, tables.upload(&[0; 300])], no_graph);
        assert!(matches!(short, Err(Error::WrongLength { given_bytes: 2400, .. })));
        Ok(())
    });
}

#[test]
fn argument_storage_that_was_handed_over_lives_as_long_as_the_graph() {
    Rig::on_gpu(4, |rig| {
        let storage = Arc::new(rig.device.alloc_typed::<u32>(1, "arguments")?);
        storage.upload(&rig.stream, &[20])?;
        let (mut graphs, watch) = (rig.builder(&[1]).build()?, Arc::downgrade(&storage));
        capture(&mut graphs, 0, |pass| {
            pass.keep(Arc::clone(&storage));
            let y = rig.tensor(1)?;
            rig.raw(&rig.kernels.scale, [&storage, &y], 2, 1).map(|()| y)
        })?;
        drop(storage);
        assert_eq!(rig.replay(&mut graphs, 0, &[0])?, [41]);
        assert_eq!(watch.strong_count(), 1);
        graphs.clear();
        assert_eq!(watch.strong_count(), 0);
        Ok(())
    });
}

#[test]
fn a_buffer_replaced_after_the_capture_is_not_reused_and_checking_finds_it() {
    Rig::on_gpu(4, |rig| {
        let weights = |value| {
            let weights = rig.tensor(1).unwrap();
            weights.upload(&rig.stream, &[value]).and_then(|()| rig.stream.synchronize()).unwrap();
            weights
        };
        let forward = |weights: &_| {
            let y = rig.tensor(1)?;
            rig.raw(&rig.kernels.scale, [weights, &y], 1, 1).map(|()| y)
        };
        let (mut plain, mut checked) = (rig.builder(&[1]).build()?, rig.checking(&[1]).build()?);
        let old = weights(0x100);
        for graphs in [&mut plain, &mut checked] {
            capture(graphs, 0, |_| forward(&old))?;
        }
        drop(old);
        let new = weights(0x200);
        assert_eq!(rig.replay(&mut plain, 0, &[0])?, [0x101]);

        let feeds = [rig.tokens.upload(&[0])];
        let stale = checked.run(0, 1, &feeds, |_| forward(&new));
        assert!(matches!(
            stale,
            Err(Error::Mismatch { state: None, offset_bytes: 1, num_rows: 1, .. })
        ));
        checked.clear();
        capture(&mut checked, 0, |_| forward(&new))?;
        assert_eq!(checked.run(0, 1, &feeds, |_| forward(&new))?.to_vec(&rig.stream)?, [0x201]);
        Ok(())
    });
}

#[test]
fn checking_finds_a_host_value_that_only_the_state_depends_on() {
    Rig::on_gpu(4, |rig| {
        let state = rig.device.alloc_typed::<u32>(2, "state")?;
        let forward = |a, pass: &mut Pass| {
            rig.raw(&rig.kernels.mix, [rig.tokens.buffer(), &state], a, pass.num_rows())?;
            rig.scale(1)(pass)
        };
        let mut graphs = rig.checking(&[2]).state(&state).build()?;
        capture(&mut graphs, 0, |pass| forward(1, pass))?;
        let feeds = [rig.tokens.upload(&[0, 3])];
        graphs.run(0, 2, &feeds, |pass| forward(1, pass))?;
        assert_eq!(state.to_vec(&rig.stream)?, [0, 3]);
        assert_eq!(
            graphs.run(0, 2, &feeds, |pass| forward(2, pass)).unwrap_err().to_string(),
            "the graph of 2 rows and eager execution differ at byte 4 of `state`"
        );
        Ok(())
    });
}

#[test]
fn an_output_is_fed_back_unless_another_graph_has_overwritten_it() {
    Rig::on_gpu(4, |rig| {
        let mut graphs = rig.builder(&[2]).build()?;
        capture(&mut graphs, 2, rig.scale(2))?;
        let first = graphs.run(2, 2, &[rig.tokens.upload(&[1, 2])], no_graph)?.clone();
        let feeds = [rig.tokens.copy(&first)];
        assert_eq!(graphs.run(2, 2, &feeds, no_graph)?.to_vec(&rig.stream)?, [7, 11]);

        // SAFETY: the pass uses only the input and the allocator's buffers.
        let third = unsafe { graphs.capture_and_run(10, 2, &feeds, rig.scale(10)) }?.clone();
        assert_eq!((third.address(), third.to_vec(&rig.stream)?), (first.address(), vec![71, 111]));
        assert!(matches!(graphs.run(2, 2, &feeds, no_graph), Err(Error::StaleOutput { .. })));

        capture(&mut graphs, 3, rig.scale(3))?;
        let after_a_capture = graphs.run(2, 2, &[rig.tokens.copy(&third)], no_graph);
        assert!(matches!(after_a_capture, Err(Error::StaleOutput { .. })));
        Ok(())
    });
}

#[test]
fn a_graph_may_write_its_own_next_input() {
    Rig::on_gpu(4, |rig| {
        let (mut graphs, tokens) = (rig.builder(&[2]).build()?, rig.tokens.buffer());
        let forward = |_: &mut Pass| {
            rig.raw(&rig.kernels.scale, [tokens, tokens], 2, 2)?;
            Ok(tokens.slice(..2)?)
        };
        capture(&mut graphs, 0, forward)?;
        rig.replay(&mut graphs, 0, &[1])?;
        capture(&mut graphs, 1, forward)?;
        let output = graphs.run(1, 1, &[rig.tokens.copy(&tokens.slice(..1)?)], no_graph)?;
        assert_eq!(output.to_vec(&rig.stream)?, [7, 2 * PADDING + 1]);
        Ok(())
    });
}

#[test]
fn a_strict_cache_takes_copies_of_pinned_memory() {
    Rig::on_gpu(4, |rig| {
        let pinned = rig.device.alloc_pinned(4, "pinned")?;
        let mut graphs = rig.builder(&[1]).strict().build()?;
        capture(&mut graphs, 0, |pass| {
            let y = rig.scale(2)(pass)?;
            rig.stream.copy(&y, &pinned)?;
            Ok(rig.stream.copy(&pinned, &y).map(|()| y)?)
        })?;
        assert_eq!(rig.replay(&mut graphs, 0, &[4])?, [9]);
        Ok(())
    });
}

mod simulated {
    use crate::capture::{MIB, Rig, capture};
    use crate::on_sim;

    #[test]
    fn a_kv_pool_sized_after_the_capture_leaves_graphs_all_that_they_need() {
        on_sim(0, |sim| {
            sim.set_device_memory_bytes(64 * MIB);
            let rig = Rig::new()?;
            let mut graphs = rig.builder(&[1, 2]).build()?;
            rig.tokens.buffer().upload(&rig.stream, &[0])?;
            let before_bytes = rig.device.memory_info()?.free_bytes;
            capture(&mut graphs, 0, |pass| {
                let _scratch = rig.tensor(pass.num_rows() * MIB)?;
                rig.scale(2)(pass)
            })?;
            rig.allocator.trim()?;
            let held_bytes = graphs.memory()?.total_bytes();
            assert_eq!(held_bytes, 10 * MIB);
            let _kv_pool = rig.device.alloc(before_bytes - held_bytes, "kv pool")?;
            assert_eq!(rig.device.memory_info()?.free_bytes, 0);
            assert_eq!(rig.replay(&mut graphs, 0, &[1])?, [3]);
            assert_eq!(rig.replay(&mut graphs, 0, &[1, 2])?, [3, 5]);
            Ok(())
        });
    }
}
