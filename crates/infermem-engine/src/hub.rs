//! Fetches a model from the Hugging Face hub into the cache that Hugging Face's own tools use:
//!
//! ```text
//! models--OWNER--NAME/refs/main                the commit that was fetched
//! models--OWNER--NAME/snapshots/COMMIT/FILE
//! ```

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy, RequestBuilder, http::Response, typestate::WithoutBody};

use crate::checkpoint::{INDEX_FILE, weight_files};
use crate::config::Config;

/// The longest wait for a connection, and then for each part of a reply.
const DEFAULT_TIMEOUT_SECS: u32 = 300;
const MAX_RETRIES: u32 = 5;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);

/// The folder that holds the model `owner/name`. A model in the cache needs no network.
pub fn fetch(model: &str) -> Result<PathBuf> {
    Repository::new(model).and_then(|repository| repository.fetch()).map_err(|error| {
        anyhow!(
            "cannot fetch {model} from the Hugging Face hub: {error:#}\n\
             To use a model that is on disk, pass --model DIR."
        )
    })
}

struct Repository {
    agent: Agent,
    url: String,
    token: Option<String>,
    cache: PathBuf,
}

impl Repository {
    fn new(model: &str) -> Result<Self> {
        let path = |name| variable(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or(env::home_dir().map(|home| home.join(".cache")));
        let home =
            path("HF_HOME").unwrap_or(caches.unwrap_or_else(env::temp_dir).join("huggingface"));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE"));
        let token = variable("HF_TOKEN")
            .or_else(|| {
                fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok()
            })
            .map(|token| token.trim().to_owned())
            .filter(|token| {
                !token.is_empty() && variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_none()
            });
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let origin = variable("HF_HUB_USER_AGENT_ORIGIN").map(|origin| format!("; {origin}"));
        let secs = variable("HF_HUB_DOWNLOAD_TIMEOUT").map(|secs| secs.trim().parse()).transpose();
        let secs = secs.context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds")?;
        let timeout = Duration::from_secs(secs.unwrap_or(DEFAULT_TIMEOUT_SECS).into());

        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is far quicker to build than aws-lc"
        )]
        let crypto = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(crypto.into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy_for(&endpoint))
            .user_agent(format!("infermem-engine{}", origin.unwrap_or_default()))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout));
        Ok(Self {
            agent: config.build().into(),
            url: format!("{}/{model}/resolve", endpoint.trim_end_matches('/')),
            token,
            cache: cache
                .unwrap_or(home.join("hub"))
                .join(format!("models--{}", model.replace('/', "--"))),
        })
    }

    fn fetch(&self) -> Result<PathBuf> {
        let (main, snapshots) = (self.cache.join("refs/main"), self.cache.join("snapshots"));
        if let Ok(commit) = fs::read_to_string(&main) {
            let dir = snapshots.join(commit.trim());
            match gather(&dir, |file| Ok(dir.join(file).exists())) {
                Ok(()) => return Ok(dir),
                Err(error) => tracing::debug!(%error, "the cached model is not whole"),
            }
        }
        let commit = self.latest_commit()?;
        let dir = snapshots.join(&commit);
        for folder in [&dir, &self.cache.join("refs")] {
            fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
        }
        // Two engines must not write one file at once.
        let lock = File::open(&dir)?;
        lock.lock()?;
        gather(&dir, |file| {
            Ok(dir.join(file).exists()
                || self.download(&commit, file, &dir).context(file.to_owned())?)
        })?;
        fs::write(main, commit)?;
        Ok(dir)
    }

    fn latest_commit(&self) -> Result<String> {
        // The first reply names the commit, unless it only says that the model has a new name.
        for max_redirects in [0, 10] {
            let request = || self.agent.head(format!("{}/main/config.json", self.url));
            let request = || request().config().max_redirects(max_redirects).build();
            let reply = self.send(request).map_err(explain)?;
            if let Some(commit) = reply.headers().get("x-repo-commit") {
                let commit = commit.to_str()?;
                ensure!(
                    commit.bytes().all(|byte| byte.is_ascii_hexdigit()),
                    "{commit:?} is no commit"
                );
                return Ok(commit.to_owned());
            }
        }
        Err(anyhow!("the server names no commit, so it is not a hub (see HF_ENDPOINT)"))
    }

    /// Tells whether the model has such a file. The file gets its name only once it is whole.
    fn download(&self, commit: &str, file: &str, dir: &Path) -> Result<bool> {
        let body = match self.send(|| self.agent.get(format!("{}/{commit}/{file}", self.url))) {
            Err(ureq::Error::StatusCode(404)) => return Ok(false),
            reply => reply.map_err(explain)?.into_body(),
        };
        let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = bar.with_style(style).with_message(file.to_owned());
        let mut reader = bar.with_finish(ProgressFinish::AndClear).wrap_read(body.into_reader());
        let partial = self.cache.join(format!("{commit}.incomplete"));
        io::copy(&mut reader, &mut File::create(&partial)?)?;
        fs::rename(partial, dir.join(file))?;
        Ok(true)
    }

    /// Sends a request with the token, and again if the hub is busy or the connection fails.
    fn send(
        &self,
        request: impl Fn() -> RequestBuilder<WithoutBody>,
    ) -> Result<Response<Body>, ureq::Error> {
        let call = || match &self.token {
            Some(token) => request().header("authorization", format!("Bearer {token}")).call(),
            None => request().call(),
        };
        for retry in 0..MAX_RETRIES {
            match call() {
                Err(error @ (ureq::Error::StatusCode(408 | 429 | 500..) | ureq::Error::Io(_))) => {
                    tracing::debug!(%error, "trying the hub again");
                    thread::sleep(FIRST_BACKOFF * (1 << retry));
                }
                outcome => return outcome,
            }
        }
        call()
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The proxy for the endpoint's own scheme, as other clients choose it. ureq would take `ALL_PROXY`
/// first, and then any scheme's.
fn proxy_for(endpoint: &str) -> Option<Proxy> {
    let own = if endpoint.starts_with("http:") { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_lowercase()));
    let proxy = Proxy::new(&either_case(own).or_else(|| either_case("ALL_PROXY"))?);
    let proxy = proxy.inspect_err(|error| tracing::warn!(%error, "ignored the proxy")).ok()?;
    let is_exempt = Proxy::try_from_env()?.is_no_proxy(&endpoint.parse().ok()?);
    (!is_exempt).then_some(proxy)
}

/// Asks `get` for each file that the engine reads. It tells whether the file is now in `dir`.
fn gather(dir: &Path, get: impl Fn(&str) -> Result<bool>) -> Result<()> {
    let require =
        |file: &str| get(file)?.then_some(()).with_context(|| format!("it has no {file}"));
    require("config.json")?;
    // Refuse an unsupported model before fetching gigabytes of it.
    Config::load(dir)?;
    require("tokenizer.json")?;
    get("generation_config.json")?;
    get(INDEX_FILE)?;
    weight_files(dir)?.iter().try_for_each(|file| require(file))
}

fn explain(error: ureq::Error) -> anyhow::Error {
    match error {
        ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
            anyhow!("there is no such model, or it needs an HF_TOKEN with access (HTTP {status})")
        }
        error => error.into(),
    }
}
