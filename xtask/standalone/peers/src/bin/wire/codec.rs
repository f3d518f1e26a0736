//! Encoding into a reused buffer, and decoding with the drop of the result.

use std::hint::black_box;

use anyhow::{Result, anyhow, ensure};
use infermem_wire::{Bytes, Decoder, Encoder, Tensor};
use peers::{Report, nanos_each};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::engine_outputs::Outputs;
use crate::messages;
use crate::rmp_array::Array;

pub fn plain(report: Report) -> Result<()> {
    beside_rmp_serde(report, "plain", messages::PLAIN)
}

pub fn tensors(report: Report) -> Result<()> {
    beside_rmp_serde(report, "tensors", &Encoder::new().encode(&messages::with_tensors()?)?[0])
}

fn beside_rmp_serde(report: Report, name: &str, bytes: &[u8]) -> Result<()> {
    const NUM_CALLS: usize = 200;
    // On the heap and counted, as a frame from a socket is.
    let frames = [Bytes::copy_from_slice(bytes)];
    let ours: Outputs<Tensor> = Decoder::new().decode(&frames)?;
    let theirs: Outputs<Array> = rmp_serde::from_slice(bytes)?;
    ensure!(*Encoder::new().encode(&ours)? == frames, "we changed the {name} message");
    ensure!(rmp_serde::to_vec(&theirs)? == bytes, "rmp-serde changed the {name} message");

    let mut buffer = Vec::new();
    let mut rmp_encode = || {
        buffer.clear();
        Ok(rmp_serde::encode::write(black_box(&mut buffer), black_box(&theirs))?)
    };
    let mut rmp_decode = || {
        black_box(rmp_serde::from_slice::<Outputs<Array>>(black_box(bytes))?);
        Ok(())
    };
    let encode = nanos_each(NUM_CALLS, 1, [&mut encoding(&ours), &mut rmp_encode])?;
    let decode =
        nanos_each(NUM_CALLS, 1, [&mut decoding::<Outputs<Tensor>>(&frames), &mut rmp_decode])?;
    for (way, [ours, theirs]) in [("encode", encode), ("decode", decode)] {
        let detail = format!("ours {:.1} µs; theirs {:.1} µs", ours / 1e3, theirs / 1e3);
        report.ratio(&format!("wire/{way}-{name}"), "rmp-serde", theirs / ours, &detail);
    }
    Ok(())
}

/// A ratio of 1 means that the time does not depend on the size.
pub fn contiguous(report: Report) -> Result<()> {
    const NUM_CALLS: usize = 20_000;
    let tensor = |mib: usize| Tensor::from_vec(vec![1f32; mib << 18], &[mib << 8, 1024]);
    let (small, large) = (tensor(1)?, tensor(64)?);
    let messages = [Encoder::new().encode(&small)?, Encoder::new().encode(&large)?];
    for (sent, message) in [&small, &large].into_iter().zip(&messages) {
        ensure!(Decoder::new().decode::<Tensor>(message)? == *sent, "the tensor changed");
    }

    let encode = nanos_each(NUM_CALLS, 1, [&mut encoding(&small), &mut encoding(&large)])?;
    let decode = nanos_each(
        NUM_CALLS,
        1,
        [&mut decoding::<Tensor>(&messages[0]), &mut decoding::<Tensor>(&messages[1])],
    )?;
    for (way, [small, large]) in [("encode", encode), ("decode", decode)] {
        let detail = format!("64 MiB {large:.0} ns; 1 MiB {small:.0} ns");
        report.ratio(
            &format!("wire/{way}-contiguous"),
            "infermem at 1 MiB",
            small / large,
            &detail,
        );
    }
    Ok(())
}

fn encoding(value: &impl Serialize) -> impl FnMut() -> Result<()> {
    let (mut encoder, mut buffer) = (Encoder::new(), Vec::new());
    move || {
        let message = black_box(encoder.encode_into(black_box(value), &mut buffer)?);
        buffer = message.into_buffer().map_err(|_| anyhow!("the buffer is still shared"))?;
        Ok(())
    }
}

fn decoding<T: DeserializeOwned>(frames: &[Bytes]) -> impl FnMut() -> Result<()> {
    let decoder = Decoder::new();
    move || {
        black_box(decoder.decode::<T>(black_box(frames))?);
        Ok(())
    }
}
