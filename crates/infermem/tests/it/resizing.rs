//! Growing and shrinking a cache while it runs.

use infermem::{
    BuildError, DType, Device, KvCache, KvFormat, KvLayout, Prompt, ResizeError, Sequence,
    device::{FaultSite, Faulty, Limited, Tracked},
};

use crate::{backend, device, once};

/// Two layers, with blocks of one token that take a page in each.
fn cache(device: &Device, num_blocks: usize) -> KvCache {
    let page_bytes = device.page_bytes().unwrap();
    let layout =
        KvLayout::new(2, page_bytes / 1024, 512, DType::U8).with_format(KvFormat::FusedNhd);
    KvCache::builder(device, layout.with_block_size(1))
        .num_blocks(num_blocks)
        .resizable(8)
        .build()
        .unwrap()
}

/// Runs a prompt, and writes each token at the start of its block in the last layer.
fn prefill(cache: &mut KvCache, tokens: &[u32]) -> Sequence {
    let seq = cache.admit(Prompt::new(tokens)).unwrap();
    cache.reserve(&seq, tokens.len()).unwrap();
    let tensor = &cache.tensors(0, 1)[0];
    for (block, token) in cache.block_table(&seq, 0).unwrap().iter().zip(tokens) {
        let start = tensor.buffer().slice(block.index() * tensor.block_stride_bytes()..).unwrap();
        cache.stream(0).unwrap().upload(&[*token], &start).unwrap();
    }
    cache.commit(&seq, tokens).unwrap();
    seq
}

fn read(cache: &KvCache, seq: &Sequence) -> Vec<u32> {
    let (tensor, mut token) = (&cache.tensors(0, 1)[0], [0]);
    let blocks = cache.block_table(seq, 0).unwrap().iter();
    blocks
        .map(|block| {
            let start =
                tensor.buffer().slice(block.index() * tensor.block_stride_bytes()..).unwrap();
            cache.stream(0).unwrap().download(&start, &mut token).unwrap();
            token[0]
        })
        .collect()
}

#[test]
fn two_models_trade_memory_without_moving_live_blocks() {
    once(|| {
        let limit_bytes = 2 * (7 + 3) * device().page_bytes().unwrap();
        let shared = Device::new(Limited::new(backend(), limit_bytes));
        let (mut a, mut b) = (cache(&shared, 6), cache(&shared, 2));
        let (in_a, in_b) = (prefill(&mut a, &[1, 2]), prefill(&mut b, &[3, 4]));
        let addresses = |a: &KvCache, b: &KvCache| {
            [a, b].map(|cache| cache.tensors(0, 1)[0].buffer().address())
        };
        let before = addresses(&a, &b);
        assert!(matches!(b.resize(6), Err(ResizeError::Device(_))));

        assert!(a.resize(2).unwrap() && b.resize(6).unwrap());
        let more = prefill(&mut b, &[5, 6, 7, 8]);
        assert_eq!(
            (read(&a, &in_a), read(&b, &in_b), read(&b, &more)),
            (vec![1, 2], vec![3, 4], vec![5, 6, 7, 8])
        );
        assert_eq!((addresses(&a, &b), a.tensors(0, 0)[0].shape()[0]), (before, 3));
    });
}

#[test]
fn shrinking_finishes_once_the_blocks_and_tensors_are_let_go() {
    once(|| {
        let tracked = Tracked::new(backend());
        let device = Device::new(tracked.clone());
        let num_pages = || tracked.stats().live_bytes / device.page_bytes().unwrap();
        let mut cache = cache(&device, 8);
        let seq = prefill(&mut cache, &[1, 2, 3, 4]);

        assert_eq!(
            (cache.resize(2).unwrap(), num_pages(), read(&cache, &seq)),
            (false, 10, vec![1, 2, 3, 4])
        );
        cache.release(seq).unwrap();
        let held = cache.tensors(0, 0)[0].clone();
        assert_eq!((cache.resize(2).unwrap(), num_pages()), (false, 8));
        drop(held);
        assert_eq!((cache.resize(2).unwrap(), num_pages()), (true, 6));
        assert_eq!(cache.probe(Prompt::new(&[1, 2])), Ok(1));
    });
}

#[test]
fn failing_each_page_of_a_growth_in_turn_changes_nothing() {
    once(|| {
        let tracked = Tracked::new(backend());
        let faulty = Faulty::new(tracked.clone());
        let mut cache = cache(&Device::new(faulty.clone()), 2);
        let (seq, used_bytes) = (prefill(&mut cache, &[1, 2]), tracked.stats().live_bytes);
        for n in 0..4 {
            faulty.fail_nth(FaultSite::Allocate, n);
            assert!(matches!(cache.resize(4), Err(ResizeError::Device(_))));
            assert_eq!((cache.num_blocks(), tracked.stats().live_bytes), (2, used_bytes));
        }
        assert!(cache.resize(4).unwrap());
        assert_eq!(read(&cache, &seq), [1, 2]);
    });
}

#[test]
fn what_cannot_be_resized_says_why() {
    once(|| {
        let device = device();
        for num_blocks in [0, 9, usize::MAX] {
            assert!(matches!(
                cache(&device, 2).resize(num_blocks),
                Err(ResizeError::OutOfRange { .. })
            ));
        }
        let builder = || KvCache::builder(&device, KvLayout::mla(1, 8, DType::U8));
        assert!(matches!(
            builder().num_blocks(2).build().unwrap().resize(1),
            Err(ResizeError::Fixed)
        ));
        let adopted =
            builder().storage([device.alloc(4096, "ours").unwrap()]).resizable(64).build();
        assert!(matches!(adopted, Err(BuildError::ResizableStorage)));
    });
}
