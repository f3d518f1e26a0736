//! Counts as people write them.

/// Parses a count such as `3000000`, `3_000_000`, `3M` or `1.5k`. The suffixes are decimal.
pub fn parse_count(text: &str) -> Result<usize, String> {
    let plain = text.trim().replace('_', "");
    let suffixes = [(['k', 'K'], 3), (['m', 'M'], 6), (['g', 'G'], 9)];
    let (number, num_zeros) = suffixes
        .into_iter()
        .find_map(|(suffix, num_zeros)| Some((plain.strip_suffix(suffix)?, num_zeros)))
        .unwrap_or((&plain, 0));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let fraction = fraction.trim_end_matches('0');
    let is_digits = whole.chars().chain(fraction.chars()).all(|c| c.is_ascii_digit());
    if whole.is_empty() || !is_digits || fraction.len() > num_zeros {
        return Err("expected a whole number, such as 3000000 or 3M".to_owned());
    }
    format!("{whole}{fraction:0<num_zeros$}")
        .parse()
        .map_err(|_| "the number is too large".to_owned())
}

#[cfg(test)]
mod tests {
    use super::parse_count;

    #[test]
    fn suffixes_are_decimal_and_exact() {
        let parsed =
            ["3000000", "3_000_000", "3M", "3000k", "0.003G", "3000000.0"].map(parse_count);
        assert!(parsed.iter().all(|count| *count == Ok(3_000_000)), "{parsed:?}");
    }

    #[test]
    fn what_is_not_a_whole_count_is_refused() {
        for text in ["", "M", "-1", "1.5", "1.0001k", "3,000", "1e6", "3 MiB", "99999999999999G"] {
            assert!(parse_count(text).is_err(), "{text}");
        }
    }
}
