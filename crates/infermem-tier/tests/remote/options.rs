//! URLs and the builder.

use std::time::Duration;

use infermem_tier::{RemoteError, RemoteStore};
use rstest::rstest;

const URL: &str = "redis://127.0.0.1:1";

#[rstest]
#[case("redis://:7741@127.0.0.1:1", "127.0.0.1:1")]
#[case("rediss://user:7741@localhost/2", "localhost:6379")]
#[case("valkey://:77%2F41@[::1]:1", "[::1]:1")]
#[case("valkeys://user:7741@7741@localhost:1", "localhost:1")]
fn debug_shows_the_address_and_no_password(#[case] url: &str, #[case] address: &str) {
    let builder = RemoteStore::builder(url).seed(url).password("7741");
    let shown = format!("{builder:?} {:?}", builder.clone().build().unwrap());
    assert!(shown.contains(address) && !shown.contains("77"), "{shown}");
}

#[rstest]
fn a_malformed_url_is_refused_and_not_repeated(
    #[values(
        "",
        "user:7741@localhost",
        "http://:7741@localhost",
        "redis:7741@localhost",
        "redis://:7741",
        "redis://:7741@",
        "redis://7741@localhost",
        "redis://:7741@localhost:port",
        "redis://:7741@localhost/db",
        "redis://user:7741/1@localhost",
        "redis://user:7741/1@localhost/..",
        "redis://user:7741?x@localhost",
        "redis://user:7741#x@localhost",
        "redis://:7741%ff@localhost",
        "redis://localhost?protocol=7741",
        "rediss://:7741@localhost#insecure",
        "unix:///socket?pass=7741"
    )]
    url: &str,
) {
    let error = RemoteStore::new(url).unwrap_err();
    assert!(matches!(error, RemoteError::Url { .. }), "{error:?}");
    let as_seed = RemoteStore::builder(URL).seed(url).build().unwrap_err();
    let shown = format!("{error} {error:?} {as_seed} {as_seed:?} {:?}", RemoteStore::builder(url));
    assert!(!shown.contains("7741"), "{shown}");
}

#[test]
fn an_option_out_of_range_is_named() {
    let (plain, tls) = (RemoteStore::builder(URL), RemoteStore::builder("rediss://127.0.0.1:1"));
    let not_der = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    for (expected, builder) in [
        ("expiry", plain.clone().expiry(Duration::from_micros(999))),
        ("expiry", plain.clone().expiry(Duration::MAX)),
        ("timeout", plain.clone().timeout(Duration::ZERO)),
        ("key_prefix", plain.clone().key_prefix(&"x".repeat(257))),
        ("seed", plain.clone().seed("rediss://127.0.0.1:2")),
        ("seed", plain.clone().seed("redis://:other@127.0.0.1:2")),
        ("tls_roots_pem", plain.tls_roots_pem(not_der)),
        ("tls_roots_pem", tls.clone().tls_roots_pem(b"no certificate")),
        ("tls_roots_pem", tls.tls_roots_pem(not_der)),
    ] {
        let error = builder.build().unwrap_err();
        assert!(matches!(error, RemoteError::Setting { name, .. } if name == expected), "{error}");
    }
}
