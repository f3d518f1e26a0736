//! A trace's requests, and what a user should know about how they were read.

use std::fmt;

use serde::Serialize;

use super::{Request, forms::Form};
use crate::report::words::counted;

/// It is serialised and displayed without its requests. No sentence holds text from the log.
#[derive(Clone, Debug, Serialize)]
pub struct Trace {
    /// In order of arrival, and never empty.
    #[serde(skip)]
    pub requests: Vec<Request>,
    pub form: Form,
    /// From the first arrival to the last.
    pub duration_seconds: f64,
    /// There is none if all the requests arrive at once.
    pub requests_per_second: Option<f64>,
    /// What was inferred or assumed.
    pub notes: Vec<String>,
    /// What is probably wrong, and the flag that mends it.
    pub warnings: Vec<String>,
}

/// A trace's notes and warnings, as they are gathered.
#[derive(Debug, Default)]
pub(super) struct Remarks {
    notes: Vec<String>,
    warnings: Vec<String>,
}

impl Remarks {
    pub fn note(&mut self, sentence: impl Into<String>) {
        self.notes.push(sentence.into());
    }

    pub fn warn(&mut self, sentence: impl Into<String>) {
        self.warnings.push(sentence.into());
    }
}

impl Trace {
    pub(super) fn new(form: Form, requests: Vec<Request>, remarks: Remarks) -> Self {
        let ends = requests.first().zip(requests.last());
        let seconds =
            ends.map_or(0.0, |(first, last)| (last.arrival - first.arrival).as_secs_f64());
        Self {
            form,
            duration_seconds: seconds,
            requests_per_second: (seconds > 0.0).then(|| requests.len() as f64 / seconds),
            requests,
            notes: remarks.notes,
            warnings: remarks.warnings,
        }
    }

    /// One sentence with the form, the number of requests, their duration and their rate.
    pub fn headline(&self) -> String {
        let pace = self.requests_per_second.map_or("at one instant".to_owned(), |rate| {
            format!("over {}, at {}", Span(self.duration_seconds), Rate(rate))
        });
        format!("The trace is {}: {} {pace}.", self.form, counted(self.requests.len(), "request"))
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

const UNITS: [(&str, &str, f64); 5] = [
    ("a second", "seconds", 1.0),
    ("a minute", "minutes", 60.0),
    ("an hour", "hours", 3600.0),
    ("a day", "days", 86_400.0),
    ("a year", "years", 365.0 * 86_400.0),
];

/// Seconds, shown in the largest unit that they fill twice.
struct Span(f64);

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (_, name, seconds) =
            UNITS.iter().rfind(|unit| self.0 >= 2.0 * unit.2).unwrap_or(&UNITS[0]);
        write!(f, "{} {name}", Rounded(self.0 / seconds))
    }
}

/// Requests a second, shown for the smallest unit that has a whole request.
pub(super) struct Rate(pub f64);

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, _, seconds) =
            UNITS.iter().find(|unit| self.0 * unit.2 >= 1.0).unwrap_or(&UNITS[4]);
        write!(f, "{} {name}", Rounded(self.0 * seconds))
    }
}

/// A positive number, with only the decimals that three digits need.
struct Rounded(f64);

impl fmt::Display for Rounded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scale = 10f64.powf((2.0 - self.0.log10().floor()).max(0.0));
        write!(f, "{}", (self.0 * scale).round() / scale)
    }
}
