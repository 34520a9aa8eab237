//! Durations on the command line: `90` (seconds), `500ms`, `5m`, `1h30m`.

use std::time::Duration;

/// Far beyond any use, and far from overflowing a clock.
const LONGEST: Duration = Duration::from_hours(24 * 3650);

pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let valid = parsed.filter(|&duration| duration <= LONGEST);
    valid.ok_or_else(|| {
        "give seconds, or a duration such as 500ms, 5m or 1h30m, of at most ten years".to_owned()
    })
}

/// A deadline that can be turned off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline(pub Option<Duration>);

pub fn deadline(text: &str) -> Result<Deadline, String> {
    let limit = if text == "off" { Duration::ZERO } else { duration(text)? };
    Ok(Deadline(Some(limit).filter(|limit| !limit.is_zero())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_seconds_units_and_off() {
        assert_eq!(duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(duration("1h30m"), Ok(Duration::from_mins(90)));
        assert_eq!(deadline("off"), Ok(Deadline(None)));
        assert_eq!(deadline("0"), Ok(Deadline(None)));
        for bad in ["-1", "nan", "inf", "1e18", "soon", ""] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }
}
