//! Programs that know nothing of the simulator.

use std::fs;
use std::process::Command;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use infermem_cudasim::{Sim, folder};

use crate::support::SEEDS;

#[test]
fn cudarc_runs_unchanged() {
    for seed in SEEDS {
        let sim = Sim::start(seed);
        {
            let context = CudaContext::new(1).unwrap();
            assert_eq!(context.name().unwrap(), "Simulated GPU 1");
            let (first, second) = (context.new_stream().unwrap(), context.new_stream().unwrap());
            let mut zeros = first.alloc_zeros::<u32>(4).unwrap();
            let numbers = second.clone_htod(&[1_u32, 2]).unwrap();
            first.memcpy_dtod(&numbers, &mut zeros.slice_mut(1..3)).unwrap();
            assert_eq!(second.clone_dtoh(&zeros).unwrap(), [0, 1, 2, 0]);
        }
        sim.assert_clean();
    }
}

#[test]
fn cudarc_captures_and_replays() {
    for seed in SEEDS {
        let sim = Sim::start(seed);
        {
            let context = CudaContext::new(0).unwrap();
            // SAFETY: everything is on one stream.
            unsafe { context.disable_event_tracking() };
            let stream = context.new_stream().unwrap();
            let mut input = stream.alloc_zeros::<u32>(2).unwrap();
            let mut output = stream.alloc_zeros::<u32>(3).unwrap();
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
            let mut scratch = stream.alloc_zeros::<u32>(3).unwrap();
            stream.memcpy_dtod(&input, &mut scratch.slice_mut(1..)).unwrap();
            stream.memcpy_dtod(&scratch, &mut output).unwrap();
            drop(scratch);
            let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
            let graph = stream.end_capture(flags).unwrap().unwrap();
            graph.upload().unwrap();
            for n in 1..4 {
                stream.memcpy_htod(&[n, 9], &mut input).unwrap();
                graph.launch().unwrap();
                assert_eq!(stream.clone_dtoh(&output).unwrap(), [0, n, 9]);
            }
        }
        sim.assert_clean();
    }
}

#[test]
fn a_c_program_links_to_both_libraries_and_is_set_up_by_its_environment() {
    let scratch = tempfile::tempdir().unwrap();
    let [source, program, log] =
        ["client.c", "client", "log"].map(|name| scratch.path().join(name));
    fs::write(&source, include_str!("client.c")).unwrap();
    let mut compiler = Command::new("cc");
    compiler
        .arg(source)
        .arg("-o")
        .arg(&program)
        .arg("-L")
        .arg(folder())
        .args(["-lcuda", "-lcudart"]);
    assert!(compiler.status().unwrap().success());
    let run = |settings: &[(&str, &str)]| {
        let mut command = Command::new(&program);
        command.env("LD_LIBRARY_PATH", folder()).env("INFERMEM_CUDASIM_VIOLATIONS", &log);
        command
            .envs(settings.iter().map(|(name, value)| (format!("INFERMEM_CUDASIM_{name}"), value)));
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };

    let plain = run(&[]);
    assert!(plain.starts_with("version 13000, device 1, again 1,"), "{plain}");
    let violations = fs::read_to_string(&log).unwrap();
    assert!(
        violations.starts_with("cuMemFree_v2: ") && violations.lines().count() == 1,
        "{violations}"
    );
    assert!(run(&[("VERSION", "12000"), ("DEVICES", "4")]).starts_with("version 12000, device 3,"));
    assert_eq!(run(&[("DEVICES", "0")]), "cudaFree(NULL): 100\n");
    assert_eq!(run(&[("VERSION", "11000")]), "cudaFree(NULL): 35\n");
    assert_eq!(run(&[("SEED", "0")]), plain);
    assert_ne!(run(&[("SEED", "1")]), plain);
}
