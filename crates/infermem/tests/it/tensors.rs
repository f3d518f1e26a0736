//! Device buffers in messages.

use std::borrow::Cow;

use infermem::{
    DType, TensorCopyError,
    device::StreamMode,
    download_tensor, upload_tensor,
    wire::{Decoder, Encoder, Tensor, WireDType},
};

use crate::{device, once, thoroughly};

#[test]
fn a_message_keeps_its_bytes_when_the_buffer_is_written_again() {
    thoroughly(|| {
        let device = device();
        let stream = device.stream(StreamMode::Queued).unwrap();
        let buffer = device.alloc(404, "logits").unwrap();
        stream.upload(&[0.5f32; 101], &buffer).unwrap();
        let tensor = download_tensor(&stream, &buffer, DType::F32, &[101]).unwrap();
        let message = Encoder::new().encode(&tensor).unwrap();

        stream.memset(&buffer, 0xff).unwrap();
        stream.synchronize().unwrap();
        let received: Tensor = Decoder::new().decode(&message).unwrap();
        let values = received.values::<f32>().unwrap();
        assert!(matches!(values, Cow::Borrowed(_)));
        assert_eq!(*values, [0.5; 101]);
    });
}

#[test]
fn a_view_is_uploaded_in_c_order_and_can_be_dropped_at_once() {
    thoroughly(|| {
        let device = device();
        let stream = device.stream(StreamMode::Queued).unwrap();
        let buffer = device.alloc_typed::<i16>(6, "ids").unwrap();
        let hold = stream.hold().unwrap();
        let matrix = Tensor::from_vec(vec![1i16, 2, 3, 4, 5, 6], &[2, 3]).unwrap();
        upload_tensor(&stream, &matrix.permute(&[1, 0]).unwrap(), &buffer).unwrap();
        drop((matrix, hold));
        assert_eq!(buffer.to_vec(&stream).unwrap(), [1, 4, 2, 5, 3, 6]);
    });
}

#[test]
fn empty_scalar_and_bool_tensors_go_there_and_back() {
    once(|| {
        let device = device();
        let stream = device.stream(StreamMode::Inline).unwrap();
        let memory = device.alloc(8, "scratch").unwrap();
        for tensor in [
            Tensor::from_vec(Vec::<f32>::new(), &[3, 0]).unwrap(),
            Tensor::scalar(1984i64).to_numpy().unwrap(),
            Tensor::from_bools(&[true, false, true], &[3]).unwrap(),
        ] {
            let buffer = memory.slice(..tensor.len_bytes()).unwrap();
            upload_tensor(&stream, &tensor, &buffer).unwrap();
            let back = download_tensor(&stream, &buffer, tensor.dtype(), tensor.shape());
            assert_eq!(back.unwrap(), tensor);
        }
    });
}

#[test]
fn bytes_that_a_kernel_would_misread_are_refused_and_change_nothing() {
    once(|| {
        let device = device();
        let stream = device.stream(StreamMode::Inline).unwrap();
        let buffer = device.alloc_typed::<u8>(4, "scratch").unwrap();
        let upload = |dtype: &str, len: usize| {
            let dtype: WireDType = dtype.parse().unwrap();
            let data = vec![2; len * dtype.size_in_bytes()].into();
            let tensor = Tensor::from_bytes(dtype, &[len], data).unwrap();
            upload_tensor(&stream, &tensor, &buffer).unwrap_err()
        };
        assert!(matches!(upload(">f4", 1), TensorCopyError::BigEndian { .. }));
        assert_eq!(upload("bool", 4).to_string(), "element 0 of a bool tensor is 2");
        assert_eq!(upload("uint8", 3).to_string(), "the dtype and shape need 3 bytes, not 4");
        assert_eq!(buffer.to_vec(&stream).unwrap(), [0; 4]);

        for shape in [[1, 2], [usize::MAX, 2]] {
            let result = download_tensor(&stream, &buffer, DType::F32, &shape);
            assert!(matches!(result, Err(TensorCopyError::Tensor(_))));
        }
    });
}
