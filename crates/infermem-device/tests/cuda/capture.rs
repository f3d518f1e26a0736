//! Capturing a stream.

use std::cell::Cell;
use std::sync::Arc;
use std::{ptr, thread};

use infermem_device::StreamMode::{Inline, Queued};
use infermem_device::cuda::cudarc::driver::{CudaContext, sys};
use infermem_device::cuda::{Capture, CudaBackend};
use infermem_device::{Access, CopyRange, Device, Error, Result, Stream};

use crate::interop::unbind;
use crate::{HARNESS, Outcome, bytes_of, on_gpu};

const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

fn begin(stream: &Stream) -> Result<Capture> {
    // SAFETY: where a test captures the driver's own calls, it keeps their memory.
    unsafe { stream.begin_capture() }
}

fn default_stream(device: &Device, handle: usize) -> Result<Stream> {
    // SAFETY: it is a default stream.
    unsafe { device.adopt_raw_cuda_stream(ptr::without_provenance_mut(handle), Queued, ()) }
}

fn captured_work_runs_at_each_launch(stream: &Stream) -> Outcome {
    let device = stream.device();
    let (src, dst) = (device.alloc(2, "src")?, device.alloc_pinned(80, "dst")?);
    stream.upload(&[1u8, 2], &src)?;
    let capture = begin(stream)?;
    // Allocating and freeing, and enough operations for a mark to be due.
    drop(device.alloc(8, "dropped")?);
    let scratch = device.alloc(80, "scratch")?;
    (0..40).try_for_each(|_| stream.memset(&scratch, 9))?;
    stream.copy_ranges(&src, &scratch, &[CopyRange::new(0, 2, 1), CopyRange::new(1, 0, 1)])?;
    stream.copy(&scratch, &dst)?;
    drop(scratch);
    let mut graph = capture.end()?;
    assert_eq!((stream.is_capturing(), bytes_of(stream, &dst)?), (false, vec![0; 80]));
    graph.launch(stream)?;
    assert_eq!(dst.map(|bytes: &[u8]| bytes[..4].to_vec())?, [2, 9, 1, 9]);
    stream.upload(&[3u8, 4], &src)?;
    graph.launch(stream)?;
    drop((graph, src));
    assert_eq!(dst.map(|bytes: &[u8]| bytes[..4].to_vec())?, [4, 9, 3, 9]);
    Ok(())
}

#[test]
fn our_streams_and_an_engines_can_be_captured() {
    on_gpu(8, || {
        let context = CudaContext::new(0)?;
        let device = Device::new(CudaBackend::from_cudarc(&context)?);
        captured_work_runs_at_each_launch(&device.stream(Queued)?)?;
        captured_work_runs_at_each_launch(&device.stream(Inline)?)?;
        for theirs in [context.new_stream()?, context.per_thread_stream()] {
            captured_work_runs_at_each_launch(&device.adopt_cuda_stream(&theirs, Queued)?)?;
        }
        drop((device, context));
        unbind()
    });
}

#[test]
fn no_failed_call_leaves_a_stream_capturing_or_leaks() {
    HARNESS.thoroughly(|| {
        let stream = Device::cuda(0).and_then(|device| device.stream(Queued)).unwrap();
        let outcome = captured_work_runs_at_each_launch(&stream);
        // Of all panics, only that of `assert_eq!` fails this test.
        assert_eq!(Some(stream.is_capturing()), Some(false));
        outcome.unwrap();
    });
}

#[test]
fn what_cannot_be_captured_is_refused_and_the_capture_goes_on() {
    on_gpu(8, || {
        let device = Device::cuda(0)?;
        let (stream, twin) =
            (default_stream(&device, PER_THREAD)?, default_stream(&device, PER_THREAD)?);
        let (legacy, x) = (default_stream(&device, LEGACY)?, device.alloc(1, "x")?);
        let error = begin(&legacy).unwrap_err();
        assert_eq!(error.to_string(), "capturing the legacy default stream is not supported");
        let (pinned, mut empty) = (device.alloc_pinned(1, "pinned")?, begin(&stream)?.end()?);
        let event = stream.record()?;
        legacy.memset(&device.alloc(1, "legacy")?, 1)?;
        twin.memset(&x, 4)?;
        twin.copy(&x, &pinned)?;

        let capture = begin(&stream)?;
        for outcome in [
            stream.upload(&[1u8], &x),
            stream.download(&x, &mut [0u8]),
            stream.enqueue(|| Ok(())),
            stream.wait(&event),
            twin.record().map(drop),
            twin.synchronize(),
            begin(&twin).map(drop),
            empty.launch(&stream),
            legacy.memset(&x, 1),
        ] {
            assert!(matches!(outcome, Err(Error::Capturing { .. })), "{outcome:?}");
        }
        assert_eq!(pinned.map(<[u8]>::to_vec)?, [4]);
        twin.memset(&x, 5)?;
        assert!(twin.is_capturing() && !legacy.is_capturing());
        assert!(!thread::scope(|scope| scope.spawn(|| stream.is_capturing()).join()).unwrap());
        drop((twin, legacy, empty));
        capture.end()?.launch(&stream)?;
        assert_eq!(bytes_of(&stream, &x)?, [5]);
        Ok(())
    });
}

#[test]
fn a_dropped_capture_is_discarded_with_what_it_kept() {
    on_gpu(2, || {
        let device = Device::cuda(0)?;
        let (stream, x, owner) = (device.stream(Queued)?, device.alloc(1, "x")?, Arc::new(()));
        let capture = begin(&stream)?;
        capture.keep(Arc::clone(&owner));
        stream.memset(&x, 1)?;
        drop(capture);
        assert!(x.is_unique() && Arc::strong_count(&owner) == 1);
        assert_eq!(bytes_of(&stream, &x)?, [0]);
        Ok(())
    });
}

