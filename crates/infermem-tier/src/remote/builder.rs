//! URLs and options.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};

use super::node::{Address, Dialer};
use super::{RemoteError, RemoteStore, Servers, format};

const MAX_PREFIX_BYTES: usize = 256;
const MAX_EXPIRY: Duration = Duration::from_hours(10 * 365 * 24);

/// The options of a [`RemoteStore`].
///
/// ```
/// use std::time::Duration;
/// use infermem_tier::RemoteStore;
///
/// let store = RemoteStore::builder("rediss://engine@cache-0.internal")
///     .seed("rediss://cache-1.internal")
///     .password("any text, with no escapes")
///     .key_prefix("chat")
///     .expiry(Duration::from_secs(600))
///     .build()?;
/// # Ok::<(), infermem_tier::RemoteError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct RemoteStoreBuilder {
    url: String,
    seeds: Vec<String>,
    password: Option<String>,
    key_prefix: String,
    expiry: Duration,
    timeout: Duration,
    tls_roots_pem: Option<Vec<u8>>,
}

impl RemoteStoreBuilder {
    pub(super) fn new(url: &str) -> Self {
        Self {
            url: url.to_owned(),
            seeds: Vec::new(),
            password: None,
            key_prefix: "infermem".to_owned(),
            expiry: Duration::from_hours(24),
            timeout: Duration::from_secs(1),
            tls_roots_pem: None,
        }
    }

    /// Adds a node of the same cluster, to ask if those before it are down. It is reached as the
    /// first URL says, so it may leave out the user and password, but may not name others.
    pub fn seed(mut self, url: &str) -> Self {
        self.seeds.push(url.to_owned());
        self
    }

    /// The password, in place of any in the URL.
    pub fn password(self, password: &str) -> Self {
        Self { password: Some(password.to_owned()), ..self }
    }

    /// What the name of each block starts with: any text of up to 256 bytes. Stores with different
    /// prefixes share nothing. The default is `infermem`.
    pub fn key_prefix(self, key_prefix: &str) -> Self {
        Self { key_prefix: key_prefix.to_owned(), ..self }
    }

    /// How long a block stays after it was last stored, asked for or read. The default is a day.
    ///
    /// So that a prompt expires from its end, a lookup gives each block a millisecond less than the
    /// one before, down to 99% of this.
    pub fn expiry(self, expiry: Duration) -> Self {
        Self { expiry, ..self }
    }

    /// How long connecting may take, and how long a read or a write may go without progress. The
    /// default is a second.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Trusts these certificates for TLS, in place of the system's.
    pub fn tls_roots_pem(self, pem: &[u8]) -> Self {
        Self { tls_roots_pem: Some(pem.to_vec()), ..self }
    }

    /// Checks the options. It does not connect.
    ///
    /// For TLS it makes aws-lc-rs the process's provider for rustls, unless one is installed already.
    pub fn build(self) -> Result<RemoteStore, RemoteError> {
        self.check_ranges()?;
        let (address, first) = parse(&self.url)?;
        let mut addresses = vec![address];
        for seed in &self.seeds {
            let (address, info) = parse(seed)?;
            if !is_reached_alike(&first, &info) {
                return Err(setting("seed", "differs from the first URL in more than its address"));
            }
            addresses.push(address);
        }

        let mut login = first.redis_settings().clone();
        if let Some(password) = &self.password {
            login = login.set_password(password);
        }
        if login.username().is_some() && login.password().is_none() {
            return Err(url("has a user but no password; a password alone is `:PASSWORD@`"));
        }
        let tls = AssertUnwindSafe(self.tls(&first)?.map(Arc::new));
        Ok(RemoteStore {
            servers: Servers::new(Dialer { login, tls, timeout: self.timeout }, addresses),
            name_prefix: format::name_prefix(&self.key_prefix),
            expiry_ms: self.expiry.as_millis(),
            loss: Default::default(),
        })
    }

