//! Reports of programs that use the simulated driver.

use std::{fs, os::unix::process::ExitStatusExt, path::Path, process::Command, process::Output};

use rstest::rstest;
use serde_json::{Value, json as value};
use tempfile::{TempDir, tempdir};

use crate::{assert_says, json, stderr, stdout, trace};

const DRIVER: &[&str] = &["-lcuda"];
const RUNTIME: &[&str] = &["-DRUNTIME", "-lcudart"];
const MIB: u64 = 1 << 20;

fn compile(folder: &Path, flags: &[&str]) {
    fs::write(folder.join("program.c"), include_str!("program.c")).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(folder).args(["program.c", "-o", "program", "-pthread", "-L"]);
    cc.arg(infermem_cudasim::folder()).env("LD_LIBRARY_PATH", infermem_cudasim::folder());
    let output = cc.args(flags).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
}

fn run(api: &[&str], mode: &str) -> (TempDir, Output) {
    let folder = tempdir().unwrap();
    compile(folder.path(), api);
    let mut command = trace(folder.path());
    command.args(["./program", mode]).env("LD_LIBRARY_PATH", infermem_cudasim::folder());
    let output = command.output().unwrap();
    (folder, output)
}

/// The named fields of each event.
fn events(report: &Value, fields: &[&str]) -> Value {
    let events = report["events"].as_array().unwrap().iter();
    events.map(|event| Value::from_iter(fields.iter().map(|&name| event[name].clone()))).collect()
}

fn totals(report: &Value) -> [u64; 2] {
    ["peak_bytes", "leaked_bytes"].map(|name| report[name].as_u64().unwrap())
}

#[rstest]
fn a_c_program_gives_the_hook_table(#[values(DRIVER, RUNTIME)] api: &[&str]) {
    let (folder, output) = run(api, "table");
    assert!(output.status.success(), "{}", stderr(&output));
    let at: Vec<u64> = stdout(&output).lines().map(|line| line.parse().unwrap()).collect();
    let report = json(folder.path());
    let expected = value!([
        ["alloc", at[0], 64, "cuda"],
        ["free", at[0], 64, "cuda"],
        ["alloc", at[1], 256 * MIB, "cuda"],
        ["free", at[1], 256 * MIB, "cuda"],
        ["alloc", at[2], MIB, "cuda"],
        ["alloc", at[3], MIB, "cuda"],
        ["free", at[3], MIB, "cuda"],
        ["free", at[2], MIB, "cuda"],
        ["alloc", at[4], 64, "cuda_managed"],
        ["free", at[4], 64, "cuda"],
        ["alloc", at[5], 32, "cuda"],
        ["free", at[5], 32, "cuda"],
    ]);
    assert_eq!(events(&report, &["kind", "address", "size", "memory_type"]), expected);
    assert_eq!(report["events"][9]["allocated_as"], "cuda_managed");
    assert_eq!((totals(&report), &report["warnings"]), ([256 * MIB, 0], &value!([])));
    assert_says(&output, "peak: 256.0 MiB (cuda 256.0 MiB, cuda_managed 64 B)");
    assert_says(&output, "largest:\n   256.0 MiB  cuda ");
}

#[rstest]
fn eight_threads_lose_and_double_nothing(#[values(DRIVER, RUNTIME)] api: &[&str]) {
    let report = json(run(api, "threads").0.path());
    for kind in ["alloc", "free"] {
        let events = report["events"].as_array().unwrap().iter().filter(|e| e["kind"] == kind);
        let mut sizes = Vec::from_iter(events.map(|event| event["size"].as_u64().unwrap()));
        sizes.sort_unstable();
        assert_eq!(sizes, Vec::from_iter(1..=800));
    }
    assert_eq!(report["leaked_bytes"], 0);
}

#[rstest]
#[case("leak", Some(0), None)]
#[case("close", Some(0), None)]
#[case("_exit", Some(7), None)]
#[case("crash", None, Some(libc::SIGSEGV))]
#[case("kill", None, Some(libc::SIGKILL))]
fn leaks_are_reported_however_the_program_ends(
    #[case] mode: &str,
    #[case] code: Option<i32>,
    #[case] signal: Option<i32>,
) {
    let (folder, output) = run(DRIVER, mode);
    assert_eq!((output.status.code(), output.status.signal()), (code, signal));
    assert_eq!(totals(&json(folder.path())), [500, 300]);
    let csv = fs::read_to_string(folder.path().join("r.csv")).unwrap();
    assert_eq!(csv, "id,lower,upper,size\n0,0,2,300\n1,1,4,200\n2,3,4,100\n");
    assert_says(&output, "leaked: 300 B in 2 allocations");
}

