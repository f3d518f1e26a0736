//! Sizes and counts as people write them.

use std::fmt;

/// The prefixes of units, from the smallest.
const PREFIXES: [char; 5] = ['k', 'm', 'g', 't', 'p'];
const TOO_LARGE: &str = "the number is too large";

/// Parses a number of bytes such as `4096`, `3M`, `3 MB` or `8GiB`. Only `KiB`, `MiB` and so on are
/// binary.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let number = text.strip_suffix(['B', 'b']).unwrap_or(text);
    parse(number, "expected a whole number of bytes, such as 4096, 3M or 8GiB")
}

/// Parses a count such as `3000000`, `3_000_000`, `3e6`, `3M` or `1.5k`.
pub fn parse_count<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let count = parse(text.trim(), "expected a whole number, such as 3000000 or 3M")?;
    count.try_into().map_err(|_| TOO_LARGE.to_owned())
}

/// Exact: nothing goes through a float.
fn parse(text: &str, expected: &str) -> Result<u64, String> {
    let plain = text.replace('_', "").to_ascii_lowercase();
    let (number, unit) = split_unit(&plain);
    if is_grouped(number) {
        return Err("write it with no separators between the digits".to_owned());
    }
    let (decimal, exponent) = number.split_once('e').unwrap_or((number, "0"));
    let exponent: i16 = exponent.parse().map_err(|_| expected)?;
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    if whole.is_empty() || !whole.chars().chain(fraction.chars()).all(|c| c.is_ascii_digit()) {
        return Err(expected.to_owned());
    }
    if plain == decimal && whole.len() <= 3 && !whole.starts_with('0') && fraction.len() == 3 {
        return Err("the point may separate thousands or decimals; write it with none".to_owned());
    }

    let fraction = fraction.trim_end_matches('0');
    let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| TOO_LARGE)?;
    let scaled = digits.checked_mul(unit).ok_or(TOO_LARGE)?;
    let shift = i64::from(exponent) - fraction.len() as i64;
    let power = u32::try_from(shift.abs()).ok().and_then(|shift| 10u128.checked_pow(shift));
    let value = if shift >= 0 {
        power.and_then(|power| scaled.checked_mul(power)).ok_or(TOO_LARGE)?
    } else {
        scaled / power.filter(|&power| scaled.is_multiple_of(power)).ok_or(expected)?
    };
    value.try_into().map_err(|_| TOO_LARGE.to_owned())
}

/// Whether it is like `4,096`, `4 096` or `1.048.576`, whose meaning depends on the country.
fn is_grouped(number: &str) -> bool {
    let groups = number.split(|c: char| matches!(c, ',' | '.' | '\'') || c.is_whitespace());
    let is_digits = |group: &str| !group.is_empty() && group.bytes().all(|b| b.is_ascii_digit());
    groups.clone().all(is_digits) && groups.count() > 1 + usize::from(number.contains('.'))
}

fn split_unit(text: &str) -> (&str, u128) {
    let (rest, base) = text.strip_suffix('i').map_or((text, 1000u128), |rest| (rest, 1024));
    let split = |(prefix, power)| Some((rest.strip_suffix(prefix)?, base.pow(power)));
    let (number, unit) = PREFIXES.into_iter().zip(1..).find_map(split).unwrap_or((text, 1));
    (number.trim_end(), unit)
}

/// Shows a size in the largest binary unit that it fills.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl Bytes {
    /// The name of that unit, and its bytes.
    pub fn unit(self) -> (&'static str, u64) {
        let names = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog(1024);
        (names[power as usize], 1024u64.pow(power))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.unit() {
            (name, 1) => format!("{} {name}", self.0),
            (name, unit) => format!("{:.1} {name}", self.0 as f64 / unit as f64),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{parse_bytes, parse_count};

    #[test]
    fn suffixes_are_decimal_and_exact() {
        for text in ["3000000", "3_000_000", "3M", "3000k", "0.003G", "3000000.000", "3.0E+06"] {
            assert_eq!(parse_count(text), Ok(3_000_000), "{text}");
            assert_eq!(parse_bytes(text), Ok(3_000_000), "{text}");
        }
        assert_eq!(parse_count("18446744073709551615.0"), Ok(u64::MAX));
    }

    #[test]
    fn only_units_with_an_i_are_binary() {
        let parsed = ["8GiB", "8 gib", "1.5Ki", "8GB", "8 B"].map(parse_bytes);
        assert_eq!(parsed, [8 << 30, 8 << 30, 1536, 8_000_000_000, 8].map(Ok));
    }

    #[test]
    fn what_is_not_a_whole_count_is_refused() {
        let malformed = ["", "M", "-1", "1.5", "1.0001k", "1e-1", "1e", "3i", "NaN", "3 MiB"];
        let too_large = ["99999999999999G", "1e20", "1e999", "1e99999"];
        for text in malformed.iter().chain(&too_large).chain(&["3,000", "3.000"]) {
            assert!(parse_count::<u64>(text).is_err(), "{text}");
        }
    }
}