#[test]
fn ending_a_capture_leaves_alone_one_that_begins_meanwhile() {
    thread_local!(static NEXT: Cell<Option<Capture>> = const { Cell::new(None) });

    /// Stands for another thread: it is dropped as soon as the stream is out of the first capture.
    struct Rival(Stream);

    impl Drop for Rival {
        fn drop(&mut self) {
            NEXT.set(begin(&self.0).ok());
        }
    }

    on_gpu(1, || {
        let stream = Device::cuda(0)?.stream(Queued)?;
        let (capture, rival) = (begin(&stream)?, Arc::new(Rival(stream.clone())));
        // SAFETY: nothing is captured.
        unsafe { capture.leave_out(move |buffer| buffer.device() != rival.0.device()) };
        capture.end()?;
        NEXT.take().ok_or("no second capture")?.end()?;
        Ok(())
    });
}

#[test]
fn an_engines_memory_is_not_adopted_or_freed_in_a_way_that_breaks_a_capture() {
    on_gpu(2, || {
        let context = CudaContext::new(0)?;
        let (device, theirs) =
            (Device::new(CudaBackend::from_cudarc(&context)?), context.new_stream()?);
        let stream = device.adopt_cuda_stream(&theirs, Queued)?;
        let adopted = device.adopt_cuda_slice(theirs.alloc_zeros::<u8>(1)?, "adopted")?;
        let slice = theirs.alloc_zeros::<u8>(1)?;
        let capture = begin(&stream)?;
        drop(adopted);
        assert!(matches!(device.adopt_cuda_slice(slice, "x"), Err(Error::Capturing { .. })));
        drop((capture.end()?, stream, device, theirs, context));
        unbind()
    });
}

#[test]
fn a_graph_that_allocates_relaunches_and_gives_its_memory_back() {
    on_gpu(8, || {
        let context = CudaContext::new(0)?;
        let device = Device::new(CudaBackend::from_cudarc(&context)?);
        let (stream, output) = (device.stream(Queued)?, device.alloc_pinned(2, "output")?);
        let raw = stream.cuda_stream().ok_or("no handle")?.cast();
        let (capture, mut freed, mut left) = (begin(&stream)?, 0, 0);
        capture.keep_buffer(&output, Access::Write)?;
        // SAFETY: the context is current, and each address is used while it is allocated.
        unsafe {
            sys::cuMemAllocAsync(&mut freed, 64, raw).result()?;
            sys::cuMemFreeAsync(freed, raw).result()?;
            sys::cuMemAllocAsync(&mut left, 64, raw).result()?;
            sys::cuMemsetD8Async(left, 7, 2, raw).result()?;
            sys::cuMemcpyAsync(output.address() as u64, left, 2, raw).result()?;
        }
        let mut graph = capture.end()?;
        assert!(graph.leftover_addresses().eq([left as usize]));
        for _ in 0..3 {
            output.map_mut(|bytes: &mut [u8]| bytes.fill(0))?;
            graph.launch(&stream)?;
            assert_eq!(output.map(<[u8]>::to_vec)?, [7, 7]);
        }
        let memory = device.cuda_graph_memory()?;
        assert!(memory.reserved_bytes >= memory.used_bytes && memory.used_bytes >= 64);
        stream.synchronize()?;
        let read = device.alloc(2, "read")?;
        // SAFETY: the graph waits for this copy before it frees the source.
        unsafe { sys::cuMemcpyAsync(read.address() as u64, left, 2, raw) }.result()?;
        drop(graph);
        assert_eq!(bytes_of(&stream, &read)?, [7, 7]);
        device.trim_cuda_graph_memory()?;
        assert_eq!(device.cuda_graph_memory()?.reserved_bytes, 0);
        drop((stream, output, read, device, context));
        unbind()
    });
}

#[test]
fn no_failed_call_leaks_the_memory_of_a_graph_that_allocates() {
    /// The test's own calls are tried twice, so that only ours fail.
    fn insist(mut call: impl FnMut() -> sys::CUresult) {
        call().result().or_else(|_| call().result()).unwrap();
    }

    let relaunch = || -> Outcome {
        let device = Device::cuda(0)?;
        let (stream, output) = (device.stream(Queued)?, device.alloc_pinned(2, "output")?);
        let (context, raw) = device.cuda_context().zip(stream.cuda_stream()).ok_or("no handle")?;
        let (capture, raw, mut freed, mut left) = (begin(&stream)?, raw.cast(), 0, 0);
        capture.keep_buffer(&output, Access::Write)?;
        // SAFETY: the context is live, and each address is used while it is allocated.
        unsafe {
            insist(|| sys::cuCtxPushCurrent_v2(context.cast()));
            insist(|| sys::cuMemAllocAsync(&mut freed, 64, raw));
            insist(|| sys::cuMemAllocAsync(&mut left, 64, raw));
            insist(|| sys::cuMemFreeAsync(freed, raw));
            insist(|| sys::cuMemsetD8Async(left, 7, 2, raw));
            insist(|| sys::cuMemcpyAsync(output.address() as u64, left, 2, raw));
            insist(|| sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()));
        }
        let mut graph = capture.end()?;
        (0..2).try_for_each(|_| graph.launch(&stream))?;
        drop(graph);
        assert_eq!(output.map(<[u8]>::to_vec)?, [7, 7]);
        Ok(())
    };
    HARNESS.thoroughly(|| relaunch().unwrap());
}

#[test]
fn the_host_never_captures() {
    let stream = Device::host().stream(Inline).unwrap();
    assert!(matches!(begin(&stream), Err(Error::Unsupported { .. })) && !stream.is_capturing());
}
