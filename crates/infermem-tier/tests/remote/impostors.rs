//! Scripted servers, for what a real one does not do on request.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, OnceLock};
use std::thread;
use std::time::Duration;

use infermem_tier::{RemoteError, RemoteStore, Store, conformance::Samples};
use rstest::rstest;

use crate::{cause, patient};

const ALONE: &str = "-ERR This instance has cluster support disabled\r\n";

/// Gives the address of a server that answers each command with what `answer` makes of the number
/// of its connection and its words. `None` hangs up.
fn serve(answer: impl Fn(usize, &[&str]) -> Option<String> + Send + Sync + 'static) -> String {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
    let address = listener.local_addr().unwrap().to_string();
    let talk = move |number, mut stream: TcpStream| {
        let mut parser = redis::Parser::new();
        stream.set_nodelay(true).unwrap();
        while let Ok(redis::Value::Array(args)) = parser.parse_value(&stream) {
            let words = Vec::from_iter(args.iter().map(|arg| match arg {
                redis::Value::BulkString(bytes) => str::from_utf8(bytes).unwrap_or(""),
                _ => "",
            }));
            let Some(reply) = answer(number, &words) else { return };
            _ = stream.write_all(reply.as_bytes());
        }
    };
    thread::spawn(move || {
        for (number, stream) in listener.incoming().enumerate() {
            let talk = talk.clone();
            thread::spawn(move || talk(number, stream.unwrap()));
        }
    });
    address
}

/// What an empty server says.
fn empty(words: &[&str]) -> Option<String> {
    let reply = match words[0] {
        "CLUSTER" => ALONE,
        "SET" => "+OK\r\n",
        "GETRANGE" => "$0\r\n\r\n",
        _ => ":0\r\n",
    };
    Some(reply.into())
}

#[test]
fn a_late_reply_is_never_taken_for_the_next_calls() {
    let (has_stalled, owes) = (AtomicBool::new(false), AtomicBool::new(false));
    // The first connection owes a "yes", which comes as soon as it is used again.
    let address = serve(move |connection, words| {
        if words[0] == "PEXPIRE" && !has_stalled.swap(true, SeqCst) {
            owes.store(true, SeqCst);
            return Some(String::new());
        }
        let late = if connection == 0 && owes.swap(false, SeqCst) { ":1\r\n" } else { "" };
        Some(format!("{late}{}", empty(words)?))
    });
    let builder = RemoteStore::builder(&format!("redis://{address}"));
    let store = builder.timeout(Duration::from_millis(500)).build().unwrap();
    let keys = Samples::new(8).keys([0]);
    assert!(matches!(cause(store.contains(&keys)), RemoteError::TimedOut { .. }));
    assert_eq!(store.contains(&keys).unwrap(), [false]);
}

#[test]
fn a_write_that_is_not_read_times_out() {
    // The first block is small. Nothing is read after it, and the second overflows every buffer.
    let address = serve(move |_, words| {
        if words[0] == "SET" {
            loop {
                thread::park();
            }
        }
        empty(words)
    });
    let builder = RemoteStore::builder(&format!("redis://{address}"));
    let store = builder.timeout(Duration::from_millis(300)).build().unwrap();
    let blocks = [8, 16 << 20].map(|len_bytes| Samples::new(len_bytes).blocks([0]).unwrap());
    let error = cause(store.put(&blocks.concat(), &mut Vec::new()));
    assert!(matches!(error, RemoteError::TimedOut { .. }), "{error}");
}

#[test]
fn no_call_waits_for_another() {
    // None of the three is answered until all have arrived.
    let (samples, barrier) = (Samples::new(8), Barrier::new(3));
    let address = serve(move |_, words| {
        let is_for = |number| words[1] == crate::name(samples.key(number));
        if words[0] == "SET" || words[0] == "PEXPIRE" && (is_for(1) || is_for(2)) {
            barrier.wait();
        }
        empty(words)
    });
    let store = patient(&format!("redis://{address}")).build().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(samples.put(&store, [0]).unwrap(), []));
        scope.spawn(|| assert_eq!(store.contains(&samples.keys([1])).unwrap(), [false]));
        scope.spawn(|| assert_eq!(samples.served(&store, [2]).unwrap(), []));
    });
}

