//! Has the C compiler compare the simulator's interface with NVIDIA's headers.
//!
//! The libraries describe themselves from the declarations that define their functions, types and
//! constants, and each item becomes a static assertion. `INFERMEM_CUDA_INCLUDE` names the folder
//! with the headers of CUDA 13 or later.

use std::collections::BTreeSet;
use std::process::Command;
use std::{env, fs};

use infermem_cudasim::{describe_driver, describe_runtime, folder};

/// The first version with per-thread forms.
const PER_THREAD_SINCE: u32 = 7000;

/// Stands in for a part of the compiler that the runtime's PyPI package leaves out.
const HOST_DEFINES: &str = "
#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __inline_hint__
#define __builtin_align__(n) __attribute__((aligned(n)))
#define __align__(n) __attribute__((aligned(n)))
#define CUDARTAPI
";

struct Function<'a> {
    name: &'a str,
    since: u32,
    parameters: &'a str,
}

impl Function<'_> {
    fn c_type(&self, status: &str) -> String {
        let list = self.parameters.trim_matches(['(', ')']).split(',');
        let types: Vec<_> = list.filter_map(|p| Some(c_type(p.split_once(':')?.1))).collect();
        format!("{status} (*)({})", if types.is_empty() { "void".into() } else { types.join(", ") })
    }

    fn stream_suffix(&self) -> &'static str {
        ["_ptsz", "_ptds"].into_iter().find(|suffix| self.name.ends_with(suffix)).unwrap_or("")
    }

    /// Asserts that the header declares this very name, and not one that a macro turns it into.
    fn agrees_with_declaration(&self, status: &str) -> String {
        let name = self.name;
        format!("#undef {name}\n")
            + &same_type(&format!("__typeof__(&{name})"), &self.c_type(status), name)
    }

    /// Asserts that the signature is the one that came with the version that we give.
    fn agrees_with_version(&self) -> String {
        let (base, suffix) = (self.name.split('_').next().unwrap(), self.stream_suffix());
        let since = if suffix.is_empty() { self.since } else { self.since.max(PER_THREAD_SINCE) };
        same_type(&format!("PFN_{base}_v{since}{suffix}"), &self.c_type("CUresult"), self.name)
    }
}

fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(pointee) = rust.strip_prefix("*mut ") {
        return c_type(pointee) + " *";
    }
    if let Some(pointee) = rust.strip_prefix("*const ") {
        return c_type(pointee) + " const *";
    }
    match rust {
        "usize" => "size_t",
        "c_uint" => "unsigned int",
        "c_uchar" => "unsigned char",
        "c_ulonglong" => "unsigned long long",
        other => other.trim_start_matches("c_"),
    }
    .into()
}

fn same_type(theirs: &str, ours: &str, name: &str) -> String {
    format!("_Static_assert(__builtin_types_compatible_p({theirs}, {ours}), \"{name} differs\");\n")
}

fn functions(description: &str) -> impl Iterator<Item = Function<'_>> {
    description.lines().filter_map(|line| line.strip_prefix("function ")).map(|line| {
        let words: Vec<_> = line.splitn(3, ' ').collect();
        Function { name: words[0], since: words[1].parse().unwrap(), parameters: words[2] }
    })
}

fn facts(description: &str) -> String {
    let facts = description.lines().filter_map(|line| line.strip_prefix("fact "));
    facts.map(|fact| format!("_Static_assert({fact}, \"{fact} is false\");\n")).collect()
}

