//! Plans, reports, configs and buffers that do not belong together.

use std::task::Poll;

use infermem::StridedBuffer;
use infermem::device::StreamMode;
use infermem::kv::KvManager;
use infermem::tier::{Medium, PlanError, SetupError, TierConfig, TieredManager, Worker};
use rstest::rstest;

use super::engine::{Engine, config, empty_stores, four_heads, manager, stores_with};
use super::rank::{NUM_BLOCKS, decode};
use super::rig::{BLOCK_BYTES, BLOCK_SIZE, P, WINDOW};
use super::store::TestStore;
use crate::{device, once};

fn usual() -> TierConfig {
    config(&four_heads())
}

#[test]
fn a_skipped_or_repeated_plan_is_refused_and_changes_nothing() {
    once(|| {
        let mut engine = Engine::over(&stores_with(P));
        let seq = engine.plan_load(P);
        let plans = [(); 2].map(|()| engine.kv.take_transfers());
        for rank in &mut engine.ranks {
            let mut start = |at: usize| match rank.worker.start(&plans[at]) {
                Ok(()) => 0,
                Err(PlanError::OutOfOrder { number, expected, .. }) => {
                    number as i64 - expected as i64
                }
                Err(error) => panic!("{error}"),
            };
            assert_eq!([1, 0, 0, 1, 0].map(&mut start), [1, 0, -1, 0, -2]);
        }
        assert_eq!((engine.loaded(&seq, P), engine.stats().loaded_blocks), (8, 4));
    });
}

#[test]
fn a_repeated_report_does_not_stand_in_for_another_ranks() {
    once(|| {
        let mut engine = Engine::over(&stores_with(P));
        let seq = engine.plan_load(P);
        engine.ranks[1].is_stalled = true;
        engine.wait_for(|it| it.stats().loaded_blocks == 2);
        engine.exchange();
        let again = engine.received.iter().flatten().map(decode);
        // A refusal would do as well.
        _ = engine.kv.finish_transfers(again);
        assert_eq!(engine.kv.poll_load(&seq), Ok(Poll::Pending));

        engine.ranks[1].is_stalled = false;
        assert_eq!(engine.loaded(&seq, P), 8);
        engine.release_last(seq);
    });
}

#[test]
fn a_repeated_report_does_not_turn_the_statistics_back() {
    once(|| {
        let mut engine = Engine::over(&empty_stores());
        engine.persist(P);
        _ = engine.kv.finish_transfers(engine.received[0].iter().map(decode));
        assert_eq!(engine.stats().saved_blocks, 4);
    });
}

#[test]
fn the_report_after_a_skipped_one_is_refused() {
    once(|| {
        let mut engine = Engine::over(&stores_with(P));
        let _loading = engine.plan_load(P);
        engine.exchange();
        let [_lost, next] = [(); 2].map(|()| engine.ranks[1].worker.poll());
        assert!(engine.kv.finish_transfers([next]).is_err());
    });
}

#[rstest]
#[case::weights(usual().fingerprint(b"other weights"))]
#[case::layout(config(&four_heads().with_layers(WINDOW)))]
#[case::host_memory(usual().host_bytes(BLOCK_BYTES))]
#[case::swap_space(usual().swap_bytes(0))]
#[case::staging(usual().staging_bytes(0))]
#[case::stores(usual().store(Medium::Remote))]
fn plans_and_reports_of_another_config_are_refused(#[case] other: TierConfig) {
    once(|| {
        let (mut engine, mut other) = (Engine::over(&stores_with(P)), manager(&other));
        let worker = &mut engine.ranks[0].worker;
        assert_eq!(worker.start(&other.take_transfers()), Err(PlanError::OtherConfig));
        let report = worker.poll();
        assert_eq!(other.finish_transfers([report.clone()]), Err(PlanError::OtherConfig));
        engine.kv.finish_transfers([report]).unwrap();
        assert_eq!(engine.run(P), 8);
    });
}

#[test]
fn a_new_scheduler_and_the_old_ones_workers_refuse_each_other() {
    once(|| {
        let (mut engine, mut other) = (Engine::over(&empty_stores()), manager(&usual()));
        (0..2).for_each(|_| engine.exchange());
        let worker = &mut engine.ranks[0].worker;
        assert!(worker.start(&other.take_transfers()).is_err());
        assert_eq!(other.finish_transfers([worker.poll()]), Err(PlanError::OtherScheduler));
    });
}

