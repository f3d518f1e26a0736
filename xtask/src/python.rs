//! Python environments under `target/`, made when first needed.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    bundle,
    cargo::{Run, root, target},
};

/// Names a Python that has vLLM already.
const VLLM_VARIABLE: &str = "INFERMEM_VLLM_PYTHON";

/// One step in making an environment.
pub enum Step {
    /// A command that takes the environment's folder last.
    Create(&'static str),
    /// The arguments of `pip install`.
    Pip(&'static str),
}

/// vLLM's own dependencies include CUDA, so we list the ones that it needs on a CPU.
const VLLM: [Step; 3] = [
    Step::Create(
        "micromamba create --quiet --yes -c conda-forge python=3.11 pip \
         pytorch=2.13.0=cpu_generic* numpy=2.4.6 --prefix",
    ),
    Step::Pip(
        "--no-deps vllm==0.35.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1",
    ),
    Step::Pip(
        "--no-warn-conflicts msgspec pyzmq cbor2 xxhash cloudpickle pydantic regex cachetools \
         psutil requests tqdm blake3 pillow transformers<5.26 pybase64 aiohttp prometheus_client \
         py-cpuinfo uvloop llguidance<1.8 openai oss-harmony fastapi<0.137 jsonschema orjson \
         partial-json-parser einops sentencepiece tiktoken setproctitle python-json-logger ijson \
         watchfiles uvicorn python-multipart prometheus-fastapi-instrumentator anthropic \
         model-hosting-container-standards<1 mistral_common loguru pytest tblib maturin",
    ),
];

const LINTERS: [Step; 2] = [Step::Create("python3 -m venv"), Step::Pip("ruff==0.17.8 mypy==2.5.0")];

/// Where the scripts are.
fn scripts() -> PathBuf {
    root().join("xtask/standalone/vllm/python")
}

/// Runs one of the scripts with the real vLLM, with its usage reports off.
pub fn vllm(script: &str) -> Result<Command> {
    let python = match env::var_os(VLLM_VARIABLE) {
        Some(python) => python.into(),
        None => provide("vllm", &VLLM).with_context(|| {
            format!("cannot install vLLM: get micromamba, or set {VLLM_VARIABLE}")
        })?,
    };
    let mut command = Command::new(python);
    command.arg("-B").arg(scripts().join(script)).envs([
        ("VLLM_NO_USAGE_STATS", "1"),
        ("DO_NOT_TRACK", "1"),
        ("HF_HUB_OFFLINE", "1"),
        ("VLLM_LOGGING_LEVEL", "ERROR"),
        ("VLLM_LOGGING_STREAM", "ext://sys.stderr"),
        ("OMP_NUM_THREADS", "1"),
    ]);
    Ok(command)
}

/// ruff and mypy, on these scripts and the GPU bundle's, with the settings of these.
pub fn lint() -> Result<()> {
    let python = provide("python-lint", &LINTERS)
        .context("cannot install ruff and mypy, which takes python3 with venv")?;
    for args in [
        "ruff format --check --no-cache --config pyproject.toml",
        "ruff check --no-cache --config pyproject.toml",
        "mypy",
    ] {
        Command::new(&python)
            .arg("-m")
            .args(args.split(' '))
            .arg(".")
            .arg(bundle::scripts())
            .current_dir(scripts())
            .env("MYPY_CACHE_DIR", python.with_file_name("../mypy-cache"))
            .run()?;
    }
    Ok(())
}

/// Returns the environment's `python`. The recipe is written into it last, so one that was
/// interrupted, or made from another recipe, is made again.
pub fn provide(name: &str, steps: &[Step]) -> Result<PathBuf> {
    let folder = std::path::absolute(target().join(name))?;
    let (python, stamp) = (folder.join("bin/python"), folder.join("recipe.txt"));
    let recipe: String =
        steps.iter().flat_map(|(Step::Create(line) | Step::Pip(line))| [line, "\n"]).collect();
    if python.exists() && fs::read_to_string(&stamp).is_ok_and(|made| made == recipe) {
        return Ok(python);
    }
    eprintln!("installing {}", folder.display());
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    for step in steps {
        // Our standard output may be JSON.
        step.command(&folder, &python).stdout(std::io::stderr()).run()?;
    }
    fs::write(stamp, recipe)?;
    Ok(python)
}

impl Step {
    fn command(&self, folder: &Path, python: &Path) -> Command {
        let mut command;
        match self {
            Self::Create(line) => {
                let mut words = line.split(' ');
                command = Command::new(words.next().unwrap_or_default());
                command.args(words).arg(folder);
            }
            Self::Pip(packages) => {
                command = Command::new(python);
                command.args(["-m", "pip", "install", "--quiet"]).args(packages.split(' '));
            }
        }
        command
    }
}
