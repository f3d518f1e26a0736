//! The Rust end of `cargo xtask conformance vllm` and `dynamo`, which `python/suite.py` and
//! `python/router.py` start and command.
//!
//! A request is a [`Command`] and then the frames of a message, if there is one to check. The reply
//! is `ok` and a message's frames, or `error` and its text.

mod arrays;
mod engine;
mod numbers;
mod types;
mod workload;

use std::{env, fmt::Debug};

use anyhow::{Context, Result, ensure};
use infermem_wire::{Bytes, DType, Decoder, Encoder, Message};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::workload::{Request, Workload};

/// How long to outlive a Python process that was killed.
const TIMEOUT_MS: i32 = 120_000;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Command {
    /// Lists the names of [`DType`].
    Dtypes(()),
    /// Builds a sample and sends it.
    Make(Sample),
    /// Decodes the message, and compares it with a sample built here.
    Check(Sample),
    /// Makes a cache and its publisher, and sends their endpoints.
    Start(workload::Options),
    /// Waits until someone has subscribed to the events.
    AwaitSubscriber(()),
    /// Serves this many random requests.
    Run(usize),
    /// Serves this request, and sends how many of its tokens were cached, in the tiers too.
    Serve(Request),
    /// Sends how many blocks of each request are on the device.
    Probe(Vec<Request>),
    /// Empties the cache.
    Reset(()),
    /// Asks the cache what it holds.
    Contents(()),
}

/// Names a value that both ends know how to build. The value itself is not in it.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Sample {
    Array(arrays::Case),
    Numbers(String),
    Request(String),
    Outputs(String),
}

fn main() -> Result<()> {
    let socket = zmq::Context::new().socket(zmq::REP)?;
    socket.set_rcvtimeo(TIMEOUT_MS)?;
    socket.connect(&env::args().nth(1).context("usage: vllm-peer ENDPOINT")?)?;
    let mut workload = None;
    loop {
        let frames: Vec<Bytes> = socket.recv_multipart(0)?.into_iter().map(Bytes::from).collect();
        let (status, reply) = match answer(&frames, &mut workload) {
            Ok(message) => ("ok", message.into_frames()),
            Err(error) => ("error", vec![format!("{error:#}").into()]),
        };
        socket.send(status, zmq::SNDMORE)?;
        socket.send_multipart(reply.iter().map(|frame| &frame[..]), 0)?;
    }
}

fn answer(frames: &[Bytes], workload: &mut Option<Workload>) -> Result<Message> {
    let (command, message) = frames.split_at(1);
    match Decoder::new().decode(command)? {
        Command::Dtypes(()) => encode(&DType::ALL.iter().map(|d| d.name()).collect::<Vec<_>>()),
        Command::Make(sample) => make(sample),
        Command::Check(sample) => encode(&check(sample, message).context("mismatch")?),
        Command::Start(options) => encode(&workload.insert(Workload::new(options)?).endpoints()),
        Command::AwaitSubscriber(()) => encode(&started(workload)?.await_subscriber()?),
        Command::Run(num_requests) => encode(&started(workload)?.run(num_requests)?),
        Command::Serve(mut request) => encode(&started(workload)?.serve(&mut request)?),
        Command::Probe(requests) => encode(&started(workload)?.probe(&requests)?),
        Command::Reset(()) => encode(&started(workload)?.reset()?),
        Command::Contents(()) => encode(&started(workload)?.contents()?),
    }
}

fn started(workload: &mut Option<Workload>) -> Result<&mut Workload> {
    workload.as_mut().context("no workload has been started")
}

fn encode(value: &impl Serialize) -> Result<Message> {
    Ok(Encoder::new().encode(value)?)
}

fn make(sample: Sample) -> Result<Message> {
    match sample {
        Sample::Array(case) => {
            Ok(Encoder::new().with_threshold_bytes(case.threshold_bytes).encode(&case.tensor()?)?)
        }
        Sample::Numbers(dtype) => encode(&numbers::make(dtype.parse()?)?),
        Sample::Request(name) => encode(&engine::request(&name)?),
        Sample::Outputs(name) => encode(&engine::outputs(&name)?),
    }
}

fn check(sample: Sample, message: &[Bytes]) -> Result<()> {
    match sample {
        Sample::Array(case) => decodes_to(message, case.tensor()?),
        Sample::Numbers(dtype) => numbers::check(dtype.parse()?, &Decoder::new().decode(message)?),
        Sample::Request(name) => decodes_to(message, engine::request(&name)?),
        Sample::Outputs(name) => decodes_to(message, engine::outputs(&name)?),
    }
}

fn decodes_to<T: DeserializeOwned + PartialEq + Debug>(message: &[Bytes], known: T) -> Result<()> {
    let found: T = Decoder::new().decode(message)?;
    ensure!(
        found == known,
        "got {:.2000}, not {:.2000}",
        format!("{found:?}"),
        format!("{known:?}")
    );
    Ok(())
}