#[test]
fn a_batch_is_sent_before_any_reply_is_awaited() {
    let num_asked = AtomicUsize::new(0);
    let address = serve(move |_, words| match words[0] {
        "PEXPIRE" if num_asked.fetch_add(1, SeqCst) < 99 => Some(String::new()),
        "PEXPIRE" => Some(":1\r\n".repeat(100)),
        _ => empty(words),
    });
    let store = patient(&format!("redis://{address}")).build().unwrap();
    assert_eq!(store.contains(&Samples::new(8).keys(0..100)).unwrap(), [true; 100]);
}

#[rstest]
#[case::quoted("-ERR unknown command 'AUTH', with args beginning with: 'hunter2'\r\n")]
#[case::echoed("$7\r\nhunter2\r\n")]
#[case::garbled(":hunter2\r\n")]
fn a_password_that_the_server_repeats_goes_no_further(#[case] reply: &'static str) {
    let address = serve(move |_, _| Some(reply.into()));
    let store = patient(&format!("redis://:hunter2@{address}")).build().unwrap();
    let error = cause(store.contains(&Samples::new(8).keys([0])));
    let shown = format!("{error} {error:?}");
    assert!(shown.contains(&address) && !shown.contains("hunter2"), "{shown}");
}

#[test]
fn a_server_that_knows_no_users_is_given_the_password_alone() {
    let address = serve(move |_, words| match words {
        ["AUTH", "secret"] => Some("+OK\r\n".into()),
        ["AUTH", ..] => Some("-ERR wrong number of arguments for 'auth' command\r\n".into()),
        _ => empty(words),
    });
    let ask = |password| {
        let store = patient(&format!("redis://user:{password}@{address}")).build().unwrap();
        store.contains(&Samples::new(8).keys([0]))
    };
    assert_eq!(ask("secret").unwrap(), [false]);
    assert!(matches!(cause(ask("wrong")), RemoteError::Login { .. }));
}

#[rstest]
#[case::overrun(80, "does not answer as")]
#[case::stalled(40, "did not answer within")]
fn a_value_that_belies_its_length_is_an_error_that_keeps_no_block(
    #[case] sent_bytes: usize,
    #[case] expected: &str,
) {
    let address = serve(move |_, words| match words[0] {
        "GETRANGE" => Some(format!("$72\r\n{}\r\n", "x".repeat(sent_bytes))),
        _ => empty(words),
    });
    let builder = RemoteStore::builder(&format!("redis://{address}"));
    let store = builder.timeout(Duration::from_secs(1)).build().unwrap();
    let (keys, pool) = (Samples::new(8).keys([0]), Samples::new(8).pool(1).unwrap());
    let error = cause(store.get(&keys, &pool));
    assert!(error.to_string().contains(expected), "{error}");
    assert_eq!(store.contains(&keys).unwrap(), [false]);
    pool.take().unwrap();
}

#[rstest]
#[case::another_protocol("HTTP/1.1 400 Bad Request\r\n\r\n")]
#[case::no_layout(":1\r\n")]
#[case::slot_out_of_range("*1\r\n*3\r\n:0\r\n:16384\r\n*2\r\n$0\r\n\r\n:1\r\n")]
fn what_is_no_server_is_an_error(#[case] reply: &'static str) {
    let address = serve(move |_, _| Some(reply.into()));
    let store = patient(&format!("redis://{address}")).build().unwrap();
    let error = cause(store.contains(&Samples::new(8).keys([0])));
    assert!(matches!(error, RemoteError::Protocol { .. }), "{error}");
}

#[rstest]
fn a_length_that_is_only_claimed_is_not_allocated(#[values('$', '*')] kind: char) {
    // Allocating this much would abort. The next command gets the hang-up.
    let address = serve(move |_, words| match words[0] {
        "PEXPIRE" => Some(format!("{kind}{}\r\n", 1_u64 << 58)),
        "GETRANGE" => None,
        _ => empty(words),
    });
    let store = patient(&format!("redis://{address}")).build().unwrap();
    let error = cause(Samples::new(8).served(&store, [0]));
    assert!(matches!(error, RemoteError::Connection { .. }), "{error}");
}

#[test]
fn redirections_in_a_circle_end() {
    let known = Arc::new(OnceLock::<String>::new());
    let own = Arc::clone(&known);
    let address = serve(move |_, words| match words[0] {
        "PEXPIRE" => Some(format!("-MOVED 1 {}\r\n", own.wait())),
        _ => empty(words),
    });
    known.set(address.clone()).unwrap();
    let store = patient(&format!("redis://{address}")).build().unwrap();
    let error = cause(store.contains(&Samples::new(8).keys([0])));
    assert!(matches!(error, RemoteError::Unserved { .. }), "{error}");
}