/// The compiler's complaints, if it has any.
fn compile(source: &str) -> Result<(), String> {
    let headers = env::var_os("INFERMEM_CUDA_INCLUDE")
        .expect("set INFERMEM_CUDA_INCLUDE to the folder that holds cuda.h");
    let scratch = tempfile::tempdir().unwrap();
    fs::create_dir(scratch.path().join("crt")).unwrap();
    fs::write(scratch.path().join("crt/host_defines.h"), HOST_DEFINES).unwrap();
    let file = scratch.path().join("signatures.c");
    fs::write(&file, format!("#include <stddef.h>\n{source}")).unwrap();
    let output = Command::new("cc")
        .args(["-fsyntax-only", "-w", "-I"])
        .args([&headers, &"-I".into(), &scratch.path().into(), &file.into()])
        .output()
        .expect("a C compiler named cc");
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

fn check_driver(description: &str) -> Result<(), String> {
    // With this defined the headers declare every form of a function, and not only the newest.
    let mut source =
        "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>\n#include <cudaTypedefs.h>\n"
            .to_owned();
    for function in functions(description) {
        source += &(function.agrees_with_declaration("CUresult") + &function.agrees_with_version());
    }
    compile(&(source + &facts(description)))
}

fn check_runtime(description: &str) -> Result<(), String> {
    [("", ""), ("_ptsz", "#define CUDA_API_PER_THREAD_DEFAULT_STREAM\n")].into_iter().try_for_each(
        |(suffix, mode)| {
            let forms =
                functions(description).filter(|function| function.stream_suffix() == suffix);
            let checks: String =
                forms.map(|form| form.agrees_with_declaration("cudaError_t")).collect();
            compile(&format!("{mode}#include <cuda_runtime_api.h>\n{checks}{}", facts(description)))
        },
    )
}

/// The description with one mistake, on the line that starts with `line`.
fn spoil(description: &str, line: &str, right: &str, wrong: &str) -> String {
    let original = description.lines().find(|candidate| candidate.starts_with(line)).unwrap();
    assert!(original.contains(right), "{original}");
    description.replace(original, &original.replacen(right, wrong, 1))
}

#[test]
fn the_driver_agrees_with_cuda_h() {
    check_driver(&describe_driver()).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
fn the_runtime_agrees_with_cuda_runtime_api_h() {
    check_runtime(&describe_runtime()).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
fn every_export_is_checked() {
    for (file, description) in
        [("libcuda.so.1", describe_driver()), ("libcudart.so", describe_runtime())]
    {
        let listing =
            Command::new("nm").args(["-D", "--defined-only"]).arg(folder().join(file)).output();
        let listing = String::from_utf8(listing.expect("nm").stdout).unwrap();
        let names = listing.lines().filter_map(|line| line.rsplit(' ').next());
        let exported: BTreeSet<_> = names.filter(|name| !name.starts_with("cudasim_")).collect();
        assert!(!exported.is_empty());
        assert_eq!(exported, functions(&description).map(|function| function.name).collect());
    }
}

#[test]
fn a_mistake_of_any_kind_is_caught() {
    let driver = describe_driver();
    for (line, right, wrong, complaint) in [
        ("function cuMemAlloc_v2 ", "usize", "c_uint", "cuMemAlloc_v2 differs"),
        ("function cuMemAlloc_v2 ", "_v2", "", "cuMemAlloc differs"),
        ("function cuMemAlloc_v2 ", "3020", "2000", "cuMemAlloc_v2 differs"),
        ("function cuMemcpyHtoD_v2 ", "*const", "*mut", "cuMemcpyHtoD_v2 differs"),
        ("function cuEventRecord ", "CUevent", "CUstream", "cuEventRecord differs"),
        ("function cuCtxSynchronize ", "()", "(extra: c_int)", "cuCtxSynchronize differs"),
        ("fact offsetof(CUmemAccessDesc, flags)", "8", "4", "== 4 is false"),
        ("fact CUDA_ERROR_NOT_READY", "600", "601", "== 601 is false"),
    ] {
        let complaints = check_driver(&spoil(&driver, line, right, wrong)).unwrap_err();
        assert!(complaints.contains(complaint), "{complaints}");
    }
    let runtime = spoil(&describe_runtime(), "function cudaMallocAsync_ptsz ", "usize", "c_int");
    assert!(check_runtime(&runtime).unwrap_err().contains("cudaMallocAsync_ptsz differs"));
}
