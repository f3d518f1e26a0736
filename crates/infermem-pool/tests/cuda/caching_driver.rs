//! The caching allocator under the simulator's schedules and failures.

mod simulated {

    use infermem_device::StreamMode::Queued;
    use rstest::rstest;

    use crate::caching::Growth::{self, Pages, Segments};
    use crate::caching::streams::{CORRECT, Program, count_wrong_reads};
    use crate::caching::{builder, set_up};
    use crate::{HARNESS, device, thoroughly};

    const ATTRIBUTE_VIRTUAL_MEMORY: u32 = 102;

    #[rstest]
    fn no_schedule_shows_early_reuse(#[values(Pages, Segments)] growth: Growth) {
        let mut num_waits = 0;
        for seed in 0..32 {
            HARNESS.with_seed(seed, |_| {
                let limit_bytes = if seed % 2 == 0 { 2 << 20 } else { 64 << 20 };
                let allocator =
                    builder(&device(), growth).limit_bytes(limit_bytes).build().unwrap();
                assert_eq!(count_wrong_reads(&allocator, seed, CORRECT), 0);
                num_waits += allocator.stats().num_stream_waits;
            });
        }
        assert!(num_waits > 0, "no program ran short of memory");
    }

    #[rstest]
    #[case::the_wrong_stream(Program { names_its_stream: false, ..CORRECT })]
    #[case::no_record_stream(Program { records_other_streams: false, ..CORRECT })]
    fn the_same_programs_show_early_reuse_when_they_misinform(#[case] program: Program) {
        let mut num_caught = 0;
        for seed in 0..8 {
            HARNESS.with_seed(seed, |_| {
                // Segments stay without `trim`, so the damage is wrong bytes and not a fault.
                let allocator = builder(&device(), Segments).build().unwrap();
                let program = Program { trims: false, ..program };
                num_caught += usize::from(count_wrong_reads(&allocator, seed, program) > 0);
            });
        }
        assert!(num_caught >= 4, "only {num_caught} of 8 seeds showed it");
    }

    #[test]
    fn growing_by_a_gibibyte_takes_at_most_40_calls() {
        HARNESS.with_seed(0, |sim| {
            let (stream, allocator) = set_up(Queued, builder(&device(), Pages));
            let before = sim.total_calls();
            let _buffer = allocator.alloc(&stream, 1 << 30, "large").unwrap();
            assert!(sim.total_calls() - before <= 40, "{} calls", sim.total_calls() - before);
        });
    }

    /// One page in 48 stays live, in what was a single buffer of 256 pages.
    #[rstest]
    #[case::in_mappings_of_32_pages(usize::MAX, 6 * 32)]
    #[case::page_by_page_under_a_limit(512 << 20, 6)]
    fn what_it_counts_as_given_back_is_free_on_the_gpu(
        #[case] limit_bytes: usize,
        #[case] num_pages_kept: usize,
    ) {
        const PAGE: usize = 2 << 20;
        HARNESS.with_seed(0, |_| {
            let (stream, allocator) =
                set_up(Queued, builder(&device(), Pages).limit_bytes(limit_bytes));
            let alloc = |num_pages| allocator.alloc(&stream, num_pages * PAGE, "x").unwrap();
            let reserved_pages = || {
                let info = stream.device().memory_info().unwrap();
                assert_eq!(allocator.stats().reserved_bytes, info.total_bytes - info.free_bytes);
                allocator.stats().reserved_bytes / PAGE
            };
            drop(alloc(256));
            let small = Vec::from_iter((0..256).map(|_| alloc(1)));
            let kept = Vec::from_iter(small.into_iter().step_by(48));
            // Too long for any hole, so it sheds what it can.
            let long = alloc(200);
            assert!(reserved_pages() < 256 + 185);
            drop(long);
            allocator.trim().unwrap();
            assert_eq!(reserved_pages(), num_pages_kept);
            drop(kept);
            allocator.trim().unwrap();
            assert_eq!(reserved_pages(), 0);
        });
    }

    #[test]
    fn one_stream_makes_no_driver_call_once_it_is_warm() {
        HARNESS.with_seed(0, |sim| {
            let (stream, allocator) = set_up(Queued, builder(&device(), Pages));
            let pass = || {
                drop(
                    [1 << 20, 300, 3 << 20].map(|len| allocator.alloc(&stream, len, "x").unwrap()),
                );
                sim.total_calls()
            };
            assert_eq!(pass(), pass());
        });
    }

    #[test]
    fn a_gpu_with_no_virtual_memory_gets_segments_and_a_smaller_one_when_short() {
        HARNESS.with_seed(0, |sim| {
            sim.set_device_attribute(ATTRIBUTE_VIRTUAL_MEMORY, 0);
            sim.set_device_memory_bytes(48 << 20);

            let (stream, allocator) = set_up(Queued, builder(&device(), Pages));
            let _live = [30 << 20, 4 << 20].map(|len| allocator.alloc(&stream, len, "x").unwrap());
            assert_eq!(allocator.stats().reserved_bytes, 36 << 20);
        });
    }

    #[rstest]
    fn a_failed_driver_call_leaks_nothing(#[values(Pages, Segments)] growth: Growth) {
        thoroughly(|| {
            let device = device();
            let allocator = builder(&device, growth).limit_bytes(2 << 20).build().unwrap();
            for tag in 1..=2u8 {
                let stream = device.stream(Queued).unwrap();
                let buffer = allocator.alloc(&stream, 2 << 20, "all").unwrap();
                let head = buffer.slice(..4).unwrap().typed::<u8>().unwrap();
                stream.memset(&head, tag).unwrap();
                assert_eq!(head.to_vec(&stream).unwrap(), [tag; 4]);
            }
            assert_eq!(allocator.trim().unwrap(), 2 << 20);
        });
    }
}
