//! The bytes of shards' blocks, against a model that fills them an element at a time.

mod naive;

use std::hash::{BuildHasher, RandomState};

use infermem_dtype::DType::{BF16, F32, U8};
use infermem_model::{Array, KvFormat, KvLayout, Layer, LayerSpec, LayoutError, Sharding, Span};
use rstest::rstest;

use self::naive::{Blocks, FORMATS, Model};
use crate::models::named;

/// Numbers of heads, and the numbers of shards that suit them all.
const SIZES: [(&[usize], &[usize]); 2] = [(&[1, 2, 4, 8], &[1, 2, 4, 8]), (&[1, 6], &[1, 2, 3, 6])];

/// Visits models of both forms in every format, each with the numbers of shards that suit it.
fn each_model(has_opaque_states: bool, mut visit: impl FnMut(&Model, &[usize])) {
    let mut rng = fastrand::Rng::with_seed(7);
    for format in FORMATS {
        for (heads, shards) in SIZES.repeat(3) {
            visit(&Model::short(&mut rng, format, heads, has_opaque_states), shards);
            visit(&Model::from_specs(&mut rng, format, heads), shards);
        }
    }
}

fn all_blocks(model: &Model, num_shards: usize) -> Vec<Blocks> {
    (0..num_shards).map(|shard| model.blocks(shard, num_shards)).collect()
}

#[test]
fn unwritten_bytes_are_the_padding_and_the_slots_of_later_tokens() {
    each_model(true, |model, shard_counts| {
        for &num_shards in shard_counts {
            let sharding = model.layout.sharding(num_shards).unwrap();
            let placement = model.layout.shard(num_shards).unwrap().placement().unwrap();
            assert_eq!(sharding.placement(), &placement);
            for (group, block) in model.blocks(0, num_shards).iter().enumerate() {
                for num_tokens in (0..=model.layout.block_size() + 1).chain([usize::MAX]) {
                    let ranges = sharding.unwritten(group, num_tokens);
                    assert!(ranges.iter().all(|range| !range.is_empty()));
                    assert!(ranges.is_sorted_by(|a, b| a.end < b.start), "{ranges:?}");
                    let is_unwritten = |&at: &usize| {
                        block[at].is_none_or(|byte| byte.token.is_some_and(|t| t >= num_tokens))
                    };
                    let right = (0..block.len()).filter(is_unwritten);
                    assert!(ranges.into_iter().flatten().eq(right), "{num_tokens} in {model:?}");
                }
            }
        }
    });
}

#[test]
fn the_first_replica_is_the_lowest_shard_with_the_same_bytes() {
    each_model(true, |model, shard_counts| {
        for &num_shards in shard_counts {
            let sharding = model.layout.sharding(num_shards).unwrap();
            let shards = all_blocks(model, num_shards);
            for (shard, blocks) in shards.iter().enumerate() {
                for (group, block) in blocks.iter().enumerate() {
                    let right = shards.iter().position(|other| other[group] == *block).unwrap();
                    assert_eq!(sharding.first_replica(group, shard), right, "{model:?}");
                }
            }
        }
    });
}

/// Carries out the copies between two shardings, and checks every byte.
fn check_pieces(model: &Model, from: &(Sharding, Vec<Blocks>), to: &(Sharding, Vec<Blocks>)) {
    let ((source, old), (target, right)) = (from, to);
    let pieces = target.pieces_from(source).unwrap();
    let mut built = right.clone();
    built.iter_mut().flatten().for_each(|block| block.fill(None));
    for piece in &pieces {
        let (from, to) = (piece.from, piece.to);
        assert_eq!(source.placement().groups()[from.group], target.placement().groups()[to.group]);
        assert!(old.len() != right.len() || from == to, "{piece:?}");
        for at in 0..piece.len_bytes {
            let byte = old[from.shard][from.group][from.offset_bytes + at].expect("no padding");
            assert_eq!(built[to.shard][to.group][to.offset_bytes + at].replace(byte), None);
        }
    }
    assert!(built == *right, "{} to {} shards of {model:?}", old.len(), right.len());
    for (first, next) in pieces.iter().zip(&pieces[1..]) {
        let is_joined = [(first.from, next.from), (first.to, next.to)].iter().all(|(a, b)| {
            (a.shard, a.group, a.offset_bytes + first.len_bytes)
                == (b.shard, b.group, b.offset_bytes)
        });
        assert!(first.to < next.to && !is_joined, "{first:?}, {next:?}");
    }
}

