//! Graphs that are built from nodes. Those with kernels are tested through the executor.

use infermem_device::StreamMode::Queued;
use infermem_device::cuda::{CudaBackend, Graph, Module, Node};
use infermem_device::{Device, Error, FaultSite, Faulty, Limited, Tracked};

use crate::{bytes_of, on_gpu};

#[test]
fn launches_on_two_streams_take_turns_and_the_last_keeps_the_buffers() {
    on_gpu(16, || {
        let device = Device::cuda(0)?;
        let (first, second) = (device.stream(Queued)?, device.stream(Queued)?);
        let (scratch, output) = (device.alloc(2, "scratch")?, device.alloc(3, "output")?);
        let mut builder = Graph::builder(&device)?;
        // SAFETY: there is no kernel.
        unsafe {
            let fill = builder.add(Node::Memset { dst: &scratch, value: 1 }, [])?;
            builder.add(Node::Copy { src: &scratch, dst: &output }, [fill, fill])?;
            let mut graph = builder.build()?;
            graph.launch(&first)?;
            graph.update(fill, Node::Memset { dst: &scratch, value: 2 })?;
            graph.launch(&second)?;
        }
        drop(scratch);
        assert_eq!(bytes_of(&second, &output)?, [2, 2, 0]);
        assert!(output.is_unique());
        Ok(())
    });
}

#[test]
fn bad_nodes_are_refused_and_change_nothing() {
    on_gpu(1, || {
        let (device, other) = (Device::cuda(0)?, Device::cuda(0)?);
        let (stream, x) = (device.stream(Queued)?, device.alloc(4, "x")?);
        let (head, foreign) = (x.slice(..2)?, other.alloc(4, "foreign")?);
        let (mut builder, fill) = (Graph::builder(&device)?, Node::Memset { dst: &x, value: 1 });
        // SAFETY: there is no kernel.
        unsafe {
            let mut refusal = |node, before: Option<usize>| builder.add(node, before).unwrap_err();
            assert!(matches!(
                refusal(fill, Some(0)),
                Error::NoSuchNode { index: 0, num_nodes: 0, .. }
            ));
            let copy = |src, dst| Node::Copy { src, dst };
            assert!(matches!(refusal(copy(&x, &head), None), Error::OutOfBounds { .. }));
            assert!(matches!(refusal(copy(&head, &x), None), Error::OverlappingCopy { .. }));
            assert!(matches!(refusal(copy(&foreign, &x), None), Error::ForeignBuffer { .. }));
            assert_eq!(builder.add(fill, [])?, 0);
            let mut graph = builder.build()?;
            assert!(matches!(graph.update(1, fill), Err(Error::NoSuchNode { .. })));
            let outcome = graph.update(0, Node::Copy { src: &head, dst: &x.slice(2..)? });
            assert!(matches!(outcome, Err(Error::Unsupported { .. })));
            assert!(matches!(graph.launch(&other.stream(Queued)?), Err(Error::ForeignGraph)));
            graph.launch(&stream)?;
        }
        assert_eq!(bytes_of(&stream, &x)?, [1; 4]);
        assert!(matches!(Module::from_ptx(&device, "a\0b"), Err(Error::Unsupported { .. })));
        Ok(())
    });
}

#[test]
fn launches_pass_through_every_wrapper() {
    on_gpu(1, || {
        let faulty = Faulty::new(Tracked::new(Limited::new(CudaBackend::new(0)?, 1 << 20)));
        let device = Device::new(faulty.clone());
        let (stream, x) = (device.stream(Queued)?, device.alloc(1, "x")?);
        // SAFETY: only our own work is captured.
        let capture = unsafe { stream.begin_capture() }?;
        assert!(stream.is_capturing());
        stream.memset(&x, 1)?;
        let mut graph = capture.end()?;
        faulty.fail_nth(FaultSite::Submit, 0);
        assert!(matches!(graph.launch(&stream), Err(Error::Injected { .. })));
        assert_eq!(bytes_of(&stream, &x)?, [0]);
        graph.launch(&stream)?;
        assert_eq!(bytes_of(&stream, &x)?, [1]);
        Ok(())
    });
}
