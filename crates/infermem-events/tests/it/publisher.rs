//! The PUB socket.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, SystemTime};

use infermem_events::{Batch, PublishError, Publisher, Translator};
use infermem_kv::{Adapter, KvManager, Prompt};

use crate::sockets::{ANY_PORT, Engine, TIMEOUT, numbered, numbers, reply, request, socket};
use crate::subscriber::Subscriber;
use crate::{compute, manager};

#[test]
fn a_message_is_a_topic_a_number_and_a_batch() {
    let mut engine = Engine::new(|it| it.topic("kv@pod@model").data_parallel_rank(3));
    let subscriber = engine.subscribe();
    for sequence in 0u64..3 {
        let before_s = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        engine.publisher.publish([]).unwrap();
        engine.step();
        let frames = subscriber.recv_multipart(0).unwrap();
        assert_eq!(frames[..2], [&b"kv@pod@model"[..], &sequence.to_be_bytes()]);
        let batch = Batch::decode(frames[2].clone()).unwrap();
        assert_eq!((frames.len(), batch.events.len(), batch.data_parallel_rank), (3, 1, Some(3)));
        assert!((batch.timestamp_s - before_s).abs() < 60.0);
    }
}

#[test]
fn it_connects_to_a_subscriber_that_listens() {
    let subscriber = socket(zmq::SUB);
    subscriber.set_subscribe(b"kv@").unwrap();
    subscriber.bind(ANY_PORT).unwrap();
    let endpoint = subscriber.get_last_endpoint().unwrap().unwrap();
    let mut engine = Engine::new(|it| it.connect(&endpoint).topic("kv@pod@model"));
    std::thread::scope(|scope| {
        // A socket that listens sends its subscriptions only while it is in use.
        let received = scope.spawn(move || subscriber.recv_multipart(0).unwrap());
        assert!(engine.publisher.wait_for_subscriber(TIMEOUT).unwrap());
        engine.step();
        assert_eq!(numbered(received.join().unwrap()).0, 0);
    });
}

#[test]
fn a_large_step_comes_in_small_batches_even_if_the_publisher_is_dropped() {
    let mut engine = Engine::new(|it| it.linger(TIMEOUT));
    let subscriber = engine.subscribe();
    engine.step_with(&(100_000..116_384).collect::<Vec<_>>(), "");
    let num_batches = engine.publisher.num_batches();
    drop(engine);

    let mut picture = Subscriber::default();
    for sequence in 0..num_batches {
        let (received, payload) = numbered(subscriber.recv_multipart(0).unwrap());
        assert!(received == sequence && payload.len() <= 32 << 10, "{} bytes", payload.len());
        picture.apply(Batch::decode(payload).unwrap().events);
    }
    assert_eq!(picture.count("GPU"), 1024);
}

#[test]
fn a_step_past_the_wires_limit_is_split_like_any_other() {
    let mut engine = Engine::cheaply_hashed();
    for salt in b'a'..=b'c' {
        compute(&mut engine.kv, Prompt::new(&[1; 16]).salt(&vec![salt; 43 << 20]));
    }
    engine.publisher.publish(engine.kv.drain_events()).unwrap();
    assert_eq!(engine.publisher.num_batches(), 3);
}

#[test]
fn an_event_too_large_to_encode_fails_its_own_call_and_takes_no_other_with_it() {
    let mut engine = Engine::cheaply_hashed();
    compute(&mut engine.kv, Prompt::new(&[1; 16]).salt(&vec![b's'; 129 << 20]));
    compute(&mut engine.kv, Prompt::new(&[2; 16]));
    let outcome = engine.publisher.publish(engine.kv.drain_events());
    assert!(matches!(outcome, Err(PublishError::Encode(_))), "{outcome:?}");
    engine.publisher.flush().unwrap();
    assert_eq!(engine.publisher.num_batches(), 1);
}

#[test]
fn dropping_publishes_the_steps_that_wait_to_be_translated() {
    let mut engine = Engine::new(|it| it.linger(TIMEOUT));
    let subscriber = engine.subscribe();
    (0..100).for_each(|token| engine.step_with(&[token; 160], ""));
    drop(engine);
    for sequence in 0..100 {
        assert_eq!(numbered(subscriber.recv_multipart(0).unwrap()).0, sequence);
    }
}

#[test]
fn an_engine_that_outruns_the_translator_loses_no_event() {
    // The steps, of 20 KB, overfill the queue. Their batches, of 10 KB, all fit in the log.
    let mut engine = Engine::new(|it| it.buffer_bytes(256 << 10));
    (0..24).for_each(|token| engine.step_with(&[token; 4096], ""));

    let (client, mut picture) = (engine.replay_client(), Subscriber::default());
    request(&client, 0);
    let batches = reply(&client);
    assert_eq!(numbers(&batches), Vec::from_iter(0..24));
    batches
        .into_iter()
        .for_each(|(_, payload)| picture.apply(Batch::decode(payload).unwrap().events));
    assert_eq!(picture.count("GPU"), 1024);
}

#[test]
fn long_keys_make_shorter_events_and_not_larger_batches() {
    let mut engine = Engine::new(|it| it);
    let (tokens, adapter) = ([1; 2048], Adapter::new(&"a".repeat(300), b"weights"));
    compute(&mut engine.kv, Prompt::new(&tokens).adapter(&adapter));
    engine.publisher.publish(engine.kv.drain_events()).unwrap();

    let (client, mut picture) = (engine.replay_client(), Subscriber::default());
    request(&client, 0);
    for (_, payload) in reply(&client) {
        assert!(payload.len() <= 32 << 10, "{} bytes", payload.len());
        picture.apply(Batch::decode(payload).unwrap().events);
    }
    assert_eq!(picture.count("GPU"), 128);
}

