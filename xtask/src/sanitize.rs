//! `cargo xtask sanitize`: the tests of every crate with `unsafe`, under AddressSanitizer and its
//! leak checker. The simulated driver is built with it too.

use std::{
    env, fs,
    path::{self, Path},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::{
    cargo::{Run, cargo, target, test_executable},
    conformance::DATA_VARIABLE,
    members::{self, Member},
    test::GPU_VARIABLE,
};

/// The driver is loaded at run time, and must then find the sanitizer's runtime in the test.
const FLAGS: &str = "-Zsanitizer=address -Clink-arg=-Wl,--export-dynamic-symbol=__asan_*";
/// They need a download.
const FEATURES_LEFT_OFF: [&str; 2] = ["hub", "nvidia-headers"];
/// Its tests load the driver and `infermem-preload` into programs that have no such runtime.
const CLI: &str = "infermem-cli";

/// A crate, filters on its tests' names, and why those are left out.
const SKIPPED: [(&str, &str, &str); 4] = [
    (
        "infermem-device",
        "a_host_function_that_a_lost_context_never_runs",
        "it leaks 104 bytes: the count on an `Arc` that the lost driver never gives back",
    ),
    (
        "infermem-cudasim",
        "a_c_program_links",
        "a C program has no sanitizer runtime for the driver",
    ),
    (
        CLI,
        "an_outline_far_longer too_many_values_are_refused an_array_is_not_held_in_memory \
         memory_limit::",
        "they limit the command's memory with `ulimit`, under which the sanitizer cannot start",
    ),
    (
        "infermem-engine",
        "events:: handoff:: input:: sampling:: scheduling:: streaming:: tiers::",
        "they take minutes, and models:: covers its one `unsafe`, which maps the weights",
    ),
];

pub fn run(only: &[String]) -> Result<()> {
    let mut members = with_unsafe()?;
    for name in only {
        let names: Vec<_> = members.iter().map(|member| member.name.as_str()).collect();
        ensure!(names.contains(&&**name), "{name} is not one of {}", names.join(", "));
    }
    members.retain(|member| only.is_empty() || only.contains(&member.name));

    let artifacts = cargo_test(&members)?.args(["--no-run", "--tests"]).artifacts()?;
    let mut failed = Vec::new();
    let mut summary = Vec::new();
    for member in &members {
        let name = &member.name;
        let tests: Vec<_> = artifacts.iter().filter_map(|built| test_of(member, built)).collect();
        let num_failed = failed.len();
        for test in &tests {
            eprintln!("{name}: {}", test.display());
            if let Err(error) = test_command(member, test)?.run() {
                failed.push(format!("{name}: {error:#}"));
            }
        }
        summary.push(match tests.len() {
            0 => untested(name)?,
            _ if failed.len() > num_failed => format!("FAILED  {name}"),
            count => format!("ok      {name}: {count} test programs"),
        });
        let skipped = SKIPPED.iter().filter(|(package, ..)| package == name);
        summary.extend(skipped.map(|(_, test, why)| format!("skipped {name} {test}: {why}")));
    }
    match cargo_test(&members)?.args(["--doc", "--no-fail-fast"]).run() {
        Ok(()) => summary.push("ok      the examples in their documentation".into()),
        Err(error) => failed.push(format!("documentation: {error:#}")),
    }
    println!("{}", summary.join("\n"));
    ensure!(failed.is_empty(), "under the sanitizer:\n{}", failed.join("\n"));
    Ok(())
}

/// The workspace denies `unsafe`, so whatever has some must allow it.
fn with_unsafe() -> Result<Vec<Member>> {
    let mut found = Vec::new();
    for member in members::all()?.into_iter().filter(|member| member.name != "xtask") {
        let source = member.folder.join("src");
        // A crate may be nothing but tests.
        for file in if source.exists() { members::files(&source)? } else { Vec::new() } {
            let text = String::from_utf8_lossy(&fs::read(file)?).into_owned();
            if text.contains("allow(unsafe_code") || text.contains("expect(unsafe_code") {
                found.push(member);
                break;
            }
        }
    }
    Ok(found)
}

/// The summary's line for a shared library, which has no tests of its own.
fn untested(name: &str) -> Result<String> {
    Ok(match name {
        "infermem-cudasim-driver" => format!("no test {name}: the CUDA tests load it, sanitized"),
        "infermem-cudasim-runtime" | "infermem-preload" | "infermem-py" => {
            format!("skipped {name}: only programs with no sanitizer runtime load it")
        }
        _ => bail!("{name} has `unsafe` and no tests"),
    })
}

fn test_of<'a>(member: &Member, artifact: &'a Value) -> Option<&'a Path> {
    test_executable(artifact).filter(|_| artifact["package_id"] == member.metadata["id"])
}

fn cargo_test(members: &[Member]) -> Result<Command> {
    // Naming a target keeps the flags away from build scripts and macros.
    let mut command = cargo("test --locked --target host-tuple");
    command.args(members::select(members));
    for member in members {
        let features = member.features().filter(|feature| !FEATURES_LEFT_OFF.contains(feature));
        command.args(features.map(|feature| format!("--features={}/{feature}", member.name)));
    }
    sanitized(command)
}

fn test_command(member: &Member, test: &Path) -> Result<Command> {
    let mut command = sanitized(Command::new(test))?;
    command.arg("--quiet").current_dir(&member.folder);
    for (_, filters, _) in SKIPPED.iter().filter(|(package, ..)| *package == member.name) {
        command.args(filters.split(' ').flat_map(|filter| ["--skip", filter]));
    }
    if member.name == CLI {
        command.env("INFERMEM_CUDASIM", infermem_cudasim::folder());
        put_plain_preload_beside(test)?;
    }
    Ok(command)
}

fn put_plain_preload_beside(test: &Path) -> Result<()> {
    let artifacts = cargo("build --quiet --locked --package infermem-preload").artifacts()?;
    let built = artifacts.iter().find(|built| built["target"]["name"] == "infermem_preload");
    let library = Path::new(built.and_then(|built| built["filenames"][0].as_str()).context(CLI)?);
    fs::copy(library, test.with_file_name(library.file_name().context("no file name")?))?;
    Ok(())
}

/// A test builds the driver when it is not told where one is, and passes these on to that build.
fn sanitized(mut command: Command) -> Result<Command> {
    // Some tests ask for more memory than there is, and expect an error.
    let options = env::var("ASAN_OPTIONS").unwrap_or_default();
    command
        .env("ASAN_OPTIONS", format!("allocator_may_return_null=1:{options}"))
        .env("CARGO_TARGET_DIR", path::absolute(target().join("sanitize"))?)
        .envs([("RUSTFLAGS", FLAGS), ("RUSTDOCFLAGS", FLAGS), ("CARGO_INCREMENTAL", "0")])
        // The sanitizer is unstable.
        .env("RUSTC_BOOTSTRAP", "1");
    for name in ["CARGO_ENCODED_RUSTFLAGS", "INFERMEM_CUDASIM", DATA_VARIABLE, GPU_VARIABLE] {
        command.env_remove(name);
    }
    Ok(command)
}

#[test]
fn crates_are_chosen_by_their_unsafe() {
    let members = with_unsafe().unwrap();
    let has = |name| members.iter().any(|member| member.name == name);
    assert!(has("infermem-device") && has("infermem-wire") && !has("infermem-kv"));
}
