//! Numbers, and not just their bytes: typed views in each spelling and byte order.

use std::fmt::Debug;

use anyhow::{Result, ensure};
use infermem_dtype::{bf16, f16};
use infermem_wire::{Bytes, Element, Tensor, WireDType};

/// Calls `$f` with the extremes of a type and a number between them, as `arrays.py` lists them.
macro_rules! with_numbers {
    ($dtype:expr, $f:ident($arg:expr)) => {
        with_numbers!($dtype, $f($arg), u8 = 100, u16 = 100, u32 = 100, u64 = 100, i8 = 100,
            i16 = 100, i32 = 100, i64 = 100, f16 = f16::from_f32(-1.5),
            bf16 = bf16::from_f32(-1.5), f32 = -1.5, f64 = -1.5)
    };
    ($dtype:expr, $f:ident($arg:expr), $($t:ty = $middle:expr),*) => {
        match $dtype.element() {
            $(Some(<$t>::DTYPE) => $f::<$t>($arg, [<$t>::MIN, $middle, <$t>::MAX]),)*
            _ => anyhow::bail!("{} has no Rust type", $dtype),
        }
    };
}

pub fn make(dtype: WireDType) -> Result<Tensor> {
    with_numbers!(dtype, spelled(dtype))
}

pub fn check(dtype: WireDType, tensor: &Tensor) -> Result<()> {
    ensure!(tensor.dtype() == dtype, "got {}, not {dtype}", tensor.dtype());
    with_numbers!(dtype, holds(tensor))
}

fn spelled<T: Element>(dtype: WireDType, numbers: [T; 3]) -> Result<Tensor> {
    let tensor = Tensor::from_vec(numbers.into(), &[3])?;
    if dtype.is_big_endian() {
        let bytes = tensor.to_bytes()?;
        let swapped: Bytes =
            bytes.chunks(size_of::<T>()).flat_map(|n| n.iter().rev()).copied().collect();
        return Ok(Tensor::from_bytes(dtype, &[3], swapped)?);
    }
    Ok(if dtype.is_numpy() { tensor.to_numpy()? } else { tensor })
}

fn holds<T: Element + Debug + PartialEq>(tensor: &Tensor, numbers: [T; 3]) -> Result<()> {
    let found = tensor.values::<T>()?;
    ensure!(*found == numbers, "got {found:?}, not {numbers:?}");
    Ok(())
}
