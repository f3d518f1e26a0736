//! Graphs that are built from nodes.

use std::collections::BTreeSet;

use infermem_cudasim::{Failure, ResourceKind};

use crate::graph_support::*;
use crate::support::*;

fn add_step(graph: usize, after: &[usize], function: usize, data: usize, digit: u32) -> usize {
    step_node(function, data, digit, |node| {
        get!(cuGraphAddKernelNode_v2(graph, after.as_ptr(), after.len(), node))
    })
}

#[test]
fn a_missing_edge_gives_wrong_bytes_for_some_seeds() {
    let seen = |num_edges: usize| {
        let run = |seed| {
            let sim = start(seed);
            let ((_, function), data, graph) = (load(&sim), zeros(1), get!(cuGraphCreate(0)));
            let first = add_step(graph, &[], function, data, 1);
            // The second step ends a long chain, and must still get its chance to overtake.
            let mut last = get!(cuGraphAddEmptyNode(graph, [first].as_ptr(), num_edges));
            for _ in 0..30 {
                last = get!(cuGraphAddEmptyNode(graph, [last].as_ptr(), 1));
            }
            add_step(graph, &[last], function, data, 2);
            ok!(cuGraphLaunch(instantiate(graph), 0));
            download(data, 1, 0)[0]
        };
        SEEDS.map(run).collect::<BTreeSet<_>>()
    };
    assert_eq!(seen(0), [12, 21].into());
    assert_eq!(seen(1), [12].into());
}

#[test]
fn an_update_affects_only_later_launches_of_its_instance() {
    let sim = start(0);
    let ((_, function), data, graph) = (load(&sim), zeros(2), get!(cuGraphCreate(0)));
    let node = step_node(function, data, 1, |node| get!(cuGraphAddKernelNode(graph, 0, 0, node)));
    let instance = instantiate(graph);
    ok!(cuGraphUpload(instance, 0));
    ok!(cuGraphLaunch(instance, 0));
    step_node(function, data, 2, |new| ok!(cuGraphExecKernelNodeSetParams(instance, node, new)));
    ok!(cuGraphLaunch(instance, 0));
    step_node(function, data + 1, 3, |new| {
        ok!(cuGraphExecKernelNodeSetParams_v2(instance, node, new))
    });
    ok!(cuGraphLaunch(instance, 0));
    ok!(cuGraphLaunch(instantiate(graph), 0));
    assert_eq!(download(data, 2, 0), [121, 3]);
}

#[test]
fn copy_and_memset_nodes_keep_their_shape_and_kind_of_memory() {
    let sim = start(0);
    let (a, b, graph, context) = (zeros(8), zeros(8), get!(cuGraphCreate(0)), context());
    let fill =
        get!(cuGraphAddMemsetNode(graph, 0, 0, memset_node(a, 0x0201, 2, 2).as_ptr(), context));
    let copy =
        get!(cuGraphAddMemcpyNode(graph, [fill].as_ptr(), 1, copy_node(b, a, 3).as_ptr(), context));
    assert_eq!(node_types(graph), [2, 1]);
    let instance = instantiate(graph);
    let set_fill = |new: [usize; 5]| {
        cu!(cuGraphExecMemsetNodeSetParams(instance, fill, new.as_ptr(), context))
    };
    let set_copy = |new: [usize; 25]| {
        cu!(cuGraphExecMemcpyNodeSetParams(instance, copy, new.as_ptr(), context))
    };
    ok!(cuGraphLaunch(instance, 0));
    assert_eq!(
        [set_fill(memset_node(a + 4, 7, 2, 2)), set_copy(copy_node(b + 4, a + 4, 4))],
        [0, 0]
    );

    let pinned = get!(cuMemAllocHost_v2(8));
    assert_eq!(set_fill(memset_node(a, 7, 2, 3)), INVALID_VALUE);
    assert_eq!(set_fill(memset_node(pinned, 7, 2, 2)), INVALID_VALUE);
    assert_eq!(set_copy(copy_node(b, pinned, 4)), INVALID_VALUE);
    get!(cuCtxCreate_v2(0, 0));
    let foreign = zeros(8);
    get!(cuCtxPopCurrent_v2());
    assert_eq!(set_copy(copy_node(foreign, a, 4)), INVALID_VALUE);
    broke(&sim, set_copy(copy_node(b, a, 0)), INVALID_VALUE, "empty");
    broke(&sim, set_copy(copy_node(b, a, 9)), INVALID_VALUE, "past the end");
    let mut rows = copy_node(b, a, 2);
    rows[23] = 2;
    broke(&sim, set_copy(rows), INVALID_VALUE, "one dimension");
    broke(&sim, set_fill(memset_node(a, 7, 2, 0)), INVALID_VALUE, "empty");
    broke(&sim, set_fill(memset_node(a, 7, 3, 2)), INVALID_VALUE, "element");
    broke(&sim, set_fill(memset_node(a + 1, 7, 2, 2)), INVALID_VALUE, "aligned");
    broke(&sim, set_fill(memset_node(a, 1 << 16, 2, 2)), INVALID_VALUE, "does not fit");
    ok!(cuGraphLaunch(instance, 0));
    assert_eq!(download(b, 8, 0), [1, 2, 1, 0, 7, 0, 7, 0]);
}

