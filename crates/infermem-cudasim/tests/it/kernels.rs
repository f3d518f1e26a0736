//! Modules and kernel launches.

use std::sync::mpsc::channel;

use infermem_cudasim::Harness;

use crate::graph_support::*;
use crate::support::*;

const NOT_FOUND: u32 = 500;

#[test]
fn a_kernel_runs_in_its_turn_with_the_parameters_of_its_launch() {
    let sim = start(0);
    let ((_, function), data, stream) = (load(&sim), zeros(1), stream());
    assert_eq!([step(function, data, 1, stream), step(function, data, 2, stream)], [0, 0]);
    assert_eq!(sim.pending_operations(), 2);
    assert_eq!(download(data, 1, stream), [12]);
}

#[test]
fn parameters_are_laid_out_as_the_ptx_says() {
    let sim = start(0);
    let (sender, seen) = channel();
    sim.register_kernel("mixed", &[1, 24, 4], move |launch| {
        let firsts = [0, 1, 2].map(|index| launch.parameter(index)[0]);
        let dims = (launch.grid(), launch.block(), launch.num_threads());
        sender.send((firsts, dims, launch.shared_memory_bytes())).unwrap();
    });
    let function = get!(cuModuleGetFunction(load(&sim).0, c"mixed".as_ptr()));
    let info = |index: usize| {
        let (mut offset, mut bytes) = (0_usize, 0_usize);
        (cu!(cuFuncGetParamInfo(function, index, &raw mut offset, &raw mut bytes)), offset, bytes)
    };
    assert_eq!([0, 1, 2, 3].map(info), [(0, 0, 1), (0, 16, 24), (0, 40, 4), (INVALID_VALUE, 0, 0)]);

    let buffer: Vec<u8> = (0..44).collect();
    let launch = |bytes: usize| {
        let extra = [1, buffer.as_ptr() as usize, 2, &raw const bytes as usize, 0];
        cu!(cuLaunchKernel(function, 1, 2, 3, 4, 5, 6, 7, 0, 0, extra.as_ptr()))
    };
    broke(&sim, launch(40), INVALID_VALUE, "not 44");
    assert_eq!([launch(44), cu!(cuCtxSynchronize())], [0, 0]);
    assert_eq!(seen.try_recv(), Ok(([0, 16, 40], ([1, 2, 3], [4, 5, 6], 720), 7)));
}

#[test]
fn a_function_must_be_in_the_ptx_and_agree_with_its_registration() {
    let sim = start(0);
    let (module, _) = load(&sim);
    let find = |name: &std::ffi::CStr| attempt!(cuModuleGetFunction(module, name.as_ptr()));
    sim.register_kernel("ghost", &[], |_| ());
    assert_eq!(find(c"ghost"), NOT_FOUND);
    broke(&sim, find(c"bare"), NOT_FOUND, "no kernel is registered");
    sim.register_kernel("bare", &[4], |_| ());
    broke(&sim, find(c"bare"), INVALID_VALUE, "[] bytes, and is registered with [4]");
    assert_eq!(attempt!(cuModuleLoadData(c"__global__ void f() {}".as_ptr())), 218);
    get!(cuModuleGetFunction(get!(cuModuleLoadData(c"\x7fELF".as_ptr())), c"ghost".as_ptr()));
}

#[test]
fn bad_dimensions_and_missing_parameters_are_refused() {
    let sim = start(0);
    let (_, function) = load(&sim);
    for ([x, y, z, a, b, c, shared], words) in [
        ([0, 1, 1, 1, 1, 1, 0], "grid"),
        ([1, 65_536, 1, 1, 1, 1, 0], "grid"),
        ([1, 1, 1, 1, 1, 65, 0], "block"),
        ([1, 1, 1, 33, 32, 1, 0], "block"),
        ([1, 1, 1, 1, 1, 1, 49_153], "shared"),
        ([1, 65_535, 1, 32, 32, 1, 49_152], "null"),
    ] {
        let code = cu!(cuLaunchKernel(function, x, y, z, a, b, c, shared, 0, 0, 0));
        broke(&sim, code, INVALID_VALUE, words);
    }
    get!(cuCtxCreate_v2(0, 0));
    broke(&sim, step(function, 0, 0, 0), INVALID_HANDLE, "different contexts");
}

#[test]
fn a_kernel_touches_only_live_memory_of_its_device() {
    let sim = start(0);
    let ((_, function), data, freed, pageable) = (load(&sim), zeros(8), zeros(8), [0_u8]);
    ok!(cuMemFree_v2(freed));
    get!(cuCtxCreate_v2(0, 1));
    let foreign = zeros(8);
    get!(cuCtxPopCurrent_v2());
    let unmapped = get!(cuMemAddressReserve(2 << 20, 0, 0, 0));
    for address in [data + 8, freed, unmapped, foreign, pageable.as_ptr() as usize] {
        assert_eq!(step(function, address, 1, 0), 0);
        broke(&sim, cu!(cuCtxSynchronize()), 0, "kernel `step`");
    }
    sim.register_kernel("bare", &[], move |launch| launch.write(data as u64, &[1; 9]));
    let bare = get!(cuModuleGetFunction(load(&sim).0, c"bare".as_ptr()));
    ok!(cuLaunchKernel(bare, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0));
    broke(&sim, cu!(cuCtxSynchronize()), 0, "run past the end");
    assert_eq!(download(data, 8, 0), [0; 8]);
}

#[test]
fn freeing_waits_for_a_kernel_that_points_to_the_memory() {
    let sim = start(0);
    let data = zeros(8);
    assert_eq!(step(load(&sim).1, data + 3, 1, stream()), 0);
    ok!(cuMemFree_v2(data));
    assert_eq!((sim.pending_operations(), sim.violations()), (0, vec![]));
}

#[test]
fn a_function_dies_with_its_module() {
    let sim = start(0);
    let ((module, function), data) = (load(&sim), zeros(1));
    assert_eq!(step(function, data, 1, 0), 0);
    ok!(cuModuleUnload(module));
    broke(&sim, cu!(cuCtxSynchronize()), 0, "unloaded");
    broke(&sim, step(function, data, 1, 0), INVALID_HANDLE, "unloaded");
    broke(&sim, cu!(cuModuleUnload(module)), INVALID_HANDLE, "not a live module");
}

#[test]
#[should_panic(expected = "kernel `bare` panicked")]
fn a_kernel_that_panics_fails_the_test() {
    let harness = Harness::new(|| ());
    harness.preparing(|sim| sim.register_kernel("bare", &[], |_| panic!())).with_seed(0, |_| {
        ok!(cuInit(0));
        get!(cuCtxCreate_v2(0, 0));
        let bare =
            get!(cuModuleGetFunction(get!(cuModuleLoadData(PTX.as_ptr())), c"bare".as_ptr()));
        ok!(cuLaunchKernel(bare, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0));
    });
}
