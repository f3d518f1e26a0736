//! The stores' conformance suite, on each kind of server.

use std::{env, fs, process::Command};

use anyhow::Result;
use infermem_testredis::{Cluster, Options, Server};
use infermem_tier::conformance::{self, Samples};
use infermem_tier::{RemoteError, RemoteStoreBuilder};

use crate::{add_user, cause, patient};

fn conforms(builder: RemoteStoreBuilder) {
    let mut prefixes = (0..).map(|number| format!("suite {number}"));
    conformance::run(|_| builder.clone().key_prefix(&prefixes.next().unwrap()).build().unwrap());
}

fn refusal(builder: RemoteStoreBuilder) -> RemoteError {
    cause(Samples::new(8).put(&builder.build().unwrap(), [0]))
}

#[test]
#[ignore = "needs a server"]
fn a_plain_server_conforms() -> Result<()> {
    let server = Server::start()?;
    conforms(patient(&server.url()));
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_server_with_a_password_conforms() -> Result<()> {
    let server = Server::start_with(Options { password: Some("a/b#c".into()), has_tls: false })?;
    let bare = format!("redis://{}", server.address());
    conforms(patient(&format!("redis://:a%2Fb%23c@{}", server.address())));
    assert_eq!(Samples::new(8).put(&patient(&bare).password("a/b#c").build()?, [0])?, []);
    assert!(matches!(refusal(patient(&bare).password("wrong")), RemoteError::Login { .. }));
    assert!(refusal(patient(&bare)).to_string().contains("NOAUTH"));
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_user_with_the_least_rights_conforms() -> Result<()> {
    let server = Server::start_with(Options { password: Some("root".into()), has_tls: false })?;
    add_user(&server, "~suite*")?;
    let builder = patient(&format!("redis://engine:secret@{}/3", server.address()));
    conforms(builder.clone());
    assert_eq!(server.command(&["DBSIZE"])?, ["0"], "they belong in database 3");
    assert!(refusal(builder.key_prefix("others")).to_string().contains("NOPERM"));
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_server_with_tls_conforms_and_must_prove_its_name() -> Result<()> {
    let options = Options { password: Some("secret".into()), has_tls: true };
    let (server, other) = (Server::start_with(options.clone())?, Server::start_with(options)?);
    let [root, other_root] = [&server, &other].map(|server| server.certificate_pem().unwrap());
    conforms(patient(&server.url()).tls_roots_pem(&root));
    for builder in [
        patient(&server.url()),
        patient(&server.url()).tls_roots_pem(&other_root),
        patient(&server.url().replace("127.0.0.1", "localhost")).tls_roots_pem(&root),
    ] {
        let error = refusal(builder);
        assert!(error.to_string().contains("certificate"), "{error}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn tls_trusts_the_systems_roots_by_default() -> Result<()> {
    // A process reads them once, so this test runs itself again with other roots.
    const URL_VARIABLE: &str = "INFERMEM_TEST_TLS_URL";
    if let Ok(url) = env::var(URL_VARIABLE) {
        return Ok(Samples::new(8).put(&patient(&url).build()?, [0]).map(drop)?);
    }
    let server = Server::start_with(Options { password: None, has_tls: true })?;
    let roots = tempfile::NamedTempFile::new()?;
    fs::write(&roots, server.certificate_pem().unwrap())?;
    let mut again = Command::new(env::current_exe()?);
    again.args(["--ignored", "tls_trusts_the_systems_roots"]).env(URL_VARIABLE, server.url());
    let output = again.env("SSL_CERT_FILE", roots.path()).output()?;
    assert_eq!(server.command(&["DBSIZE"])?, ["1"], "{}", String::from_utf8_lossy(&output.stdout));
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_cluster_conforms() -> Result<()> {
    let cluster = Cluster::start(&Options::default())?;
    conforms(patient(&cluster.nodes[1].url()));
    for node in &cluster.nodes {
        let errors = node.command(&["INFO", "errorstats"])?.concat();
        assert!(!errors.contains("MOVED"), "a key went to the wrong node first");
    }
    Ok(())
}

#[test]
#[ignore = "needs a server"]
fn a_cluster_with_tls_and_a_password_conforms() -> Result<()> {
    let cluster = Cluster::start(&Options { password: Some("secret".into()), has_tls: true })?;
    let node = &cluster.nodes[0];
    conforms(patient(&node.url()).tls_roots_pem(&node.certificate_pem().unwrap()));
    Ok(())
}
