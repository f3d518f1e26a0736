//! Conversions to and from `ndarray`.

use fastrand::Rng;
use infermem_wire::{DType, ErrorKind, Limit, Tensor, WireDType};
use ndarray::{Array, Array2, ArrayD, Axis, Ix0, Ix1, Ix2, IxDyn, Slice, arr0, array};

use crate::{address, convert, counting};

/// Permuted, sliced, stepped and reversed at random.
fn strided(rng: &mut Rng) -> ArrayD<u32> {
    let shape = Vec::from_iter((0..rng.usize(..5)).map(|_| rng.usize(1..6)));
    let len = shape.iter().product::<usize>() as u32;
    let mut array = ArrayD::from_shape_vec(shape.clone(), (0..len).collect()).unwrap();
    for (axis, &len) in shape.iter().enumerate() {
        let start = if rng.u8(..4) == 0 { rng.usize(..=len) } else { 0 };
        let step = rng.choice([1, 1, -1, -1, 2, -2]).unwrap();
        array.slice_axis_inplace(Axis(axis), Slice::new(start as isize, None, step));
    }
    let mut axes = Vec::from_iter(0..shape.len());
    rng.shuffle(&mut axes);
    array.permuted_axes(axes)
}

#[test]
fn arrays_with_any_strides_cross_the_wire() {
    for seed in 0..300 {
        let make = || strided(&mut Rng::with_seed(seed));
        let (expected, shared) = (make(), make().into_shared());
        for tensor in [
            Tensor::from_array(make()),
            Tensor::from_array(expected.view()),
            Tensor::from_shared_array(shared.clone()),
        ] {
            let tensor = tensor.unwrap();
            assert_eq!(tensor.to_array::<u32, IxDyn>().unwrap(), expected, "seed {seed}");
            let received: Tensor = convert(&tensor).unwrap();
            assert_eq!(received.to_array::<u32, IxDyn>().unwrap(), expected, "seed {seed}");
        }
    }
}

#[test]
fn an_owned_array_keeps_its_memory_there_and_back() {
    let array = Array2::<f32>::ones((16, 32));
    let start = array.as_ptr();
    let transposed = Tensor::from_array(array.reversed_axes()).unwrap();
    let received: Tensor = convert(&transposed.permute(&[1, 0]).unwrap()).unwrap();
    let view = received.to_array::<f32, Ix2>().unwrap();
    assert_eq!((view.is_view(), view.as_ptr(), view.dim()), (true, start, (16, 32)));
}

#[test]
fn a_shared_array_is_not_copied_and_cannot_change_the_tensor() {
    let mut array = array![1u8, 2, 3].into_shared();
    let tensor = Tensor::from_shared_array(array.clone()).unwrap();
    assert_eq!(address(&tensor), array.as_ptr());
    array[0] = 9;
    assert_eq!(*tensor.values::<u8>().unwrap(), [1, 2, 3]);
}

#[test]
fn a_broadcast_is_not_expanded() {
    let row = array![1i16, 2];
    let vast = Tensor::from_array(row.broadcast((1 << 50, 2)).unwrap()).unwrap();
    assert_eq!(*vast.narrow(0, 7..9).unwrap().values::<i16>().unwrap(), [1, 2, 1, 2]);
}

#[test]
fn scalars_and_big_endian_data_convert() {
    let scalar = Tensor::from_array(arr0(7i64)).unwrap();
    assert_eq!(scalar.to_array::<i64, Ix0>().unwrap(), arr0(7));
    let dtype: WireDType = ">u2".parse().unwrap();
    let tensor = Tensor::from_bytes(dtype, &[2], vec![1, 0, 0, 2].into()).unwrap();
    assert_eq!(tensor.to_array::<u16, Ix1>().unwrap(), array![256, 2]);
}

#[test]
fn another_type_or_rank_is_refused() {
    let tensor = counting(&[2, 3]);
    let error = tensor.to_array::<f32, Ix1>().unwrap_err();
    assert_eq!(error.to_string(), "expected 1 dimensions, found shape [2, 3]");
    let error = tensor.to_array::<i32, Ix2>().unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::DTypeMismatch { requested: DType::I32, .. }));
    let error = Tensor::from_array(Array::<u8, _>::zeros(vec![1; 65])).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::LimitExceeded { limit: Limit::Dimensions, .. }));
}
