//! `infermem inspect --json` lists the tensors that vLLM put in its messages.
//!
//! With `INFERMEM_DATA` set, this checks all of `wire/vllm` in that folder. Otherwise it checks the
//! wire crate's copies. The `wire` conformance suite runs every test target of this name.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};

#[test]
fn inspect_lists_the_expected_tensors_of_every_case() {
    let (root, min_cases) = match env::var_os("INFERMEM_DATA") {
        Some(data) => (Path::new(&data).join("wire/vllm"), 91),
        None => (Path::new(env!("CARGO_MANIFEST_DIR")).join("../infermem-wire/tests/fixtures"), 16),
    };
    let (mut num_cases, mut num_tensors) = (0, 0);
    for case in folders(&root).flat_map(|version| folders(&version)) {
        let expected: Value =
            serde_json::from_slice(&fs::read(case.join("expected.json")).unwrap()).unwrap();
        let mut tensors = Vec::new();
        collect(&expected["value"], &mut tensors);

        let mut command = Command::new(env!("CARGO_BIN_EXE_infermem"));
        assert!(command.arg("inspect").arg(&case).output().unwrap().status.success(), "{case:?}");
        let output = command.arg("--json").output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{case:?}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["tensors"], json!(tensors), "{case:?}");
        num_cases += 1;
        num_tensors += tensors.len();
    }
    assert!(num_cases >= min_cases && num_tensors > 0, "{root:?} has only {num_cases} cases");
    // Not `println!`, which the harness would swallow.
    writeln!(io::stdout(), "inspected {num_tensors} tensors in {num_cases} vLLM cases").unwrap();
}

/// An expectation writes a map as a list of pairs, so this goes in wire order.
fn collect(value: &Value, tensors: &mut Vec<Value>) {
    if let Some(tensor) = value.get("$tensor") {
        let fields = ["dtype", "shape", "frame", "sha256"];
        tensors.push(fields.into_iter().map(|name| (name, tensor[name].clone())).collect());
    } else if let Some(items) = value.get("$map").unwrap_or(value).as_array() {
        items.iter().for_each(|item| collect(item, tensors));
    }
}

fn folders(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(parent).unwrap_or_else(|error| panic!("{parent:?}: {error}"));
    entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir())
}