    fn check_ranges(&self) -> Result<(), RemoteError> {
        if self.key_prefix.len() > MAX_PREFIX_BYTES {
            Err(setting("key_prefix", "is longer than 256 bytes"))
        } else if !(Duration::from_millis(1)..=MAX_EXPIRY).contains(&self.expiry) {
            Err(setting("expiry", "is not between a millisecond and ten years"))
        } else if self.timeout.is_zero() {
            Err(setting("timeout", "is zero"))
        } else {
            Ok(())
        }
    }

    fn tls(&self, info: &ConnectionInfo) -> Result<Option<ClientConfig>, RemoteError> {
        let roots = match (&self.tls_roots_pem, has_tls(info)) {
            (None, false) => return Ok(None),
            (Some(_), false) => {
                let problem = "needs a URL with TLS, such as `rediss://HOST`";
                return Err(setting("tls_roots_pem", problem));
            }
            (Some(pem), true) => parse_roots(pem)
                .ok_or_else(|| setting("tls_roots_pem", "is not a list of certificates in PEM"))?,
            (None, true) => system_roots(),
        };
        let provider = CryptoProvider::get_default().cloned().unwrap_or_else(|| {
            _ = aws_lc_rs::default_provider().install_default();
            Arc::new(aws_lc_rs::default_provider())
        });
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|_| url("has TLS, for which the process's provider has no cipher suite"))?;
        Ok(Some(config.with_root_certificates(roots).with_no_client_auth()))
    }
}

fn parse_roots(pem: &[u8]) -> Option<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem) {
        roots.add(certificate.ok()?).ok()?;
    }
    (!roots.is_empty()).then_some(roots)
}

/// Those that can be read. A server that needs another then fails to prove its name.
fn system_roots() -> RootCertStore {
    let (found, mut roots) = (rustls_native_certs::load_native_certs(), RootCertStore::empty());
    for error in &found.errors {
        tracing::warn!(%error, "cannot read some of the system's certificates");
    }
    roots.add_parsable_certificates(found.certs);
    roots
}

/// It leaves out the URLs, which may hold a password anywhere until they are parsed.
impl fmt::Debug for RemoteStoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteStoreBuilder")
            .field("key_prefix", &self.key_prefix)
            .field("expiry", &self.expiry)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

fn parse(text: &str) -> Result<(Address, ConnectionInfo), RemoteError> {
    let scheme = text.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    if !matches!(scheme.as_deref(), Some("redis" | "rediss" | "valkey" | "valkeys")) {
        return Err(url("does not start with redis://, rediss://, valkey:// or valkeys://"));
    }
    // Were one of these in a password, what came before it could pass for the host and port.
    let has_late_at = text.splitn(4, '/').nth(3).is_some_and(|path| path.contains('@'));
    if text.contains(['?', '#']) || has_late_at {
        return Err(url("has a stray `?`, `#` or `/`; in a password, write %3F, %23 and %2F"));
    }
    let malformed = || url("is not SCHEME://[[USER]:PASSWORD@]HOST[:PORT][/DB]");
    let info = text.into_connection_info().map_err(|_| malformed())?;
    let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) = info.addr()
    else {
        return Err(malformed());
    };
    Ok((Address { host: host.clone(), port: *port }, info))
}

fn has_tls(info: &ConnectionInfo) -> bool {
    matches!(info.addr(), ConnectionAddr::TcpTls { .. })
}

fn is_reached_alike(first: &ConnectionInfo, seed: &ConnectionInfo) -> bool {
    let (ours, theirs) = (first.redis_settings(), seed.redis_settings());
    has_tls(first) == has_tls(seed)
        && ours.db() == theirs.db()
        && theirs.username().is_none_or(|user| Some(user) == ours.username())
        && theirs.password().is_none_or(|password| Some(password) == ours.password())
}

fn url(problem: &'static str) -> RemoteError {
    RemoteError::Url { problem }
}

fn setting(name: &'static str, problem: &'static str) -> RemoteError {
    RemoteError::Setting { name, problem }
}
