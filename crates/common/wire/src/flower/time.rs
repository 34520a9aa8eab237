//! Times as Flower writes them.

use chrono::{DateTime, SecondsFormat, Utc};

/// Six fraction digits and `+00:00`: the only form that every supported Python parses.
pub fn iso(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Micros, false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_seconds_keep_their_fraction_and_offset() {
        let time = DateTime::from_timestamp(1_800_000_000, 0).unwrap();
        assert_eq!(iso(time), "2027-01-15T08:00:00.000000+00:00");
    }
}