#[test]
fn the_reports_of_another_schedulers_workers_do_not_end_a_load() {
    once(|| {
        let stores = stores_with(P);
        let [mut ours, mut theirs] = [(); 2].map(|()| Engine::over(&stores));
        assert_eq!(theirs.run(P), 8);
        let seq = ours.plan_load(P);
        ours.ranks.iter_mut().for_each(|rank| rank.is_stalled = true);
        theirs.received.iter().for_each(|_| ours.exchange());
        let taken = ours.kv.finish_transfers(theirs.received.iter().flatten().map(decode));
        assert_eq!(ours.kv.poll_load(&seq), Ok(Poll::Pending));
        assert_eq!(taken, Err(PlanError::OtherScheduler));
    });
}

#[rstest]
#[case::no_rank(&[], (128, 128), &[Medium::Disk], "number of ranks")]
#[case::rank_too_high(&[2], (128, 128), &[Medium::Disk], "rank 2 is not in 0..2")]
#[case::rank_twice(&[0, 0], (128, 128), &[Medium::Disk], "rank 0 is not in 1..2")]
#[case::small_blocks(&[0], (64, 128), &[Medium::Disk], "bytes of a block: got 64")]
#[case::short_stride(&[0], (128, 64), &[Medium::Disk], "stride of a buffer: got 64")]
#[case::no_store(&[0], (128, 128), &[], "stores: got []")]
#[case::other_store(&[0], (128, 128), &[Medium::Remote], "stores: got [Remote]")]
fn a_worker_that_does_not_fit_the_config_is_refused(
    #[case] ranks: &[usize],
    #[case] sizes: (usize, usize),
    #[case] stores: &[Medium],
    #[case] expected: &str,
) {
    once(|| {
        let (device, mut builder) = (device(), Worker::builder(&usual()));
        let stream = device.stream(StreamMode::Queued).unwrap();
        let memory = device.alloc(4096, "blocks").unwrap();
        for &rank in ranks {
            builder =
                builder.rank(rank, &stream, [StridedBuffer::new(memory.clone(), sizes.0, sizes.1)]);
        }
        let builder = stores.iter().fold(builder, |with, &it| with.store(TestStore::new(it)));
        let error = builder.build().unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    });
}

#[test]
fn a_buffer_too_short_for_the_pool_fails_its_transfers_and_nothing_else() {
    once(|| {
        let mut engine = Engine::over(&empty_stores());
        // It has room for only the null block.
        let short = engine.ranks[1].block(0);
        let buffers = || [StridedBuffer::new(short.clone(), BLOCK_BYTES, BLOCK_BYTES)];
        let worker = &mut engine.ranks[1].worker;
        assert!(matches!(
            worker.set_buffers(0, buffers()),
            Err(SetupError::WrongRank { rank: 0, .. })
        ));
        worker.set_buffers(1, buffers()).unwrap();
        engine.run(P);
        assert_eq!(engine.flush().unwrap_err().medium, Medium::Disk);
        engine.assert_at_rest();
        assert_eq!(Engine::over(&engine.stores).run(P), 0);
    });
}

#[test]
fn a_manager_that_does_not_fit_the_config_is_refused() {
    let builder = || usual().manager(NUM_BLOCKS).unwrap();
    for (builder, expected) in [
        (usual().configure(KvManager::builder(NUM_BLOCKS, 2 * BLOCK_SIZE)).unwrap(), "block size"),
        (config(&four_heads().with_layers(WINDOW)).manager(NUM_BLOCKS).unwrap(), "layer groups"),
        (builder().num_tiers(0), "number of stores"),
        (builder().host_blocks(1), "host blocks"),
    ] {
        let error = TieredManager::new(builder.build().unwrap(), &usual()).unwrap_err();
        assert!(matches!(error, SetupError::Mismatch { what, .. } if what == expected), "{error}");
    }
    let error = manager(&usual()).replace_worker(2).unwrap_err();
    assert!(matches!(error, SetupError::WrongRank { rank: 2, .. }), "{error}");
}
