//! Tensors: their views, typed access, and where the encoder puts them.

use std::borrow::Cow;

use infermem_dtype::bf16;
use infermem_wire::{Bytes, DType, Dialect, Element, Encoder, ErrorKind, Tensor, WireDType};

use crate::{address, counting, encode, round_trip};

fn dtype(name: &str) -> WireDType {
    name.parse().unwrap()
}

#[test]
fn a_scalar_has_vllms_bytes() {
    let message = round_trip(&Tensor::scalar(1984i64));
    assert_eq!(*message[0], *b"\x93\xa5int64\x90\xd7\x03\xc0\x07\0\0\0\0\0\0");
}

#[test]
fn a_tensor_is_inline_strictly_below_the_threshold() {
    for (dialect, threshold) in [(Dialect::V0_8_4, 512), (Dialect::V0_8_5, 256)] {
        let num_frames = |len| {
            let tensor = Tensor::from_vec(vec![0u8; len], &[len]).unwrap();
            Encoder::new().with_dialect(dialect).encode(&tensor).unwrap().len()
        };
        assert_eq!((num_frames(threshold - 1), num_frames(threshold)), (1, 2));
    }
}

#[test]
fn the_old_dialect_keeps_scalars_inline_and_has_no_bfloat16() {
    let mut old = Encoder::new().with_threshold_bytes(0).with_dialect(Dialect::V0_8_4);
    assert_eq!(*old.encode(&Tensor::scalar(7u8)).unwrap(), [&b"\x93\xa3|u1\x90\xd4\x03\x07"[..]]);
    let error = old.encode(&Tensor::scalar(bf16::ONE)).unwrap_err();
    assert_kind!(
        error.kind(),
        ErrorKind::NoNumpySpelling { dtype, .. } if *dtype == DType::BF16.into()
    );
}

#[test]
fn the_same_tensor_twice_gives_two_frames() {
    let tensor = counting(&[64]);
    let message = encode(&[&tensor, &tensor]);
    assert_eq!([message[1].as_ptr(), message[2].as_ptr()], [address(&tensor); 2]);
}

#[test]
fn every_dtype_keeps_its_spelling() {
    let torch = DType::ALL.iter().map(|dtype| (dtype.name(), dtype.size_in_bytes()));
    let others = [("float8_e8m0fnu", 1), (">c16", 16), ("|b1", 1), (">U12", 48), ("|S7", 7)];
    for (name, size) in torch.chain(others) {
        assert_eq!(dtype(name).to_string(), name);
        round_trip(&Tensor::from_bytes(dtype(name), &[3], vec![1; 3 * size].into()).unwrap());
    }
}

#[test]
fn a_typed_view_borrows_when_aligned_and_copies_when_not() {
    let words = Tensor::from_vec(vec![0x0403_0201u32, 0x0807_0605], &[2]).unwrap();
    let view = |start| {
        let data = words.as_bytes().unwrap().slice(start..start + 4);
        Tensor::from_bytes(DType::U32, &[1], data).unwrap()
    };
    assert!(matches!(view(4).values::<u32>().unwrap(), Cow::Borrowed([0x0807_0605])));
    assert!(matches!(view(1).values::<u32>().unwrap(), Cow::Owned(v) if v == [0x0504_0302]));
    let flags = Tensor::from_bools(&[true, false], &[2]).unwrap();
    assert!(matches!(flags.bools().unwrap(), Cow::Borrowed([true, false])));
}

#[test]
fn a_typed_view_checks_the_dtype() {
    let floats = counting(&[2]);
    let refusals =
        [(floats.values::<u32>().err(), DType::U32), (floats.bools().err(), DType::Bool)];
    for (error, dtype) in refusals {
        assert_kind!(
            error.unwrap().kind(),
            &ErrorKind::DTypeMismatch { requested, actual, .. }
                if requested == dtype && actual == DType::F32.into()
        );
    }
}

#[test]
fn big_endian_numbers_are_swapped_one_by_one() {
    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C)]
    struct Complex(f32, f32);

    impl Element for Complex {
        const DTYPE: DType = DType::Complex64;
    }

    let data = Bytes::from([1f32.to_be_bytes(), 2f32.to_be_bytes()].concat());
    let floats = Tensor::from_bytes(dtype(">f4"), &[2], data.clone()).unwrap();
    assert_eq!(*floats.values::<f32>().unwrap(), [1.0, 2.0]);
    let complex = Tensor::from_bytes(dtype(">c8"), &[], data).unwrap();
    assert_eq!(*complex.values::<Complex>().unwrap(), [Complex(1.0, 2.0)]);
}

#[test]
fn a_view_that_is_contiguous_is_not_gathered() {
    let matrix = counting(&[10, 64]);
    let twice = matrix.permute(&[1, 0]).unwrap().permute(&[1, 0]).unwrap();
    assert_eq!(encode(&twice)[1].as_ptr(), address(&matrix));
    let row = matrix.narrow(0, 2..3).unwrap().permute(&[1, 0]).unwrap();
    assert_eq!(encode(&row)[1].as_ptr(), address(&matrix).wrapping_add(2 * 64 * 4));
}

