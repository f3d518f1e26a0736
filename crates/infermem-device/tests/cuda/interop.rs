//! Sharing with an engine that uses cudarc or raw handles.

use std::sync::Arc;
use std::{ptr, thread};

use infermem_device::StreamMode::{Inline, Queued};
use infermem_device::cuda::cudarc::driver::{CudaContext, result, sys};
use infermem_device::cuda::{CudaBackend, wait_for_dropped_streams};
use infermem_device::{CopyRange, Device, Error, Faulty, Tracked};

use crate::{Outcome, bytes_of, on_gpu};

pub fn current_context() -> Option<sys::CUcontext> {
    result::ctx::get_current().unwrap()
}

/// cudarc leaves its context current, even once it is gone.
pub fn unbind() -> Outcome {
    // SAFETY: null means no context.
    Ok(unsafe { result::ctx::set_current(ptr::null_mut()) }?)
}

#[test]
fn an_engines_context_stream_and_memory_are_used_and_given_back() {
    on_gpu(8, || {
        let context = CudaContext::new(0)?;
        let theirs = context.new_stream()?;
        let slice = theirs.clone_htod(&[1u8, 2, 3, 4])?;
        unbind()?;
        {
            let device =
                Device::new(Faulty::new(Tracked::new(CudaBackend::from_cudarc(&context)?)));
            let stream = device.adopt_cuda_stream(&theirs, Queued)?;
            assert_eq!(device.cuda_context(), Some(context.cu_ctx().cast()));
            assert_eq!(stream.cuda_stream(), Some(theirs.cu_stream().cast()));
            let buffer = device.adopt_cuda_slice(slice, "theirs")?;
            stream.memset(&buffer.slice(2..)?.into(), 9)?;
            assert_eq!(buffer.to_vec(&stream)?, [1, 2, 9, 9]);
        }
        assert_eq!((current_context(), Arc::strong_count(&theirs)), (None, 1));
        assert_eq!(theirs.clone_dtoh(&theirs.clone_htod(&[5u8])?)?, [5]);
        drop((theirs, context));
        unbind()
    });
}

#[test]
fn raw_handles_put_an_engines_work_in_order_with_ours() {
    on_gpu(16, || {
        let context = CudaContext::new(0)?;
        let (theirs, alive) = (context.new_stream()?, Arc::new(()));
        {
            // SAFETY: the context outlives this block.
            let device = Device::new(unsafe {
                CudaBackend::from_raw(context.cu_ctx().cast(), Arc::clone(&alive))
            }?);
            let (stream, buffer) = (device.stream(Queued)?, device.alloc(3, "x")?);
            stream.memset(&buffer, 1)?;
            let (ours, address) =
                (stream.cuda_stream().ok_or("no handle")?, buffer.address() as u64);
            // SAFETY: every handle and the buffer live until the download has waited.
            let read = unsafe {
                sys::cuMemsetD8Async(address, 2, 2, ours.cast()).result()?;
                let event = stream.record()?;
                let raw = event.cuda_event().ok_or("no handle")?;
                sys::cuStreamWaitEvent(theirs.cu_stream(), raw.cast(), 0).result()?;
                sys::cuMemsetD8Async(address, 3, 1, theirs.cu_stream()).result()?;
                bytes_of(
                    &device.adopt_raw_cuda_stream(theirs.cu_stream().cast(), Inline, ())?,
                    &buffer,
                )?
            };
            assert_eq!(read, [3, 2, 1]);
        }
        wait_for_dropped_streams();
        assert_eq!(Arc::strong_count(&alive), 1);
        drop((theirs, context));
        unbind()
    });
}

#[test]
fn the_default_streams_keep_their_order_across_threads() {
    on_gpu(16, || {
        let context = CudaContext::new(0)?;
        for theirs in [context.default_stream(), context.per_thread_stream()] {
            let device = Device::new(CudaBackend::from_cudarc(&context)?);
            let (stream, buffer) =
                (device.adopt_cuda_stream(&theirs, Queued)?, device.alloc(6, "x")?);
            let ranges = [CopyRange::new(0, 4, 1), CopyRange::new(1, 3, 1)];
            stream.upload(&[1u8, 2], &buffer)?;
            thread::scope(|scope| {
                scope.spawn(|| stream.copy_ranges(&buffer, &buffer, &ranges)).join()
            })
            .unwrap()?;
            assert_eq!(bytes_of(&stream, &buffer)?, [1, 2, 0, 2, 1, 0]);
        }
        drop(context);
        unbind()
    });
}

#[test]
fn the_host_has_no_handles_and_adopts_no_stream() {
    let device = Device::host();
    let stream = device.stream(Inline).unwrap();
    let handles =
        [device.cuda_context(), stream.cuda_stream(), stream.record().unwrap().cuda_event()];
    assert_eq!(handles, [None; 3]);
    // SAFETY: null is a default stream.
    let adopted = unsafe { device.adopt_raw_cuda_stream(ptr::null_mut(), Inline, ()) };
    assert!(matches!(adopted, Err(Error::ForeignContext)));
}