#[test]
fn an_update_needs_a_matching_node_of_the_live_source_graph() {
    let sim = start(0);
    let ((_, function), data, graph) = (load(&sim), zeros(1), get!(cuGraphCreate(0)));
    let (node, empty) =
        (add_step(graph, &[], function, data, 1), get!(cuGraphAddEmptyNode(graph, 0, 0)));
    let instance = instantiate(graph);
    let set = |node: usize, function| {
        step_node(function, data, 2, |new| {
            cu!(cuGraphExecKernelNodeSetParams_v2(instance, node, new))
        })
    };
    broke(&sim, set(empty, function), INVALID_VALUE, "another type");
    for owner in [graph, get!(cuGraphCreate(0))] {
        let stranger = add_step(owner, &[], function, data, 1);
        broke(&sim, set(stranger, function), INVALID_VALUE, "were instantiated");
    }
    get!(cuCtxCreate_v2(0, 0));
    broke(&sim, set(node, load(&sim).1), INVALID_VALUE, "context changed");
    broke(&sim, cu!(cuGraphLaunch(instance, 0)), INVALID_VALUE, "different contexts");
    get!(cuCtxPopCurrent_v2());
    ok!(cuGraphDestroy(graph));
    broke(&sim, set(node, function), INVALID_VALUE, "destroyed");
    ok!(cuGraphLaunch(instance, 0));
    assert_eq!(download(data, 1, 0), [1]);
}

#[test]
fn dependencies_are_distinct_nodes_of_the_same_graph() {
    let sim = start(0);
    let (graph, other) = (get!(cuGraphCreate(0)), get!(cuGraphCreate(0)));
    let twice = [get!(cuGraphAddEmptyNode(graph, 0, 0)); 2];
    broke(&sim, attempt!(cuGraphAddEmptyNode(graph, twice.as_ptr(), 2)), INVALID_VALUE, "twice");
    broke(&sim, attempt!(cuGraphAddEmptyNode(other, twice.as_ptr(), 1)), INVALID_VALUE, "another");
}

#[test]
fn launches_of_an_instance_take_turns_across_streams_and_outlive_it() {
    for seed in SEEDS {
        let sim = start(seed);
        let ((_, function), data, graph) = (load(&sim), zeros(1), get!(cuGraphCreate(0)));
        let node = add_step(graph, &[], function, data, 1);
        let (instance, second) = (instantiate(graph), stream());
        ok!(cuGraphLaunch(instance, stream()));
        step_node(function, data, 2, |new| {
            ok!(cuGraphExecKernelNodeSetParams_v2(instance, node, new))
        });
        ok!(cuGraphLaunch(instance, second));
        ok!(cuGraphExecDestroy(instance));
        assert_eq!(download(data, 1, second), [12]);
        broke(&sim, cu!(cuGraphLaunch(instance, second)), INVALID_VALUE, "not a live instance");
    }
}

#[test]
fn a_graph_does_not_keep_its_memory_alive() {
    let sim = start(0);
    let (data, graph) = (zeros(1), get!(cuGraphCreate(0)));
    get!(cuGraphAddMemsetNode(graph, 0, 0, memset_node(data, 1, 1, 1).as_ptr(), context()));
    ok!(cuMemFree_v2(data));
    ok!(cuGraphLaunch(instantiate(graph), 0));
    broke(&sim, cu!(cuCtxSynchronize()), 0, "was freed");
}

#[test]
fn a_node_uses_what_is_mapped_when_it_is_launched() {
    const BYTES: usize = 2 << 20;
    let sim = start(0);
    let (address, graph) = (get!(cuMemAddressReserve(BYTES, 0, 0, 0)), get!(cuGraphCreate(0)));
    let map = || {
        let (properties, grant) = ([1_usize, 1, 0, 0], [1_u32, 0, 3]);
        ok!(cuMemMap(address, BYTES, 0, get!(cuMemCreate(BYTES, properties.as_ptr(), 0)), 0));
        ok!(cuMemSetAccess(address, BYTES, grant.as_ptr(), 1));
    };
    map();
    get!(cuGraphAddMemsetNode(graph, 0, 0, memset_node(address, 0, 1, 2).as_ptr(), context()));
    let instance = instantiate(graph);
    ok!(cuMemUnmap(address, BYTES));
    map();
    ok!(cuGraphLaunch(instance, 0));
    assert_eq!((download(address, 2, 0), sim.violations()), (vec![0, 0], vec![]));
}

#[test]
fn modules_graphs_and_instances_are_counted_failed_and_leaked() {
    use ResourceKind::*;
    let sim = start(0);
    let graph = get!(cuGraphCreate(0));
    load(&sim);
    sim.fail(Failure::nth(1).of("cuGraphInstantiateWithFlags"));
    assert_eq!(attempt!(cuGraphInstantiateWithFlags(graph, 0)), 999);
    instantiate(graph);
    assert_eq!(sim.calls("cuGraphInstantiateWithFlags"), 2);
    ok!(cuCtxDestroy_v2(context()));
    let kinds: Vec<_> = sim.leaks().iter().map(|leak| leak.kind).collect();
    assert_eq!(kinds, [Graph, Module, GraphInstance]);
}
