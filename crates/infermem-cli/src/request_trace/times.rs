//! When requests arrive: reading a time, finding its unit, and doubting the result.

use std::{fmt, ops::Range, time::Duration};

use anyhow::{Context, Result};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use super::{
    Request,
    json::{Json, Object},
    summary::{Rate, Remarks},
};

const BILLION: u128 = 1_000_000_000;
/// No time is this large, in any unit.
const MAX_COUNT: f64 = 1e19;
/// Seconds from 1970 to the years 2014 and 2100.
const DATES: Range<u128> = 1_400_000_000..4_100_000_000;
/// Requests a second. Outside this range, the unit is probably wrong.
const PLAUSIBLE_RATES: Range<f64> = 1.0 / 60.0..200.0;
const YEAR: Duration = Duration::from_secs(365 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TimeUnit {
    S,
    Ms,
    Us,
    Ns,
}

impl TimeUnit {
    const ALL: [Self; 4] = [Self::S, Self::Ms, Self::Us, Self::Ns];

    fn nanos(self) -> u128 {
        BILLION / 1000u128.pow(self as u32)
    }

    fn flag(self) -> &'static str {
        ["s", "ms", "us", "ns"][self as usize]
    }
}

impl fmt::Display for TimeUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["seconds", "milliseconds", "microseconds", "nanoseconds"][*self as usize])
    }
}

/// What the log tells of a time's unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// It is written as a date, and counted in seconds since 1970.
    Date,
    /// The field's name or the form fixes it.
    Stated(TimeUnit),
    /// Such a field is usually in this unit.
    Usual(TimeUnit),
}

/// A time whose unit is settled only once the whole log has been read.
#[derive(Clone, Copy, Debug)]
pub struct Time {
    /// Whole units and billionths of one. A float would round nanoseconds since 1970.
    pub count: Duration,
    pub clock: Clock,
}

impl Time {
    /// The time in any of the fields that usually have one. `timestamp` is usually in `usual`.
    pub fn find(record: &Object<'_>, usual: TimeUnit) -> Result<Option<Self>> {
        use {Clock::*, TimeUnit::*};
        let fields = [
            ("timestamp", Usual(usual)),
            ("timestamp_ms", Stated(Ms)),
            ("timestamp_us", Stated(Us)),
            ("timestamp_ns", Stated(Ns)),
            ("arrival_time", Usual(S)),
            ("arrival_time_ms", Stated(Ms)),
            ("arrival_time_us", Stated(Us)),
            ("arrival_time_ns", Stated(Ns)),
            ("created", Usual(S)),
            ("created_at", Usual(S)),
            ("time", Usual(S)),
            ("ts", Usual(S)),
        ];
        for (name, clock) in fields {
            if let Some(value) = record.get(name)? {
                return Self::read(value, clock).map(Some);
            }
        }
        Ok(None)
    }

    /// A number on `clock`, or a date.
    pub fn read(value: Json<'_>, clock: Clock) -> Result<Self> {
        let text = value.unquoted();
        let time = match text.parse::<f64>() {
            Ok(number) => count(text, number).map(|count| Self { count, clock }),
            Err(_) => since_1970(text).map(|count| Self { count, clock: Clock::Date }),
        };
        time.with_context(|| {
            format!(
                "`{}` must be a number from 0 on, or a time like 2025-01-31T12:00:00Z, not {value}",
                value.name
            )
        })
    }
}

/// `number`, exactly if `text` has it with no exponent.
fn count(text: &str, number: f64) -> Option<Duration> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let exact = || {
        let is_plain = fraction.bytes().all(|byte| byte.is_ascii_digit());
        let fraction: f64 = format!("0.{fraction}").parse().ok().filter(|_| is_plain)?;
        Some(Duration::from_secs(whole.parse().ok()?) + Duration::from_secs_f64(fraction))
    };
    (0.0..MAX_COUNT).contains(&number).then(|| exact().unwrap_or(Duration::from_secs_f64(number)))
}

/// A date with no offset is taken as UTC.
fn since_1970(text: &str) -> Option<Duration> {
    let civil = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    text.parse::<Timestamp>().ok().or_else(civil)?.as_duration().try_into().ok()
}

/// Turns a log's times into the time since its first request.
#[derive(Clone, Copy, Debug)]
pub struct Timeline {
    /// The unit of all the numbers, if not each one's own.
    unit: Option<TimeUnit>,
    /// Whether the numbers are times since 1970 in that unit.
    is_dated: bool,
    start: Duration,
}