#[test]
fn a_gathered_frame_is_reused_only_after_it_is_dropped() {
    let mut encoder = Encoder::new();
    let source = counting(&[64, 64]);
    let (left, right) = (source.narrow(1, 0..32).unwrap(), source.narrow(1, 32..60).unwrap());

    let in_flight = encoder.encode(&left).unwrap();
    let second = encoder.encode(&right).unwrap();
    assert_eq!(in_flight[1], left.to_bytes().unwrap());

    let pointer = in_flight[1].as_ptr();
    drop(in_flight);
    let third = encoder.encode(&right).unwrap();
    assert_eq!((third[1].as_ptr(), &third), (pointer, &second));
}

#[test]
fn channels_are_split_and_joined_again() {
    for (dtype, size) in [("uint8", 1), ("float16", 2), ("float32", 4), ("float64", 8)] {
        for num_channels in 2..=9 {
            let data = Bytes::from_iter((0..555 * num_channels * size).map(|i| (i % 251) as u8));
            let dtype: WireDType = dtype.parse().unwrap();
            let pixels = Tensor::from_bytes(dtype, &[555, num_channels], data).unwrap();
            let view = pixels.permute(&[1, 0]).unwrap();
            let planes = Tensor::from_bytes(dtype, view.shape(), view.to_bytes().unwrap()).unwrap();
            assert_eq!(planes, view);
            let joined = planes.permute(&[1, 0]).unwrap().to_bytes().unwrap();
            assert_eq!(joined, pixels.as_bytes().unwrap());
        }
    }
}

/// 8 MiB is where the destination starts to be written past the cache.
#[test]
fn a_large_transpose_is_right_in_a_misaligned_buffer() {
    let (height, width) = (1040, 1030);
    let values = Vec::from_iter(0..(height * width) as u64);
    let view = Tensor::from_vec(values, &[height, width]).unwrap().permute(&[1, 0]).unwrap();
    let mut buffer = vec![0; view.len_bytes() + 128];
    for past_a_line in [3, 24] {
        let start = buffer.as_ptr().align_offset(64) + past_a_line;
        let out = &mut buffer[start..][..view.len_bytes()];
        view.copy_to_slice(out).unwrap();
        for (i, &bytes) in out.as_chunks().0.iter().enumerate() {
            assert_eq!(u64::from_le_bytes(bytes) as usize, i % height * width + i / height);
        }
    }
}

#[test]
fn views_must_stay_inside_their_storage() {
    let view = |strides: &[isize], offset| {
        Tensor::from_strided_bytes(DType::U16, &[2, 3], strides, offset, vec![0; 13].into())
    };
    assert!(view(&[3, 1], 0).is_ok() && view(&[-3, -1], 5).is_ok());
    assert_kind!(
        view(&[3, 1], 1).unwrap_err().kind(),
        ErrorKind::ViewOutOfBounds { first: 1, last: 6, num_elements: 6, .. }
    );
    assert_kind!(
        view(&[-3, 1], 2).unwrap_err().kind(),
        ErrorKind::ViewOutOfBounds { first: -1, last: 4, num_elements: 6, .. }
    );
    assert!(view(&[isize::MAX, isize::MIN], usize::MAX).is_err());
    assert!(matches!(view(&[1], 0).unwrap_err().kind(), ErrorKind::InvalidView { .. }));
}

#[test]
fn the_stride_of_a_dimension_of_one_does_not_matter() {
    let storage = Bytes::from_static(&[1, 0, 2, 0]);
    let view =
        Tensor::from_strided_bytes(DType::U16, &[1, 2], &[isize::MIN, -1], 1, storage).unwrap();
    assert_eq!(*view.narrow(0, 0..1).unwrap().values::<u16>().unwrap(), [2, 1]);
    assert_eq!(view.narrow(0, 1..1).unwrap().shape(), [0, 2]);
}

#[test]
fn bad_axes_ranges_and_lengths_are_errors() {
    let matrix = counting(&[2, 3]);
    let backwards = std::ops::Range { start: 2, end: 1 };
    let results = [
        matrix.permute(&[0]),
        matrix.permute(&[1, 1]),
        matrix.narrow(2, 0..1),
        matrix.narrow(1, backwards),
    ];
    for result in results {
        assert!(matches!(result.unwrap_err().kind(), ErrorKind::InvalidView { .. }));
    }
    let error = matrix.narrow(1, 1..4).unwrap_err();
    assert_eq!(error.to_string(), "the range 1..4 of axis 1 does not fit shape [2, 3]");

    let kind = ErrorKind::DataLength { expected_bytes: 24, actual_bytes: 20 };
    assert_eq!(*Tensor::from_vec(vec![0f32; 5], &[2, 3]).unwrap_err().kind(), kind);
    assert_eq!(*matrix.copy_to_slice(&mut [0; 20]).unwrap_err().kind(), kind);
}

#[test]
fn equality_looks_at_dtype_shape_and_elements() {
    let square = counting(&[2, 2]);
    let transposed = square.permute(&[1, 0]).unwrap();
    assert_eq!(transposed, Tensor::from_vec(vec![0f32, 2.0, 1.0, 3.0], &[2, 2]).unwrap());
    for other in [transposed, counting(&[4]), square.to_numpy().unwrap()] {
        assert_ne!(square, other);
    }
}
