use infermem_kv::naive::{Block, NaiveBlockAllocator, NaiveError};
use rstest::rstest;

#[derive(Clone, Copy)]
enum Kind {
    Mutable,
    Immutable,
}

struct Fixture {
    allocator: NaiveBlockAllocator,
    kind: Kind,
    token_ids: Vec<u32>,
}

impl Fixture {
    /// An allocator with every block taken, and those blocks.
    fn full(kind: Kind, num_blocks: usize, block_size: usize) -> (Self, Vec<Block>) {
        let allocator = NaiveBlockAllocator::new(num_blocks, block_size).unwrap();
        assert_eq!(allocator.num_free_blocks(), num_blocks);
        let mut fixture = Self { allocator, kind, token_ids: (0..block_size as u32).collect() };
        let blocks = (0..num_blocks).map(|_| fixture.allocate().unwrap()).collect();
        (fixture, blocks)
    }

    fn allocate(&mut self) -> Result<Block, NaiveError> {
        match self.kind {
            Kind::Mutable => self.allocator.allocate_mutable_block(None),
            Kind::Immutable => self.allocator.allocate_immutable_block(None, &self.token_ids),
        }
    }
}

fn is_full<T>(result: Result<T, NaiveError>) -> bool {
    matches!(result, Err(NaiveError::NoFreeBlocks { .. }))
}

fn ids(blocks: &[Block]) -> Vec<Option<usize>> {
    blocks.iter().map(|block| block.block_id().map(|id| id.index())).collect()
}

#[rstest]
fn a_full_pool_refuses_until_a_block_is_freed_and_then_gives_that_block(
    #[values(Kind::Mutable, Kind::Immutable)] kind: Kind,
    #[values(1, 1024)] num_blocks: usize,
    #[values(1, 16)] block_size: usize,
) {
    let (mut fixture, mut blocks) = Fixture::full(kind, num_blocks, block_size);
    assert_eq!(ids(&blocks), (1..=num_blocks).map(Some).collect::<Vec<_>>(), "nothing is merged");
    assert!(is_full(fixture.allocate()));

    let mut block = blocks.pop().unwrap();
    for _ in 0..100 {
        let id = block.block_id();
        fixture.allocator.free(&mut block).unwrap();
        assert_eq!(block.block_id(), None);
        assert_eq!(fixture.allocator.free(&mut block), Err(NaiveError::NotAllocated));
        block = fixture.allocate().unwrap();
        assert_eq!(block.block_id(), id);
        assert!(is_full(fixture.allocate()));
    }
}

#[rstest]
fn the_free_count_rises_with_each_free(
    #[values(Kind::Mutable, Kind::Immutable)] kind: Kind,
    #[values(1, 1024)] num_blocks: usize,
    #[values(1, 16)] block_size: usize,
) {
    let (Fixture { mut allocator, .. }, blocks) = Fixture::full(kind, num_blocks, block_size);
    for (num_freed, mut block) in blocks.into_iter().enumerate() {
        assert_eq!(allocator.num_free_blocks(), num_freed);
        allocator.free(&mut block).unwrap();
    }
    assert_eq!(allocator.num_free_blocks(), num_blocks);
}

#[test]
fn a_fork_shares_the_whole_chain_and_copies_on_write() {
    let mut allocator = NaiveBlockAllocator::new(4, 2).unwrap();
    let mut chain = allocator.allocate_immutable_blocks(None, &[1, 2, 3, 4, 5]).unwrap();
    let mut fork = allocator.fork(&chain[2]).unwrap();
    assert_eq!((ids(&fork), allocator.num_free_blocks()), (ids(&chain), 1));

    allocator.append_token_ids(&mut fork[2], &[6]).unwrap();
    allocator.append_token_ids(&mut chain[2], &[7]).unwrap();
    assert_eq!((fork[2].token_ids(), chain[2].token_ids()), (&[5, 6][..], &[5, 7][..]));
    let copies = allocator.drain_copies();
    let pairs: Vec<_> = copies.iter().map(|c| (Some(c.source), Some(c.destination))).collect();
    assert_eq!(pairs, [(chain[2].block_id(), fork[2].block_id())]);
    assert_eq!(allocator.drain_copies(), []);

    chain.iter_mut().for_each(|block| allocator.free(block).unwrap());
    assert_eq!(allocator.num_free_blocks(), 1);
    fork.iter_mut().for_each(|block| allocator.free(block).unwrap());
    assert_eq!(allocator.num_free_blocks(), 4);
}