impl Timeline {
    /// `times` is not empty.
    pub fn new(times: &[Time], flag: Option<TimeUnit>, remarks: &mut Remarks) -> Self {
        let is_date_in = |unit: &TimeUnit| {
            times.iter().all(|time| match time.clock {
                Clock::Usual(_) => DATES.contains(&(nanos(time.count, *unit) / BILLION)),
                Clock::Date | Clock::Stated(_) => false,
            })
        };
        let dated = TimeUnit::ALL.into_iter().find(is_date_in);
        match (flag, dated, times[0].clock) {
            (Some(_), _, Clock::Date) => {
                remarks.warn("The times are dates, so --time-unit is not used.")
            }
            (None, _, Clock::Date) => {}
            (Some(unit), ..) => remarks.note(format!("Times are in {unit}, as --time-unit says.")),
            (None, Some(unit), Clock::Usual(usual)) if unit != usual => remarks.warn(format!(
                "Times are read as {unit}, and not the usual {usual}, since they then are dates of \
                 our day. --time-unit settles it."
            )),
            (None, _, Clock::Stated(unit)) => remarks.note(format!("Times are in {unit}.")),
            (None, _, Clock::Usual(unit)) => {
                remarks.note(format!("Times are read as {unit}; --time-unit changes that."));
            }
        }
        let unit = flag.or(dated);
        let unmoved =
            Self { unit, is_dated: dated.is_some() && dated == unit, start: Duration::ZERO };
        let start = times.iter().map(|&time| unmoved.arrival(time)).min().unwrap_or_default();
        Self { start, ..unmoved }
    }

    pub fn arrival(&self, time: Time) -> Duration {
        let unit = self.unit_of(time).unwrap_or(TimeUnit::S);
        Duration::from_nanos_u128(nanos(time.count, unit)) - self.start
    }

    /// The unit, unless a field's name or a date confirms it.
    pub fn doubtful_unit(&self, time: Time) -> Option<TimeUnit> {
        self.unit_of(time).filter(|&unit| !self.is_dated && time.clock != Clock::Stated(unit))
    }

    /// A date has none.
    fn unit_of(&self, time: Time) -> Option<TimeUnit> {
        match time.clock {
            Clock::Date => None,
            Clock::Stated(unit) | Clock::Usual(unit) => Some(self.unit.unwrap_or(unit)),
        }
    }
}

fn nanos(count: Duration, unit: TimeUnit) -> u128 {
    (count.as_nanos() * unit.nanos() + BILLION / 2) / BILLION
}

/// Warns if `requests` come too fast or too slowly to be real. `unit` is theirs, if it is in doubt.
pub fn check_pace(requests: &[Request], unit: Option<TimeUnit>, remarks: &mut Remarks) {
    const WHY: &str = "Adaptive eviction goes by the time between requests.";
    let [_, .., last] = requests else { return };
    if last.arrival.is_zero() {
        return remarks.warn(format!("All the requests have the same time. {WHY}"));
    }
    let rate = requests.len() as f64 / last.arrival.as_secs_f64();
    // A few long pauses, as in one person's conversation, say nothing about the unit.
    let gaps = requests.windows(2).map(|pair| (pair[1].arrival - pair[0].arrival).as_secs_f64());
    let gaps = gaps.filter(|&gap| gap > 0.0);
    let num_long = gaps.clone().filter(|gap| gap.recip() < PLAUSIBLE_RATES.start).count();
    let is_slow = rate < PLAUSIBLE_RATES.start && 2 * num_long > gaps.count();
    if is_slow || rate > PLAUSIBLE_RATES.end {
        let rate_in = |other: TimeUnit| Some(rate * unit?.nanos() as f64 / other.nanos() as f64);
        let better = TimeUnit::ALL.into_iter().find_map(|other| {
            let rate =
                rate_in(other).filter(|rate| PLAUSIBLE_RATES.contains(rate) && *rate >= 0.2)?;
            Some(format!("With --time-unit {} it would be {}.", other.flag(), Rate(rate)))
        });
        let advice = better.unwrap_or("Check the times and --time-unit.".to_owned());
        remarks.warn(format!("A rate of {} is implausible. {advice} {WHY}", Rate(rate)));
    } else if last.arrival > YEAR {
        remarks.warn(format!(
            "A trace of over a year is implausible. Check the earliest and latest times, and \
             --time-unit. {WHY}"
        ));
    }
}
