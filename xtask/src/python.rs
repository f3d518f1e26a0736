//! Python environments under `target/`, made when first needed.

use std::{
    env,
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    bundle,
    cargo::{Run, outside_cargo, root, target},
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
         pytorch=2.13.0=cpu_generic* torchvision=0.28.0=cpu* numpy=2.4.6 --prefix",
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
         model-hosting-container-standards<1 mistral_common loguru pytest tblib maturin \
         mypy==2.5.0",
    ),
];

const LINTERS: [Step; 2] = [Step::Create("python3 -m venv"), Step::Pip("ruff==0.17.8 mypy==2.5.0")];

/// Where the scripts are.
fn scripts() -> PathBuf {
    root().join("xtask/standalone/vllm/python")
}

/// The folder of the Python package.
pub fn package() -> PathBuf {
    root().join("crates/infermem-py")
}

/// Runs one of the scripts with the real vLLM.
pub fn vllm(script: &str) -> Result<Command> {
    let mut command = Vllm::provide()?.python();
    command.arg(scripts().join(script));
    Ok(command)
}

/// A Python that has the real vLLM.
pub struct Vllm {
    python: PathBuf,
    /// Its `PYTHONPATH`, if we add to what it imports.
    imports: Option<OsString>,
}

impl Vllm {
    fn provide() -> Result<Self> {
        let python = match env::var_os(VLLM_VARIABLE) {
            Some(python) => python.into(),
            None => provide("vllm", &VLLM).with_context(|| {
                format!("cannot install vLLM: get micromamba, or set {VLLM_VARIABLE}")
            })?,
        };
        Ok(Self { python, imports: None })
    }

    /// One that can also import our package, built with this cargo `profile`, and that runs engines
    /// on the tests' CPU platform. The wheel is installed under `target/`, because the environment
    /// may be the user's own.
    pub fn with_infermem(profile: &str) -> Result<Self> {
        let vllm = Self::provide()?;
        let folder = std::path::absolute(target().join("python").join(profile))?;
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        maturin(&vllm.python, profile, &folder).run()?;
        vllm.pip("install --no-deps --target").arg(&folder).arg(wheel_in(&folder)?).run()?;
        let tests = package().join("tests");
        let imports = env::join_paths([folder, tests.join("engine"), tests.join("upstream")])?;
        Ok(Self { imports: Some(imports), ..vllm })
    }

    /// The interpreter, with vLLM's usage reports off and its sockets on loopback.
    pub fn python(&self) -> Command {
        let mut command = outside_cargo(&self.python);
        command.envs(self.imports.iter().map(|imports| ("PYTHONPATH", imports))).envs([
            ("PYTHONDONTWRITEBYTECODE", "1"),
            ("VLLM_NO_USAGE_STATS", "1"),
            ("DO_NOT_TRACK", "1"),
            ("HF_HUB_OFFLINE", "1"),
            ("VLLM_HOST_IP", "127.0.0.1"),
            ("GLOO_SOCKET_IFNAME", "lo"),
            ("VLLM_LOGGING_LEVEL", "ERROR"),
            ("VLLM_LOGGING_STREAM", "ext://sys.stderr"),
            ("VLLM_CPU_OMP_THREADS_BIND", "nobind"),
            ("OMP_NUM_THREADS", "1"),
        ]);
        command
    }

    pub fn pip(&self, args: &str) -> Command {
        pip(&self.python, args)
    }
}

/// Builds the package's wheel into `folder`, with the maturin that `python` has.
pub fn maturin(python: &Path, profile: &str, folder: &Path) -> Command {
    let mut command = outside_cargo(python);
    command.args(["-m", "maturin", "build", "--quiet", "--locked", "--profile", profile]);
    command.arg("--interpreter").arg(python).arg("--out").arg(folder);
    command.arg("--manifest-path").arg(package().join("Cargo.toml")).stdout(io::stderr());
    command
}

pub fn wheel_in(folder: &Path) -> Result<PathBuf> {
    let mut files = fs::read_dir(folder)?.flatten().map(|file| file.path());
    files.find(|file| file.extension() == Some("whl".as_ref())).context("maturin made no wheel")
}

/// A quiet pip. It prints to standard error, as our standard output may be JSON.
pub fn pip(python: &Path, args: &str) -> Command {
    let mut command = outside_cargo(python);
    command.args(["-m", "pip", "--quiet"]).args(args.split(' ')).stdout(io::stderr());
    command.env("PIP_ROOT_USER_ACTION", "ignore");
    command
}

/// ruff and mypy. The folder that they run in gives their settings.
pub fn lint() -> Result<()> {
    let python = provide("python-lint", &LINTERS)
        .context("cannot install ruff and mypy, which takes python3 with venv")?;
    let run = |args: &str, folder: &Path, paths: &[PathBuf]| {
        let mut command = Command::new(&python);
        command.arg("-m").args(args.split(' ')).args(paths).current_dir(folder);
        command.env("MYPY_CACHE_DIR", python.with_file_name("../mypy-cache")).run()
    };
    let all_scripts = vec![scripts(), bundle::scripts()];
    // The package's tests are not type-checked: much of what they call is vLLM's.
    for (folder, sources, typed) in [
        (scripts(), all_scripts.clone(), all_scripts),
        (package(), vec![package()], vec![package().join("python")]),
    ] {
        run("ruff format --check --no-cache --config pyproject.toml", &folder, &sources)?;
        run("ruff check --no-cache --config pyproject.toml", &folder, &sources)?;
        run("mypy", &folder, &typed)?;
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
        step.command(&folder, &python).run()?;
    }
    fs::write(stamp, recipe)?;
    Ok(python)
}

impl Step {
    fn command(&self, folder: &Path, python: &Path) -> Command {
        match self {
            Self::Create(line) => {
                let mut words = line.split(' ');
                let mut command = Command::new(words.next().unwrap_or_default());
                command.args(words).arg(folder).stdout(io::stderr());
                command
            }
            Self::Pip(packages) => pip(python, &format!("install {packages}")),
        }
    }
}
