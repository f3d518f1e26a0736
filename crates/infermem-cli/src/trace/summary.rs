//! A trace's requests, and what a user should know about how they were read.

use std::fmt;

use serde::Serialize;

use super::Request;

/// It is serialised and displayed without its requests. No sentence holds text from the log.
#[derive(Clone, Debug, Serialize)]
pub struct Trace {
    /// In order of arrival, and never empty.
    #[serde(skip)]
    pub requests: Vec<Request>,
    pub form: &'static str,
    /// From the first arrival to the last.
    pub duration_seconds: f64,
    /// There is none if all the requests arrive at once.
    pub requests_per_second: Option<f64>,
    /// What was inferred or assumed.
    pub notes: Vec<String>,
    /// What is probably wrong, and the flag that mends it.
    pub warnings: Vec<String>,
}

impl Trace {
    pub(super) fn new(form: &'static str, requests: Vec<Request>) -> Self {
        let ends = requests.first().zip(requests.last());
        let seconds =
            ends.map_or(0.0, |(first, last)| (last.arrival - first.arrival).as_secs_f64());
        Self {
            form,
            duration_seconds: seconds,
            requests_per_second: (seconds > 0.0).then(|| requests.len() as f64 / seconds),
            requests,
            notes: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// One sentence with the number of requests, their duration and their rate.
    pub fn headline(&self) -> String {
        let (count, seconds) = (self.requests.len(), self.duration_seconds);
        let rate = self.requests_per_second.unwrap_or(0.0);
        format!("The trace has {count} requests over {seconds:.1} seconds, {rate:.1} a second.")
    }
}

/// The headline, the notes and the warnings, one a line.
impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        self.notes.iter().try_for_each(|note| write!(f, "\n{note}"))?;
        self.warnings.iter().try_for_each(|warning| write!(f, "\nWarning: {warning}"))
    }
}
