//! Durations on the command line: `90` (seconds), `500ms`, `5m`, `1h30m`.

pub use umbel_client::follow::duration;
use umbel_run_state::Timeout;

pub fn deadline(text: &str) -> Result<Timeout, String> {
    Ok(text.parse()?)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn reads_seconds_units_and_off() {
        assert_eq!(duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(duration("1h30m"), Ok(Duration::from_mins(90)));
        assert_eq!(deadline("off"), Ok(Timeout(None)));
        assert_eq!(deadline("0"), Ok(Timeout(None)));
        for bad in ["-1", "nan", "inf", "1e18", "soon", ""] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }
}