#[test]
fn pieces_put_every_head_in_its_place() {
    let mut num_regrouped = 0;
    each_model(false, |model, shard_counts| {
        let side =
            |&count: &usize| (model.layout.sharding(count).unwrap(), all_blocks(model, count));
        let sides = Vec::from_iter(shard_counts.iter().map(side));
        for (from, to) in sides.iter().flat_map(|from| sides.iter().map(move |to| (from, to))) {
            check_pieces(model, from, to);
            num_regrouped += usize::from(from.0.placement().groups() != to.0.placement().groups());
        }
    });
    assert!(num_regrouped > 20, "only {num_regrouped} pairs group their layers differently");
}

#[test]
fn equal_numbers_of_shards_need_no_heads() {
    each_model(true, |model, shard_counts| {
        let side =
            (model.layout.sharding(shard_counts[2]).unwrap(), all_blocks(model, shard_counts[2]));
        check_pieces(model, &side, &side);
    });
}

#[test]
fn a_plain_models_whole_block_is_all_written_and_one_copy() {
    let sharding = named("Llama-3.1-70B").sharding(2).unwrap();
    assert_eq!(sharding.unwritten(0, usize::MAX), []);
    let pieces = sharding.pieces_from(&sharding).unwrap();
    let lens = Vec::from_iter(pieces.iter().map(|piece| piece.len_bytes));
    assert_eq!(lens, [sharding.placement().bytes_per_block(); 2]);
}

fn with_scale(num_kv_heads: usize, scale: Array) -> KvLayout {
    let spec = LayerSpec::new(Span::Full, [Array::kv(num_kv_heads, 4, U8), scale]);
    KvLayout::from_specs([LayerSpec::none(), spec]).with_block_size(4)
}

fn scale(shape: &[usize]) -> Array {
    Array::per_block("scale", shape, F32)
}

#[rstest]
#[case::latent(KvLayout::mla(2, 8, BF16), [0, 0, 0, 0])]
#[case::two_heads(KvLayout::new(2, 2, 8, BF16), [0, 0, 2, 2])]
#[case::a_scale_for_all_heads(with_scale(2, scale(&[1])), [0, 0, 2, 2])]
#[case::a_scale_with_more_heads(with_scale(1, scale(&[2])), [0, 0, 2, 2])]
#[case::a_scale_for_each_shard(with_scale(1, scale(&[])), [0, 1, 2, 3])]
fn replicas_repeat_every_tensor(#[case] layout: KvLayout, #[case] right: [usize; 4]) {
    let sharding = layout.sharding(4).unwrap();
    assert_eq!([0, 1, 2, 3].map(|shard| sharding.first_replica(0, shard)), right);
}

#[rstest]
#[case::no_dimension(with_scale(8, scale(&[])), 2, 4, "`scale` of layer 1")]
#[case::no_dimension_a_token(with_scale(8, Array::per_token("s", &[], F32)), 4, 2, "no dimension")]
#[case::one_scale_a_shard(with_scale(8, scale(&[1])), 4, 2, "from 4 shards to 2")]
#[case::too_few_scales(with_scale(8, scale(&[2])), 4, 2, "fewer heads than K and V")]
#[case::shards_that_straddle(with_scale(6, scale(&[1])), 2, 3, "fewer heads than K and V")]
#[case::state(
    KvLayout::new(2, 4, 4, BF16).with_layers([Layer::Full, Layer::Recurrent { state_bytes: 64 }]),
    1, 2, "`Layer::Recurrent`"
)]
fn bytes_that_belong_to_no_known_head_are_refused(
    #[case] layout: KvLayout,
    #[case] from: usize,
    #[case] to: usize,
    #[case] words: &str,
) {
    let (source, target) = (layout.sharding(from).unwrap(), layout.sharding(to).unwrap());
    let error = target.pieces_from(&source).unwrap_err();
    assert!(matches!(error, LayoutError::CannotReshard { .. }));
    assert!(error.to_string().contains(words), "{error}");
    assert!(source.pieces_from(&source).is_ok());
}

