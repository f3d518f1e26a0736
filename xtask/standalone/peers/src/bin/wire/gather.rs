//! Gathering 64 MiB views into a reused buffer.

use std::hint::black_box;

use anyhow::{Result, ensure};
use infermem_wire::{Bytes, DType, Element, Tensor};
use peers::{Report, nanos_each};

const LEN_BYTES: usize = 64 << 20;

pub fn transposes(report: Report) -> Result<()> {
    let storage = storage();
    // Powers of two are what models have, and the worst case for caches. The others are not.
    transpose::<f32>(report, "transpose", &storage, [4096, 4096])?;
    transpose::<u16>(report, "transpose-16bit", &storage, [4096, 8192])?;
    transpose::<f32>(report, "transpose-uneven", &storage, [4000, 4194])?;
    transpose::<u16>(report, "transpose-uneven-16bit", &storage, [4000, 8388])
}

fn transpose<T: Element>(
    report: Report,
    name: &str,
    storage: &Bytes,
    [height, width]: [usize; 2],
) -> Result<()> {
    let data = storage.slice(..height * width * size_of::<T>());
    let matrix = Tensor::from_bytes(T::DTYPE, &[height, width], data)?;
    let (view, values) = (matrix.permute(&[1, 0])?, matrix.values::<T>()?);
    let (mut ours, mut theirs) = (vec![0; view.len_bytes()], vec![T::zeroed(); values.len()]);
    let [our_nanos, their_nanos] = nanos_each(
        1,
        1,
        [&mut || Ok(view.copy_to_slice(black_box(&mut ours))?), &mut || {
            transpose::transpose(&values, black_box(&mut theirs), width, height);
            Ok(())
        }],
    )?;
    ensure!(ours == bytemuck::cast_slice::<T, u8>(&theirs), "the results of {name} differ");
    let detail = detail(our_nanos, their_nanos);
    report.ratio(&format!("wire/{name}"), "transpose", their_nanos / our_nanos, &detail);
    Ok(())
}

/// Other layouts that engines have, each beside a plain copy of as many bytes.
pub fn views(report: Report) -> Result<()> {
    let storage = storage();
    let permuted = |dtype: DType, shape: &[usize], axes: &[usize]| {
        let len_bytes = shape.iter().product::<usize>() * dtype.size_in_bytes();
        Tensor::from_bytes(dtype, shape, storage.slice(..len_bytes))?.permute(axes)
    };
    let views = [
        ("heads", permuted(DType::BF16, &[8192, 32, 128], &[1, 0, 2])?),
        ("reversed-axes", permuted(DType::F32, &[256, 256, 256], &[2, 1, 0])?),
        ("kv-blocks", permuted(DType::BF16, &[2048, 8, 16, 128], &[0, 1, 3, 2])?),
        ("channels-first", permuted(DType::U8, &[21, 1024, 1024, 3], &[0, 3, 1, 2])?),
        ("channels-last", permuted(DType::F16, &[10, 3, 1024, 1024], &[0, 2, 3, 1])?),
    ];
    for (name, view) in views {
        let (mut ours, mut copy) = (vec![0; view.len_bytes()], vec![0; view.len_bytes()]);
        let source = &storage[..copy.len()];
        let [our_nanos, copy_nanos] = nanos_each(
            1,
            1,
            [&mut || Ok(view.copy_to_slice(black_box(&mut ours))?), &mut || {
                black_box(&mut copy).copy_from_slice(source);
                Ok(())
            }],
        )?;
        // A view is compared an element at a time, without the gather, so only its last part.
        let last = view.shape()[0] - 1..view.shape()[0];
        let gathered = Tensor::from_bytes(view.dtype(), view.shape(), ours.into())?;
        ensure!(gathered.narrow(0, last.clone())? == view.narrow(0, last)?, "{name} is wrong");
        let detail = detail(our_nanos, copy_nanos);
        report.ratio(&format!("wire/gather-{name}"), "memcpy", copy_nanos / our_nanos, &detail);
    }
    Ok(())
}

fn storage() -> Bytes {
    let mut storage = vec![0; LEN_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut storage);
    storage.into()
}

fn detail(our_nanos: f64, their_nanos: f64) -> String {
    format!("ours {:.1} ms; theirs {:.1} ms", our_nanos / 1e6, their_nanos / 1e6)
}