#[test]
fn a_subscriber_that_does_not_read_misses_batches_and_holds_nothing_up() {
    let mut engine = Engine::new(|it| it.buffer_bytes(256 << 10).linger(Duration::ZERO));
    let subscriber = engine.subscribe();
    // 60 MB, which is more than the system buffers.
    (0..2000).for_each(|_| engine.large_step());

    let mut num_received = 0;
    while numbered(subscriber.recv_multipart(0).unwrap()).0 < 2000 {
        num_received += 1;
        // Once its queue has room, it hears of new batches again.
        while subscriber.poll(zmq::POLLIN, 1).unwrap() == 0 {
            engine.step();
        }
    }
    assert!((1..1000).contains(&num_received), "{num_received}");
}

#[test]
fn a_peer_that_keeps_subscribing_holds_nothing_up() {
    let mut engine = Engine::new(|it| it.linger(Duration::ZERO));
    // ZMTP by hand, since a ZeroMQ socket would drop what the publisher has no room for.
    let mut peer = &TcpStream::connect(&engine.publisher.endpoint()["tcp://".len()..]).unwrap();
    let greeting = [&b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL"[..], &[0; 48]].concat();
    let ready = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03SUB";
    peer.write_all(&greeting).unwrap();
    peer.read_exact(&mut [0; 64 + 2]).unwrap();
    peer.write_all(&[&ready[..], b"\0\x01\x01"].concat()).unwrap();
    assert!(engine.publisher.wait_for_subscriber(TIMEOUT).unwrap());

    let notice = |kind| [&[2][..], &4001u64.to_be_bytes(), &[kind], &[b'x'; 4000]].concat();
    let join_and_leave = [notice(1), notice(0)].concat();
    peer.write_all(&join_and_leave.repeat(8)).unwrap();
    std::thread::scope(|scope| {
        let sent =
            scope.spawn(move || (0..10_000).try_for_each(|_| peer.write_all(&join_and_leave)));
        (0..100).for_each(|_| engine.step());
        peer.shutdown(Shutdown::Both).unwrap();
        assert!(sent.join().unwrap().is_err(), "the steps waited for the peer to finish");
    });
}

#[test]
fn dropping_gives_up_on_a_subscriber_that_does_not_read() {
    let mut engine = Engine::new(|it| it.linger(Duration::from_millis(20)));
    let subscriber = engine.subscribe();
    (0..500).for_each(|_| engine.large_step());
    drop(engine);
    assert_eq!(numbered(subscriber.recv_multipart(0).unwrap()).0, 0);
}

#[test]
fn a_late_subscriber_finds_earlier_batches_in_the_log() {
    let mut engine = Engine::new(|it| it);
    assert!(!engine.publisher.wait_for_subscriber(Duration::ZERO).unwrap());
    (0..3).for_each(|_| engine.step());
    let (subscriber, client) = (engine.subscribe(), engine.replay_client());
    engine.step();
    // It may have joined while the earlier ones were on their way.
    let mut received = std::iter::repeat_with(|| numbered(subscriber.recv_multipart(0).unwrap()));
    let live = received.find(|(sequence, _)| *sequence == 3).unwrap();
    request(&client, 0);
    let replayed = reply(&client);
    assert_eq!((numbers(&replayed), &replayed[3]), (vec![0, 1, 2, 3], &live));
}

#[test]
fn the_default_endpoint_is_on_loopback() {
    let builder = Publisher::builder(Translator::new(&manager(1)));
    assert!(format!("{builder:?}").contains(r#" endpoint: "tcp://127.0.0.1:5557""#));
}

#[test]
fn a_bad_endpoint_is_an_error_that_names_it() {
    let kv = manager(1);
    let first = Publisher::bind(&kv, ANY_PORT).unwrap();
    assert_eq!(first.replay_endpoint(), None);
    for bad in [first.endpoint(), "", "5557", "tcp://127.0.0.1", "smoke://x", "tcp://\0"] {
        let replay = Publisher::builder(Translator::new(&kv)).bind(ANY_PORT).replay(bad).build();
        for outcome in [Publisher::bind(&kv, bad), replay] {
            let error = outcome.unwrap_err();
            assert!(matches!(error, PublishError::Endpoint { endpoint, .. } if endpoint == bad));
        }
    }
}

#[test]
fn an_endpoint_that_no_one_could_reach_as_written_is_refused() {
    for (bad, cause) in [
        ("inproc://events", "inproc"),
        ("tcp://127.0.0.1:95557", "port"),
        ("tcp://127.0.0.1:45557x", "port"),
        ("tcp://localhost:0", "an IP address"),
    ] {
        let outcome = Publisher::bind(&manager(1), bad);
        let is_refused = matches!(&outcome, Err(PublishError::Endpoint { cause: given, .. }) if given.contains(cause));
        assert!(is_refused, "{bad}: {outcome:?}");
    }
}

#[test]
fn a_manager_with_its_events_off_is_refused() {
    let kv = KvManager::builder(8, 4).build().unwrap();
    let error = Publisher::bind(&kv, ANY_PORT).unwrap_err();
    assert!(matches!(error, PublishError::EventsOff));
    assert!(error.to_string().contains("events(true)"), "{error}");
}
