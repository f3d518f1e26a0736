//! What the manager asks of the heap, by a counting allocator.

use std::time::Duration;

use fastrand::Rng;
use infermem_kv::{Group, KvManager, Metadata, Prompt, Sequence};
use rstest::rstest;

const BLOCK_SIZE: usize = 16;

fn prefill(kv: &mut KvManager, tokens: &[u32]) -> Sequence {
    let seq = kv.admit(Prompt::new(tokens)).unwrap();
    let new = &tokens[kv.num_committed(&seq).unwrap()..];
    kv.reserve(&seq, new.len()).unwrap();
    let _ = kv.take_copies();
    kv.commit(&seq, new).unwrap();
    seq
}

#[rstest]
#[case::full([Group::Full])]
#[case::hybrid([Group::Full, Group::Window { window_tokens: 40 }, Group::Recurrent { checkpoint_tokens: 64 }])]
fn decoding_in_a_full_pool_allocates_nothing<const N: usize>(#[case] groups: [Group; N]) {
    const BATCH: usize = 256;
    const WIDTH: usize = 20;
    let mut kv = KvManager::builder(N * BATCH * 24, BLOCK_SIZE).groups(groups).build().unwrap();
    let mut outputs = [(); N].map(|()| (vec![0; BATCH * WIDTH], vec![0; BATCH]));
    let mut metadata =
        outputs.each_mut().map(|(t, s)| Metadata::new().block_tables(t, WIDTH).slot_mapping(s));

    for round in 0..6 {
        let prompt = |row| vec![(round * BATCH + row) as u32; 1 + row % 32];
        let batch: Vec<_> = (0..BATCH).map(|row| prefill(&mut kv, &prompt(row))).collect();
        let evicted_before = kv.stats().evicted_blocks;
        let heap = allocation_counter::measure(|| {
            for step in 0..280 {
                kv.advance(Duration::from_millis(20 * (round as u64 * 280 + step)));
                batch.iter().for_each(|seq| kv.reserve(seq, 1).unwrap());
                kv.prepare(&batch, &mut metadata).unwrap();
                batch.iter().for_each(|seq| kv.commit(seq, &[0]).unwrap());
            }
        });
        if round >= 4 {
            assert!(kv.stats().evicted_blocks - evicted_before > 4000);
            assert_eq!(heap.count_total, 0, "in round {round}");
        }
        batch.into_iter().for_each(|seq| kv.release(seq).unwrap());
    }
}

#[test]
fn memory_stays_flat_over_ten_passes_of_a_trace() {
    let mut kv = KvManager::new(2000, BLOCK_SIZE).unwrap();
    let mut num_requests = 0;
    let mut pass = || {
        let (mut rng, mut chats) = (Rng::with_seed(1), vec![Vec::new(); 64]);
        for _ in 0..2000 {
            let chat = &mut chats[rng.usize(..64)];
            chat.truncate(if rng.u8(..4) == 0 { rng.usize(..100) } else { 4000 });
            chat.extend(std::iter::repeat_n(rng.u32(..), rng.usize(1..600)));
            num_requests += 1;
            kv.advance(Duration::from_secs(num_requests));
            let seq = prefill(&mut kv, chat);
            kv.release(seq).unwrap();
        }
    };
    pass();
    let growth = allocation_counter::measure(|| (1..10).for_each(|_| pass())).bytes_current;
    // The queues of the classes may each double once more. One leaked byte a request would show.
    assert!(growth < 18_000, "{growth} bytes");
}