#[test]
fn a_thread_is_not_cancelled_in_the_log() {
    let (folder, output) = run(DRIVER, "cancel");
    assert!(output.status.success(), "{}", stderr(&output));
    assert_eq!(totals(&json(folder.path())), [9, 0]);
}

#[test]
fn children_are_named_and_left_out() {
    let (folder, output) = run(DRIVER, "children");
    assert!(output.status.success(), "{}", stderr(&output));
    let expected = value!([["alloc", 1000], ["free", 1000]]);
    assert_eq!(events(&json(folder.path()), &["kind", "size"]), expected);
    assert_says(&output, "is not in the report; its peak was 7 B");
    assert_says(&output, "is not in the report; its peak was 500 B");
}

#[test]
fn an_exec_is_followed_and_starts_from_nothing() {
    assert_eq!(totals(&json(run(DRIVER, "exec").0.path())), [500, 600]);
}

#[test]
fn lost_events_are_owned_up_to() {
    assert_says(&run(DRIVER, "no-files").1, "the report is incomplete");
}

#[test]
fn a_program_built_for_gprof_is_traced() {
    assert_eq!(totals(&json(run(&["-pg", "-lcuda"], "leak").0.path())), [500, 300]);
}

#[test]
fn python_may_load_the_driver_late_and_by_path() {
    let script = "
import ctypes as c, sys
cuda, context, p = c.CDLL(sys.argv[1]), c.c_void_p(), c.c_void_p()
assert cuda.cuInit(0) == cuda.cuCtxCreate_v2(c.byref(context), 0, 0) == 0
assert cuda.cuMemAlloc_v2(c.byref(p), c.c_size_t(4096)) == cuda.cuMemFree_v2(p) == 0
assert cuda.cuMemAllocHost_v2(c.byref(p), c.c_size_t(100)) == 0";
    let folder = tempdir().unwrap();
    let driver = infermem_cudasim::folder().join("libcuda.so.1");
    let output = trace(folder.path()).args(["python3", "-c", script]).arg(driver).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    let expected =
        value!([["alloc", 4096, "cuda"], ["free", 4096, "cuda"], ["alloc", 100, "host_pinned"]]);
    assert_eq!(events(&json(folder.path()), &["kind", "size", "memory_type"]), expected);
}

#[test]
fn a_plugin_is_found_by_its_callers_runpath_and_seen_from_its_constructor() {
    let folder = tempdir().unwrap();
    let path = folder.path();
    let plugin = "#include \"program.c\"
        __attribute__((constructor)) static void early(void) { start(); alloc(42); }";
    let host = "#include <dlfcn.h>
        int main(void) { return !dlopen(\"libplugin.so\", RTLD_NOW); }";
    fs::write(path.join("program.c"), include_str!("program.c")).unwrap();
    fs::write(path.join("plugin.c"), plugin).unwrap();
    fs::write(path.join("host.c"), host).unwrap();
    let build = r#"cc -shared -fPIC plugin.c -o libplugin.so -L"$0" -lcuda -Wl,-rpath,"$0" &&
        cc host.c -o host -ldl -Wl,--enable-new-dtags,-rpath,'$ORIGIN'"#;
    let mut sh = Command::new("sh");
    sh.current_dir(path).args(["-c", build]).arg(infermem_cudasim::folder());
    assert!(sh.status().unwrap().success());

    assert!(trace(path).arg("./host").output().unwrap().status.success());
    assert_eq!(totals(&json(path)), [42, 42]);
}

#[test]
fn nested_calls_primary_contexts_and_unseen_frees_give_one_event_each() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("odd.c"), include_str!("odd_driver.c")).unwrap();
    let build = "cc -DDRIVER -shared -fPIC -falign-functions=16 odd.c -o libcuda.so &&
        cc odd.c -o odd ./libcuda.so";
    let mut sh = Command::new("sh");
    assert!(sh.current_dir(folder.path()).args(["-c", build]).status().unwrap().success());

    assert!(trace(folder.path()).arg("./odd").output().unwrap().status.success());
    let expected = value!([
        ["alloc", 1],
        ["free", 1],
        ["alloc", 2],
        ["free", 2],
        ["alloc", 3],
        ["alloc", 4],
        ["free", 3],
        ["free", 4],
    ]);
    assert_eq!(events(&json(folder.path()), &["kind", "size"]), expected);
}
