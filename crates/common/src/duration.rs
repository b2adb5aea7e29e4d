//! Durations as Go writes them (`90s`, `1h30m`, `1.5h`), and also in days (`30d`).

use std::time::Duration;

const UNITS: [(&str, u128); 9] = [
    ("d", 86_400_000_000_000),
    ("h", 3_600_000_000_000),
    ("m", 60_000_000_000),
    ("s", 1_000_000_000),
    ("ms", 1_000_000),
    ("us", 1_000),
    ("µs", 1_000),
    ("μs", 1_000),
    ("ns", 1),
];

/// Text that is no duration.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration: write a number and a unit, such as 90s, 1h30m or 30d, up to 292 years")]
pub struct InvalidDuration(String);

/// Parses a duration. Like Go's, it is at most 292 years, so adding it to the present time cannot overflow.
pub fn parse(text: &str) -> Result<Duration, InvalidDuration> {
    let lower = text.trim().to_ascii_lowercase();
    nanoseconds(lower.strip_prefix('+').unwrap_or(&lower))
        .filter(|total| *total <= i64::MAX as u128)
        .map(Duration::from_nanos_u128)
        .ok_or_else(|| InvalidDuration(crate::truncate(text, 64).to_owned()))
}

fn nanoseconds(mut rest: &str) -> Option<u128> {
    if rest == "0" {
        return Some(0);
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total: u128 = 0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        total = total.checked_add(digits.checked_mul(*scale)? / divisor)?;
        if tail.is_empty() {
            return Some(total);
        }
        rest = tail;
    }
}

/// Writes a duration, to the millisecond, in a form that [`parse`] reads.
pub fn format(duration: Duration) -> String {
    let mut rest = duration.as_nanos();
    let mut text = String::new();
    for (unit, scale) in &UNITS[..5] {
        if rest >= *scale {
            text += &format!("{}{unit}", rest / scale);
            rest %= scale;
        }
    }
    if text.is_empty() { "0s".to_owned() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_go_durations_and_days() {
        for (text, millis) in [
            ("0", 0),
            ("90s", 90_000),
            ("1h30m", 5_400_000),
            ("1.5h", 5_400_000),
            (".5s", 500),
            ("250ms", 250),
            ("2000µs", 2),
            (" 30D\r\n", 2_592_000_000),
        ] {
            let duration = Duration::from_millis(millis);
            assert_eq!(parse(text), Ok(duration), "{text}");
            assert_eq!(parse(&format(duration)), Ok(duration), "{text}");
        }
    }

    #[test]
    fn refuses_the_rest() {
        for text in
            ["", "5", "s", ".s", "-5s", "1w", "1.2.3s", "1h30", "1 h", "107000d", &format!("{}d", "9".repeat(60))]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
