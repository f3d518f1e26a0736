//! Fetching a model by name, from a hub on this machine.

#[allow(dead_code, reason = "the other targets use the rest")]
#[path = "it/tiny.rs"]
mod tiny;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;
use std::{fs, thread};

use tiny::Tiny;

/// What the hub does in place of sending a file's last byte.
enum Fault {
    BreakOff,
    Stall,
}

/// Serves a folder as the private model `me/tiny`, whose first reply is "busy". The first download
/// of weights breaks off, and the second stalls.
fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let mut faults = [Fault::BreakOff, Fault::Stall].into_iter();
        for (index, mut stream) in listener.incoming().map(Result::unwrap).enumerate() {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let file = request[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
            let (status, mut body) = match fs::read(folder.join(file)) {
                _ if index == 0 => (503, vec![]),
                _ if !request.iter().any(|line| line.ends_with("Bearer secret")) => (401, vec![]),
                Ok(body) => (200, body),
                Err(_) => (404, vec![]),
            };
            let headers = format!("x-repo-commit: abc1\r\ncontent-length: {}", body.len());
            write!(stream, "HTTP/1.1 {status} -\r\nconnection: close\r\n{headers}\r\n\r\n")
                .unwrap();
            if request[0].starts_with("HEAD") {
                continue;
            }
            let fault = if file == "model.safetensors" { faults.next() } else { None };
            if fault.is_some() {
                body.pop();
            }
            stream.write_all(&body).unwrap();
            if let Some(Fault::Stall) = fault {
                // Waits for the client to hang up.
                stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
                let _ = stream.peek(&mut [0]);
            }
        }
    });
    endpoint
}

fn run(home: &Path, variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_infermem-engine"));
    command.args(["--model", "me/tiny", "--requests", "requests.jsonl", "--kv-blocks", "8"]);
    command.current_dir(home).env_clear().env("HOME", home).envs(variables.iter().copied());
    command.output().unwrap()
}

#[test]
fn a_model_is_fetched_whole_and_then_needs_no_hub() {
    let (model, home) = (Tiny::new(), tempfile::tempdir().unwrap());
    let (endpoint, home) = (serve(model.path("")), home.path());
    fs::write(home.join("requests.jsonl"), r#"{"prompt_ids": [1], "max_tokens": 1}"#).unwrap();
    let failure = |variables: &[(&str, &str)]| {
        let output = run(home, variables);
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    let (hub, token) = (("HF_ENDPOINT", &*endpoint), ("HF_TOKEN", "secret"));
    assert!(failure(&[hub]).contains("needs an HF_TOKEN"));
    assert!(failure(&[hub, token, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).contains("HTTP 401"));
    assert!(failure(&[hub, token]).contains("model.safetensors"));
    let timeout = |secs| failure(&[hub, token, ("HF_HUB_DOWNLOAD_TIMEOUT", secs)]);
    assert!(timeout("2").contains("model.safetensors: timeout"));
    assert!(timeout("soon").contains("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number"));

    let weights = "models--me--tiny/snapshots/abc1/model.safetensors";
    assert!(!home.join(".cache/huggingface/hub").join(weights).exists());
    fs::write(home.join("token"), "secret\n").unwrap();
    for (variables, cache) in [
        ([token, token], ".cache/huggingface/hub"),
        ([("HF_HOME", "."), ("XDG_CACHE_HOME", "unused")], "hub"),
        ([("XDG_CACHE_HOME", "xdg"), ("HF_TOKEN_PATH", "token")], "xdg/huggingface/hub"),
        ([("HF_HUB_CACHE", "own"), token], "own"),
    ] {
        let output = run(home, &[hub, variables[0], variables[1]]);
        assert!(output.status.success(), "{output:?}");
        assert!(home.join(cache).join(weights).exists(), "{cache}");
    }
    // This hub has no model, so a fetch works only through the first as a proxy.
    let empty = serve(home.join("nothing"));
    let base = [("HF_ENDPOINT", &*empty), token, ("HF_HUB_CACHE", "proxied")];
    let (own, all) = (("http_proxy", &*endpoint), ("ALL_PROXY", &*empty));
    for more in [[own, ("NO_PROXY", "127.0.0.1")], [("HTTPS_PROXY", &*endpoint); 2]] {
        assert!(failure(&[&base[..], &more[..]].concat()).contains("HTTP 404"));
    }
    assert!(run(home, &[&base[..], &[own, all][..]].concat()).status.success());

    // Without the token, any request to the hub would fail.
    assert!(run(home, &[hub]).status.success());
}