#[rstest]
#[case::split(with_scale(8, scale(&[1])), 2, &[0, 0, 0, 0, 1, 1, 1, 1])]
#[case::joined_replicas(with_scale(2, scale(&[1])), 4, &[0, 2])]
#[case::replicated(with_scale(8, scale(&[]).replicated()), 4, &[0, 2])]
fn a_scale_for_all_heads_comes_from_a_shard_that_had_those_heads(
    #[case] layout: KvLayout,
    #[case] from: usize,
    #[case] right: &[usize],
) {
    let target = layout.sharding(right.len()).unwrap();
    let at = target.placement().tensors(1)[2].offset_bytes;
    let mut pieces = target.pieces_from(&layout.sharding(from).unwrap()).unwrap();
    pieces.retain(|piece| piece.to.offset_bytes + piece.len_bytes > at);
    assert_eq!(Vec::from_iter(pieces.iter().map(|piece| piece.from.shard)), right);
}

#[test]
fn another_layout_and_numbers_out_of_range_cause_no_panic() {
    let layout = KvLayout::new(2, 4, 8, BF16);
    let sharding = layout.sharding(2).unwrap();
    for (other, right) in [
        (layout.clone().with_format(KvFormat::Hnd), "format"),
        (layout.clone().with_block_size(8), "block_size"),
        (layout.shard(2).unwrap(), "num_kv_heads"),
        (KvLayout::new(1, 4, 8, BF16), "num_layers"),
    ] {
        let error = sharding.pieces_from(&other.sharding(2).unwrap()).unwrap_err();
        assert!(
            matches!(error, LayoutError::OtherLayout { field, .. } if field == right),
            "{error}"
        );
    }
    assert!(matches!(layout.sharding(0), Err(LayoutError::OutOfRange { .. })));
    assert!(matches!(layout.sharding(3), Err(LayoutError::UnevenShards { .. })));
    assert!(sharding.unwritten(1, 16).into_iter().flatten().eq(0..2048));
    assert_eq!([sharding.first_replica(1, 1), sharding.first_replica(0, 9)], [1, 9]);
}

#[test]
fn a_shard_remembers_their_number_but_equals_a_model_of_its_size() {
    let (whole, small) = (KvLayout::new(2, 8, 8, BF16), KvLayout::new(2, 4, 8, BF16));
    let (shard, hasher) = (whole.shard(2).unwrap(), RandomState::new());
    assert_eq!([whole.shard_of(), shard.shard_of(), shard.shard(4).unwrap().shard_of()], [1, 2, 8]);
    assert_eq!(shard, small);
    assert_eq!(hasher.hash_one(&shard), hasher.hash_one(&small));
    assert_eq!(shard.describe(1), small.describe(1));

    for shard in [shard, named("Qwen3-Next").shard(2).unwrap()] {
        let changed = shard.with_dtype(F32).with_format(KvFormat::Hnd).with_block_size(8);
        let changed = changed.with_checkpoint_tokens(64).with_chosen_block_size(32);
        assert_eq!(changed.with_layers([Layer::Full]).shard_of(), 2);
    }
}

#[test]
fn a_sharding_goes_to_other_threads() {
    let sharding = KvLayout::mla(1, 8, BF16).sharding(2).unwrap();
    let first = std::thread::scope(|scope| scope.spawn(|| sharding.first_replica(0, 1)).join());
    assert_eq!(first.unwrap(), 0);
}
