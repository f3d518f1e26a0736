use infermem_device::cuda::CudaBackend;
use infermem_device::{Device, Faulty, Limited, Tracked, conformance};

use crate::on_gpu;

#[test]
fn cuda_conforms() {
    on_gpu(2, || {
        let backend = CudaBackend::new(0)?;
        conformance::run(|| Device::new(backend.clone()));
        Ok(())
    });
}

#[test]
fn cuda_conforms_under_each_wrapper() {
    on_gpu(1, || {
        let backend = CudaBackend::new(0)?;
        let tracked = Tracked::new(backend.clone());
        conformance::run(|| Device::new(Limited::new(backend.clone(), 300 << 20)));
        conformance::run(|| Device::new(Faulty::new(backend.clone())));
        conformance::run(|| Device::new(tracked.clone()));
        assert!(tracked.leak_report().is_empty(), "{}", tracked.leak_report());
        Ok(())
    });
}
