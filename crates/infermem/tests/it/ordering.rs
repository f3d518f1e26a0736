//! Block copies, in order with the engine's kernels and in spite of failures.

use infermem::{
    DType, Device, KvCache, KvLayout, Metadata, PrepareError, Prompt, Sequence,
    device::{Error, FaultSite, Faulty, StreamMode},
};

use crate::{backend, device, thoroughly};

fn layout() -> KvLayout {
    KvLayout::new(1, 1, 1, DType::F32).with_block_size(2)
}

/// Queues the first token's K and V, as 7, and gives a fork that has reserved the second.
fn fork_after_one_token(cache: &mut KvCache) -> Sequence {
    let parent = cache.admit(Prompt::new(&[1])).unwrap();
    cache.reserve(&parent, 1).unwrap();
    for shard in 0..cache.num_shards() {
        for tensor in cache.tensors(shard, 0) {
            cache.stream(shard).unwrap().upload(&[0.0f32, 0.0, 7.0], tensor.buffer()).unwrap();
        }
    }
    cache.commit(&parent, &[1]).unwrap();
    let fork = cache.fork(&parent).unwrap();
    cache.reserve(&fork, 1).unwrap();
    fork
}

fn assert_copied(cache: &KvCache) {
    for shard in 0..cache.num_shards() {
        for tensor in cache.tensors(shard, 0) {
            let values =
                tensor.buffer().typed::<f32>().unwrap().to_vec(cache.stream(shard).unwrap());
            assert_eq!(values.unwrap(), [0.0, 0.0, 7.0, 0.0, 7.0, 0.0]);
        }
    }
}

#[test]
fn copies_wait_their_turn_on_the_engines_stream() {
    thoroughly(|| {
        let device = device();
        let stream = device.stream(StreamMode::Queued).unwrap();
        let mut cache = KvCache::builder(&device, layout())
            .num_blocks(2)
            .streams([stream.clone()])
            .build()
            .unwrap();
        let hold = stream.hold().unwrap();
        let fork = fork_after_one_token(&mut cache);
        cache.prepare([&fork], &mut Metadata::new()).unwrap();
        drop(hold);
        assert_copied(&cache);
    });
}

#[test]
fn claimed_storage_is_closed_to_everything_else() {
    let devices = [Device::host(), Device::host()];
    let layout = KvLayout::new(40, 2, 1, DType::F32);
    let cache = KvCache::sharded(&devices, layout).num_blocks(2).build().unwrap();
    let read = |shard, layer| cache.tensors(shard, layer)[1].buffer().map(|_: &[u8]| ());
    for (shard, layer) in [(0, 0), (1, 39)] {
        let inside = cache.with_storage_claimed(|| read(shard, layer)).unwrap();
        assert!(matches!(inside, Err(Error::WouldDeadlock)));
        read(shard, layer).unwrap();
    }
}

#[test]
fn a_step_whose_copy_failed_can_be_prepared_again() {
    for n in 0..2 {
        thoroughly(|| {
            let faulty = Faulty::new(backend());
            let devices = [(); 2].map(|()| Device::new(faulty.clone()));
            let mut cache = KvCache::sharded(&devices, layout()).num_blocks(2).build().unwrap();
            let fork = fork_after_one_token(&mut cache);

            faulty.fail_nth(FaultSite::Submit, n);
            assert!(matches!(
                cache.prepare([&fork], &mut Metadata::new()),
                Err(PrepareError::Device(_))
            ));
            assert!(cache.commit(&fork, &[2]).is_err());
            assert_eq!(cache.prepare([&fork], &mut Metadata::new()).unwrap().num_tokens, 1);
            assert_copied(&cache);
        });
    }
}