#[test]
fn a_write_or_a_bulk_allocation_that_cannot_finish_changes_nothing() {
    let mut allocator = NaiveBlockAllocator::new(2, 2).unwrap();
    assert!(is_full(allocator.allocate_immutable_blocks(None, &[1, 2, 3, 4, 5])));
    assert_eq!(allocator.num_free_blocks(), 2);

    let chain = allocator.allocate_immutable_blocks(None, &[1, 2, 3]).unwrap();
    let mut fork = allocator.fork(&chain[1]).unwrap();
    assert!(is_full(allocator.append_token_ids(&mut fork[1], &[4])));
    let overflow = allocator.append_token_ids(&mut fork[1], &[4, 5]);
    assert!(matches!(
        overflow,
        Err(NaiveError::BlockOverflow { num_tokens: 2, empty_slots: 1, .. })
    ));
    assert_eq!((ids(&fork), fork[1].token_ids()), (ids(&chain), &[3][..]));
    assert_eq!(allocator.drain_copies(), []);
}

#[rstest]
#[case(24, 0, 3)]
#[case(24, 9, 3)]
#[case(25, 0, 4)]
#[case(25, 1, 4)]
#[case(25, 7, 4)]
#[case(25, 8, 5)]
fn blocks_touched_include_the_lookahead(
    #[case] num_tokens: usize,
    #[case] lookahead: usize,
    #[case] expected: usize,
) {
    let mut allocator = NaiveBlockAllocator::new(8, 8).unwrap();
    let chain = allocator.allocate_immutable_blocks(None, &vec![0; num_tokens]).unwrap();
    assert_eq!(
        NaiveBlockAllocator::new(8, 8).unwrap().num_blocks_touched(&chain, lookahead),
        expected
    );
}

#[test]
fn shared_blocks_are_touched_once_unless_they_are_to_grow() {
    let mut allocator = NaiveBlockAllocator::new(8, 8).unwrap();
    let mut blocks = allocator.allocate_immutable_blocks(None, &[0; 25]).unwrap();
    blocks.extend(allocator.fork(&blocks[3]).unwrap());
    assert_eq!([0, 1].map(|lookahead| allocator.num_blocks_touched(&blocks, lookahead)), [4, 5]);
}

#[test]
fn swapping_keeps_contents_and_sharing_but_not_ids() {
    let [mut device, mut host] =
        [2, 3].map(|num_blocks| NaiveBlockAllocator::new(num_blocks, 2).unwrap());
    let mut blocks = device.allocate_immutable_blocks(None, &[1, 2, 3]).unwrap();
    blocks.extend(device.fork(&blocks[1]).unwrap());
    assert_eq!(host.swap_out(&mut blocks), Err(NaiveError::NotAllocated));
    assert_eq!(host.swap_in(&mut blocks), Err(NaiveError::NotSwappedOut));

    device.swap_out(&mut blocks).unwrap();
    assert_eq!((ids(&blocks), device.num_free_blocks()), (vec![None; 4], 2));
    let mut taken = host.allocate_immutable_blocks(None, &[0; 4]).unwrap();
    assert!(is_full(host.swap_in(&mut blocks)));
    host.free(&mut taken[1]).unwrap();
    host.swap_in(&mut blocks).unwrap();

    assert_eq!(ids(&blocks), [2, 3, 2, 3].map(Some));
    let chain = host.fork(&blocks[1]).unwrap();
    assert_eq!((chain[0].token_ids(), chain[1].token_ids()), (&[1, 2][..], &[3][..]));
}
