//! The command's own behaviour, with programs that do not use CUDA.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::{fs, process::Command, process::Stdio};

use rstest::rstest;
use tempfile::{tempdir, tempdir_in};

use crate::{COMMAND, LIBRARY, assert_says, json, library, stderr, stdout, trace};

#[test]
fn a_program_without_cuda_runs_as_before() {
    let folder = tempdir().unwrap();
    let script = r#"cat; echo "$1"; grep -c libcuda /proc/$$/maps; exit 3"#;
    let mut command = trace(folder.path());
    command.args(["sh", "-c", script, "sh", "--json x"]).stdin(Stdio::piped());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"input\n").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), stdout(&output)), (Some(3), "input\n--json x\n0\n"));
    let report = json(folder.path());
    assert_eq!(report["events"], serde_json::json!([]));
    assert_eq!([&report["peak_bytes"], &report["leaked_bytes"]], [0, 0]);
    if cfg!(target_arch = "x86_64") {
        assert_eq!(stderr(&output), "infermem trace: no CUDA allocations\n");
    } else {
        assert_says(&output, "need x86-64 Linux");
    }
}

#[rstest]
fn the_program_inherits_our_callers_signal_state(#[values("HUP", "PIPE")] ignored: &str) {
    let folder = tempdir().unwrap();
    let state = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"];
    let caller = ["-c", &format!(r#"trap '' {ignored}; exec "$@""#), "sh"];
    let mut traced = Command::new("sh");
    traced.args(caller);
    traced.current_dir(folder.path()).arg(COMMAND).args(trace(folder.path()).get_args());
    let plain = Command::new("sh").args(caller).args(state).output().unwrap();
    assert_eq!(stdout(&traced.args(state).output().unwrap()), stdout(&plain));
}

#[rstest]
fn a_signal_reaches_the_program_and_comes_back(
    #[values(libc::SIGTERM, libc::SIGUSR1, libc::SIGRTMIN())] signal: i32,
) {
    let folder = tempdir().unwrap();
    let mut command = trace(folder.path());
    command.args(["sh", "-c", "echo ready; exec cat"]).stdin(Stdio::piped());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let _open = child.stdin.take();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let kill = format!("kill -{signal} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(child.wait().unwrap().signal(), Some(signal));
    assert_eq!(json(folder.path())["peak_bytes"], 0);
}

#[test]
fn an_existing_preload_is_kept_first() {
    let folder = tempdir().unwrap();
    let mut command = trace(folder.path());
    command.args(["printenv", "LD_PRELOAD"]).env("LD_PRELOAD", "libm.so.6");
    let output = command.output().unwrap();
    let (first, second) = stdout(&output).split_once(':').unwrap();
    assert!(first == "libm.so.6" && second.trim_end().ends_with(LIBRARY), "{first}:{second}");
}

#[rstest]
fn the_library_is_found_beside_the_command(#[values("plain", "a b", "a:b", "$LIB")] name: &str) {
    // Links, since a copy cannot be run while another test's child has it open for writing.
    let folder = tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let bin = folder.path().join(name);
    fs::create_dir(&bin).unwrap();
    fs::hard_link(COMMAND, bin.join("infermem")).unwrap();
    let mut command = Command::new(bin.join("infermem"));
    command.args(["trace", "--", "grep", "-q", LIBRARY, "/proc/self/maps"]);

    let missing = command.output().unwrap();
    assert_eq!(missing.status.code(), Some(1));
    assert_says(&missing, "cargo xtask install");

    fs::hard_link(library(), bin.join(LIBRARY)).unwrap();
    assert!(command.output().unwrap().status.success());
    if name != "plain" {
        assert_says(&command.env("TMPDIR", &bin).output().unwrap(), "LD_PRELOAD cannot hold");
    }
}

#[rstest]
#[case(&["--json", "missing/r.json"], "cannot write missing/r.json")]
#[case(&["--json", "new", "--csv", "."], "cannot write .")]
#[case(&["--json", "new", "--csv", "./new"], "the same file")]
fn bad_outputs_are_refused_before_the_program_runs(#[case] flags: &[&str], #[case] words: &str) {
    let folder = tempdir().unwrap();
    let mut command = Command::new(COMMAND);
    command.current_dir(folder.path()).args(["trace", "--preload"]).arg(library()).args(flags);
    let output = command.args(["--", "touch", "ran"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_says(&output, words);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn an_old_report_is_replaced_only_once_the_program_has_run() {
    let folder = tempdir().unwrap();
    let (path, old) = (folder.path().join("r.csv"), "old ".repeat(100));
    fs::write(&path, &old).unwrap();
    let output = trace(folder.path()).arg("./missing").output().unwrap();
    assert_eq!(output.status.code(), Some(127));
    assert_says(&output, "cannot run ./missing");
    assert_eq!(fs::read_to_string(&path).unwrap(), old);
    trace(folder.path()).arg("true").output().unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), "id,lower,upper,size\n");
}

#[test]
fn a_program_that_never_loads_the_library_is_pointed_out() {
    let mut command = Command::new(COMMAND);
    let output = command.args(["trace", "--preload", COMMAND, "--", "true"]).output().unwrap();
    assert_says(&output, "not traced");
}

#[rstest]
fn the_report_is_whole_whatever_the_program_did_to_its_file(
    #[values("rm r.json", "echo junk > r.json")] script: &str,
) {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("r.json"), "old").unwrap();
    assert!(trace(folder.path()).args(["sh", "-c", script]).output().unwrap().status.success());
    assert_eq!(json(folder.path())["peak_bytes"], 0);
}

#[test]
fn a_report_to_standard_output_erases_nothing_there() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("log");
    fs::write(&path, "old\n").unwrap();
    let mut command = Command::new(COMMAND);
    command.args(["trace", "--csv", "/dev/stdout", "--preload"]).arg(library());
    command.args(["echo", "new"]).stdout(fs::File::options().append(true).open(&path).unwrap());
    assert!(command.output().unwrap().status.success());
    assert_eq!(fs::read_to_string(&path).unwrap(), "old\nnew\nid,lower,upper,size\n");
}

#[test]
fn the_log_is_private_and_is_removed() {
    let (folder, temporary) = (tempdir().unwrap(), tempdir().unwrap());
    let mut command = trace(folder.path());
    command.args(["sh", "-c", r#"stat -c %a "$TMPDIR"/*"#]).env("TMPDIR", temporary.path());
    assert_eq!(stdout(&command.output().unwrap()), "700\n");
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0);
}
