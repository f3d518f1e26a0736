//! Rust's errors as the exceptions of `infermem.errors`.

use std::{error::Error, iter, time::Duration};

use infermem::kv;
use pyo3::{exceptions::PyValueError, import_exception, prelude::*};

import_exception!(infermem.errors, ConfigError);
import_exception!(infermem.errors, KvError);
import_exception!(infermem.errors, OutOfBlocks);
import_exception!(infermem.errors, NeverFits);
import_exception!(infermem.errors, StepTooLarge);
import_exception!(infermem.errors, Busy);
import_exception!(infermem.errors, Invalidated);
import_exception!(infermem.errors, CannotTruncate);
import_exception!(infermem.errors, TierError);

/// The exception for a call that the manager refused.
pub fn refused(error: impl Into<kv::KvError>) -> PyErr {
    let error = error.into();
    let text = error.to_string();
    match error {
        kv::KvError::OutOfBlocks { needed_blocks, available_blocks, .. } => {
            OutOfBlocks::new_err((text, needed_blocks, available_blocks))
        }
        kv::KvError::NeverFits { needed_blocks, num_blocks, .. } => {
            NeverFits::new_err((text, needed_blocks, num_blocks))
        }
        kv::KvError::StepTooLarge { needed_blocks, num_blocks, .. } => {
            StepTooLarge::new_err((text, needed_blocks, num_blocks))
        }
        kv::KvError::Invalidated { valid_tokens, .. } => Invalidated::new_err((text, valid_tokens)),
        kv::KvError::CannotTruncate { possible_tokens, .. } => {
            CannotTruncate::new_err((text, possible_tokens))
        }
        _ if error.is_retryable() => Busy::new_err(text),
        _ => KvError::new_err(text),
    }
}

pub fn bad_config(error: impl Error) -> PyErr {
    ConfigError::new_err(with_causes(&error))
}

pub fn tier_failed(error: impl Error) -> PyErr {
    TierError::new_err(with_causes(&error))
}

/// For a setting that must be one of a few words.
pub fn unknown(name: &str, value: &str, known: &str) -> PyErr {
    ConfigError::new_err(format!("{name} is {value:?}, but must be {known}"))
}

pub fn seconds(name: &str, seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        PyValueError::new_err(format!("{name} is {seconds}, but must be seconds from 0 on"))
    })
}

fn with_causes(error: &dyn Error) -> String {
    let causes = iter::successors(error.source(), |&cause| cause.source());
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}
