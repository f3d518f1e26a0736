//! Recounts everything that the manager counts, from scratch.

use crate::{
    BlockId, KvManager,
    group::TableKind,
    index::{Location, NodeId},
};

/// Panics unless every block is in exactly one place and every counter is right.
pub(super) fn audit(kv: &KvManager) {
    let (index, num_ids) = (&kv.index, kv.num_storage_blocks());
    let (tree, groups) = (&index.tree, kv.groups());
    let (mut owners, mut is_held) = (vec![0; num_ids], vec![false; num_ids]);
    let num_nodes = tree.runs().last().map_or(1, |id| id.index() + 1);
    let (mut holds, mut children) = (vec![0; num_nodes], vec![0; num_nodes]);

    for state in kv.sequences.live() {
        assert!(state.committed <= state.prepared && state.prepared <= state.reserved);
        let indexed = tree[state.last].end;
        assert_eq!(tree[state.last].location, Location::Device);
        assert_eq!(
            indexed as usize * kv.block_size() + state.tail.len(),
            state.num_known() as usize
        );
        assert!(state.num_known() <= state.reserved);
        assert!(state.is_invalid || !tree[state.last].eviction.is_invalid);
        for node in state.cow_source.into_iter().chain([state.last]) {
            holds[node.index()] += 1;
        }
        let mut owned: Vec<BlockId> =
            state.deferred_frees.iter().map(|(block, _)| *block).collect();
        owned.extend(state.checkpoints.iter().map(|checkpoint| checkpoint.block));
        owned.extend(state.duplicates.iter().map(|(block, _)| *block));
        for (group_index, (&group, table)) in groups.iter().zip(&state.tables).enumerate() {
            let first_owned = if group.keeps_every_block() { indexed } else { 0 };
            owned.extend(table.blocks[first_owned as usize..].iter().filter(|b| !b.is_null()));
            if group.table_kind().is_by_position() {
                let given_back = index.shape.sink_blocks(group)..table.first;
                for (position, block) in (0..).zip(&table.blocks) {
                    assert_eq!(block.is_null(), given_back.contains(&position));
                }
            }
            if group.table_kind() == TableKind::Prefix {
                for (position, listed) in index.blocks_backwards(state.last, indexed, group_index) {
                    let own = table.blocks[position as usize];
                    assert_ne!(own == listed, state.duplicates.contains(&(own, position)));
                }
            }
        }
        for block in owned {
            owners[block.index()] += 1;
            is_held[block.index()] = true;
        }
    }
    for transfer in kv.transfers.in_flight.values() {
        transfer.nodes.iter().for_each(|node| holds[node.index()] += 1);
        for block in &transfer.blocks {
            owners[block.index()] += 1;
            is_held[block.index()] = true;
        }
    }
    for copy in kv.pending_copies() {
        owners[copy.source.index()] += 1;
        is_held[copy.source.index()] = true;
        let mut writers = kv.pending_copies().iter().map(|other| other.destination);
        assert!(
            writers.clone().all(|written| written != copy.source),
            "copies must be independent"
        );
        assert_eq!(writers.by_ref().filter(|&written| written == copy.destination).count(), 1);
    }

    index.cross_cache.blocks().for_each(|block| owners[block.index()] += 1);

    let mut is_listed = vec![false; num_ids];
    for id in tree.runs() {
        let run = &tree[id];
        assert_eq!(tree[run.parent].end, run.start);
        assert!(run.eviction.is_invalid || !tree[run.parent].eviction.is_invalid);
        assert!(run.holds > 0 || !run.eviction.is_invalid, "an invalid run outlives its holders");
        children[run.parent.index()] += 1;
        holds[run.parent.index()] += u32::from(run.holds > 0);
        for (group_index, group) in groups.iter().enumerate() {
            for (position, &block) in (run.start..).zip(tree.blocks(id, group_index)) {
                if run.location == Location::Host {
                    assert!(block.is_null() && run.holds == 0);
                    continue;
                }
                if group.keeps_every_block() {
                    is_held[block.index()] |= run.holds > 0;
                } else if block.is_null() {
                    continue;
                } else {
                    let backlink = index.blocks.idle.backlink(block).unwrap();
                    assert_eq!(
                        (backlink.node, backlink.group.into(), backlink.position),
                        (id, group_index, position)
                    );
                }
                assert!(
                    !std::mem::replace(&mut is_listed[block.index()], true),
                    "{block} is listed twice"
                );
                assert!(
                    run.holds > 0 || !is_held[block.index()],
                    "{block} is in use but can be evicted"
                );
                owners[block.index()] += 1;
            }
        }
    }
    holds[0] += 1;
    for id in tree.runs().chain([NodeId::ROOT]) {
        assert_eq!(
            (tree[id].holds, tree[id].num_children),
            (holds[id.index()], children[id.index()])
        );
    }

    let mut is_free = vec![false; num_ids];
    for block in index.blocks.free.as_slice().iter().chain(&index.blocks.withdrawn) {
        assert!(!std::mem::replace(&mut is_free[block.index()], true), "{block} is free twice");
    }
    assert!(owners[0] == 0 && !is_free[0], "the null block is never handed out");
    for id in 1..num_ids {
        assert_eq!(is_free[id], owners[id] == 0, "block {id} is leaked, or both free and owned");
        assert_eq!(index.blocks.num_owners(BlockId(id as u32)), owners[id].max(1), "block {id}");
    }
    let counts = kv.block_counts();
    assert_eq!(counts.held, is_held.iter().filter(|held| **held).count());
    assert_eq!(counts.free + counts.idle + counts.held, kv.num_blocks());
    audit_locations(kv);
}

/// Checks the order of locations along every path, the three queues, and host memory's owners.
fn audit_locations(kv: &KvManager) {
    let (tree, host) = (&kv.index.tree, &kv.index.host);
    let mut children = vec![[0; 3]; tree.num_ids()];
    let mut owners = vec![0; host.owners().len()];
    for id in tree.runs() {
        let run = &tree[id];
        assert!(tree[run.parent].location as u8 <= run.location as u8);
        children[run.parent.index()][run.location as usize] += 1;
        for group in (0..kv.groups().len()).filter(|_| host.is_on()) {
            tree.host_blocks(id, group).iter().for_each(|block| owners[block.index()] += 1);
        }
    }
    for id in tree.runs() {
        let (run, children) = (&tree[id], children[id.index()]);
        assert_eq!([run.num_leaving_children, run.num_host_children], children[1..]);
        let is_queued = run.holds == 0 && children[run.location as usize] == 0;
        let queues = [&kv.index.leaves, &host.leaving, &host.leaves];
        for (location, queue) in queues.into_iter().enumerate() {
            assert_eq!(queue.contains(id), is_queued && location == run.location as usize);
        }
    }
    let leaving = |is_counted: fn(u32) -> bool| {
        let runs = tree.runs().filter(|&id| is_counted(tree[id].holds));
        runs.map(|id| tree[id].leaving_blocks as usize).sum::<usize>()
    };
    assert_eq!(host.leaving_blocks, leaving(|_| true));
    assert_eq!(host.idle_leaving_blocks, leaving(|holds| holds == 0));
    let in_transfers = kv.transfers.in_flight.values().flat_map(|transfer| &transfer.host_blocks);
    in_transfers.for_each(|block| owners[block.index()] += 1);
    assert_eq!(owners[1..], host.owners()[1..]);
    let num_used = owners[1..].iter().filter(|&&count| count > 0).count();
    assert_eq!(kv.host_stats().used_blocks, num_used);
}
