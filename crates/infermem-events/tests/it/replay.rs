//! The ROUTER socket.

use std::time::Duration;

use infermem_events::{Batch, Form};

use crate::sockets::{Engine, numbers, reply, request};

#[test]
fn each_form_has_its_own_frames() {
    for (form, topic, no_topic) in
        [(Form::Maps, &[&b"kv"[..]][..], &[&b""[..]][..]), (Form::Arrays, &[], &[])]
    {
        let mut engine = Engine::new(|it| it.form(form).topic("kv"));
        (0..2).for_each(|_| engine.step());
        let client = engine.replay_client();
        request(&client, 1);

        let mut frames = client.recv_multipart(0).unwrap();
        let payload = frames.pop().unwrap();
        assert_eq!(frames, [&[&b""[..]], topic, &[&1u64.to_be_bytes()]].concat());
        assert_eq!(Batch::decode(payload.clone()).unwrap().encode(form).unwrap(), payload);
        let end = client.recv_multipart(0).unwrap();
        assert_eq!(end, [&[&b""[..]], no_topic, &[&[0xff; 8], b""]].concat());
    }
}

#[test]
fn the_log_is_bounded_in_batches_and_in_bytes() {
    let mut engine = Engine::new(|it| it.replay_batches(5).buffer_bytes(100_000));
    let client = engine.replay_client();
    (0..8).for_each(|_| engine.step());
    request(&client, 0);
    assert_eq!(numbers(&reply(&client)), [3, 4, 5, 6, 7]);

    (0..8).for_each(|_| engine.large_step());
    request(&client, 0);
    assert_eq!(numbers(&reply(&client)), [13, 14, 15]);
}

#[test]
fn malformed_requests_are_ignored_and_the_rest_are_answered_in_order() {
    let mut engine = Engine::new(|it| it);
    (0..3).for_each(|_| engine.step());
    let client = engine.replay_client();
    let malformed: [&[&[u8]]; 6] =
        [&[b""], &[&[0; 8]], &[b"", b""], &[b"", &[0; 9]], &[b"x", &[0; 8]], &[b"", &[0; 8], b""]];
    malformed.iter().for_each(|frames| client.send_multipart(frames.to_vec(), 0).unwrap());
    [2, 3, u64::MAX, 1].into_iter().for_each(|start| request(&client, start));
    for expected in [&[2][..], &[], &[], &[1, 2]] {
        assert_eq!(numbers(&reply(&client)), expected);
    }
}

#[test]
fn a_stuck_client_holds_up_no_one_and_loses_nothing() {
    let mut engine = Engine::new(|it| it.linger(Duration::ZERO));
    // 18 MB, which is more than the queues and the system buffer.
    (0..600).for_each(|_| engine.large_step());
    let [stuck, gone, other] = [(); 3].map(|()| engine.replay_client());
    for client in [&stuck, &gone] {
        request(client, 0);
        assert_eq!(client.poll(zmq::POLLIN, 20_000).unwrap(), 1);
    }
    drop(gone);

    engine.step();
    request(&other, 0);
    assert_eq!(numbers(&reply(&other)), Vec::from_iter(0..601));
    assert_eq!(numbers(&reply(&stuck)), Vec::from_iter(0..600));
}
