//! The short names by which a test target runs its tests.

/// Defines functions that run tests with one [`Harness`](crate::Harness): `once`, `thoroughly`, and
/// for tests that return a `Result`, `on_gpu`, `on_sim` and `failing_each_call`.
///
/// A target with no driver takes the first two from [`on_host`](crate::on_host).
#[macro_export]
macro_rules! runners {
    ($harness:expr) => {
        const HARNESS: $crate::Harness = $harness;

        #[allow(unused_imports, reason = "no target uses them all")]
        use runners::*;

        #[allow(dead_code, reason = "no target uses them all")]
        mod runners {
            use $crate::{Failure, Sim};

            use super::HARNESS;

            type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

            pub fn once(test: impl FnOnce()) {
                HARNESS.once(test);
            }

            pub fn thoroughly(test: impl Fn()) {
                HARNESS.thoroughly(test);
            }

            pub fn on_gpu(num_seeds: u64, test: impl Fn() -> Outcome) {
                HARNESS.with_seeds(num_seeds, || test().unwrap());
            }

            pub fn on_sim(seed: u64, test: impl FnOnce(&Sim) -> Outcome) {
                HARNESS.with_seed(seed, |sim| test(sim).unwrap());
            }

            pub fn failing_each_call(test: impl Fn(&Sim, Failure) -> Outcome) -> Vec<String> {
                HARNESS.failing_each_call(|sim, failure| test(sim, failure).unwrap())
            }
        }
    };
}
