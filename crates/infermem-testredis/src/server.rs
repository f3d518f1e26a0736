//! One server.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tempfile::TempDir;

use crate::{control, process::Process, wait_until};

/// How a server differs from a plain one.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The default user's password.
    pub password: Option<String>,
    /// Whether it speaks only TLS, with a certificate for 127.0.0.1 that `openssl` makes on the spot.
    pub has_tls: bool,
}

/// A server that keeps nothing on disk unless told to `SAVE`.
#[derive(Debug)]
pub struct Server {
    // First, so that it ends before its folder goes.
    process: Option<Process>,
    dir: TempDir,
    options: Options,
    pub(crate) port: u16,
    /// Only a cluster's node has one.
    pub(crate) bus_port: Option<u16>,
}

impl Server {
    /// Starts a plain server, and waits until it answers.
    pub fn start() -> Result<Self> {
        Self::start_with(Options::default())
    }

    /// Starts a server, and waits until it answers.
    pub fn start_with(options: Options) -> Result<Self> {
        Self::launch(options, None)
    }

    /// For a node, `cluster` has those started so far, whose certificate it shares.
    pub(crate) fn launch(options: Options, cluster: Option<&[Self]>) -> Result<Self> {
        let dir = tempfile::Builder::new().prefix("infermem-redis").tempdir()?;
        match cluster.and_then(<[Self]>::first) {
            _ if !options.has_tls => {}
            None => make_certificate(dir.path())?,
            Some(first) => {
                for name in ["cert.pem", "key.pem"] {
                    fs::copy(first.dir.path().join(name), dir.path().join(name))?;
                }
            }
        }
        let mut server = Self { process: None, dir, options, port: 0, bus_port: None };
        let mut attempt = || {
            server.port = free_port()?;
            server.bus_port = cluster.map(|_| free_port()).transpose()?;
            server.restart()
        };
        // Another process may take a port before the server does.
        attempt().or_else(|_| attempt()).or_else(|_| attempt())?;
        Ok(server)
    }

    /// Its host and port.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Its URL, with the default user's password as it was given.
    pub fn url(&self) -> String {
        let scheme = if self.options.has_tls { "rediss" } else { "redis" };
        let user = self.options.password.as_ref().map(|password| format!(":{password}@"));
        format!("{scheme}://{}{}", user.unwrap_or_default(), self.address())
    }

    /// Its certificate, which is its own root, if it has TLS.
    pub fn certificate_pem(&self) -> Option<Vec<u8>> {
        fs::read(self.dir.path().join("cert.pem")).ok()
    }

    /// Runs a command as the default user, and gives the scalars in its reply.
    pub fn command(&self, command: &[&str]) -> Result<Vec<String>> {
        let socket = self.dir.path().join("socket");
        let reply = match &self.options.password {
            Some(password) => control::run(&socket, &[&["AUTH", password], command]),
            None => control::run(&socket, &[command]),
        };
        reply.with_context(|| format!("running {command:?}"))
    }

    /// A number that `INFO` gives.
    pub fn statistic(&self, name: &str) -> Result<u64> {
        let info = self.command(&["INFO"])?.concat();
        let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        Ok(value.with_context(|| format!("INFO has no {name}"))?.parse()?)
    }

    /// Gives it a limit, or none if that is 0, and has it evict as `docs/stores.md` advises.
    pub fn limit_memory(&self, max_bytes: u64) -> Result<()> {
        let page = include_str!("../../../docs/stores.md");
        let advice = page.lines().filter(|line| line.starts_with("maxmemory-"));
        for (name, value) in advice.filter_map(|line| line.split_once(' ')) {
            self.command(&["CONFIG", "SET", name, value])?;
        }
        self.command(&["CONFIG", "SET", "maxmemory", &max_bytes.to_string()]).map(drop)
    }

    /// Kills it with SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it if it is running, and starts it again with the same port and folder.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let mut process = Process::spawn(&self.args())?;
        wait_until("the server answers", || {
            if process.has_ended()? {
                let log = fs::read_to_string(self.dir.path().join("log")).unwrap_or_default();
                bail!("the server ended at once:\n{log}");
            }
            Ok(self.command(&["PING"]).is_ok())
        })?;
        self.process = Some(process);
        Ok(())
    }

    /// Stops it with SIGSTOP: its connections stay open, and nothing is answered.
    pub fn pause(&self) -> Result<()> {
        self.process.as_ref().context("the server was killed")?.signal("STOP")
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) -> Result<()> {
        self.process.as_ref().context("the server was killed")?.signal("CONT")
    }

    fn args(&self) -> Vec<String> {
        let path = |name| self.dir.path().join(name).display().to_string();
        let (port, mut args) = (self.port.to_string(), Vec::new());
        let mut set = |name: &str, value: &str| args.extend([format!("--{name}"), value.into()]);
        set("bind", "127.0.0.1");
        set("dir", &path(""));
        set("logfile", &path("log"));
        set("unixsocket", &path("socket"));
        set("save", "");
        if let Some(password) = &self.options.password {
            set("requirepass", password);
        }
        if self.options.has_tls {
            set("port", "0");
            set("tls-port", &port);
            set("tls-cert-file", &path("cert.pem"));
            set("tls-ca-cert-file", &path("cert.pem"));
            set("tls-key-file", &path("key.pem"));
            set("tls-auth-clients", "no");
            set("tls-cluster", "yes");
        } else {
            set("port", &port);
        }
        if let Some(bus_port) = self.bus_port {
            set("cluster-enabled", "yes");
            set("cluster-port", &bus_port.to_string());
            set("cluster-node-timeout", "2000");
            set("cluster-require-full-coverage", "no");
        }
        args
    }
}

/// Never the same twice, so that no server takes the port of one that is about to restart.
fn free_port() -> Result<u16> {
    static GIVEN: Mutex<Vec<u16>> = Mutex::new(Vec::new());
    let mut given = GIVEN.lock().map_err(|_| anyhow!("a thread panicked"))?;
    loop {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        if !given.contains(&port) {
            given.push(port);
            return Ok(port);
        }
    }
}

fn make_certificate(dir: &Path) -> Result<()> {
    let args = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
        -keyout key.pem -out cert.pem -subj /CN=infermem -addext subjectAltName=IP:127.0.0.1 \
        -addext basicConstraints=critical,CA:FALSE";
    let output = Command::new("openssl").args(args.split_whitespace()).current_dir(dir).output();
    let output = output.context("cannot run openssl: install it with `apt-get install openssl`")?;
    ensure!(output.status.success(), "openssl: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
