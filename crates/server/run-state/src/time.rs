//! Points in time, and how people read them.

use std::{fmt, ops::Add, str::FromStr, time::Duration};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Far beyond any use, and far from overflowing a clock.
const LONGEST: Duration = Duration::from_hours(24 * 3650);

/// Microseconds since the Unix epoch. It is displayed as the time of day.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    derive_more::Display,
    Serialize,
    Deserialize,
)]
#[display("{}", self.utc().format("%H:%M:%S UTC"))]
pub struct Time(pub i64);

impl Time {
    /// Where a simulated clock begins: midnight of 1 January 2030. `clock.py` has it too.
    pub const SIMULATED_START: Self = Self(1_893_456_000_000_000);

    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    pub fn utc(self) -> DateTime<Utc> {
        DateTime::from_timestamp_micros(self.0).unwrap_or(DateTime::<Utc>::MAX_UTC)
    }

    /// With six fraction digits and `+00:00`, which is the only form that every Python parses.
    pub fn iso(self) -> String {
        self.utc().to_rfc3339_opts(chrono::SecondsFormat::Micros, false)
    }

    pub fn seconds(self) -> f64 {
        self.0 as f64 / 1e6
    }

    pub fn from_seconds(seconds: f64) -> Self {
        Self((seconds * 1e6).round() as i64)
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, duration: Duration) -> Time {
        Time(self.0.saturating_add(duration.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

/// By how many microseconds a clock was set ahead. It is negative for one that was set back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockStep(pub i64);

impl ClockStep {
    pub(crate) fn apply<'a>(self, times: impl IntoIterator<Item = &'a mut Time>) {
        times.into_iter().for_each(|time| time.0 = time.0.saturating_add(self.0));
    }
}

/// A duration, rounded down as a person would say it.
#[derive(Clone, Copy, Debug)]
pub struct HumanDuration(pub Duration);

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            seconds @ ..120 => write!(f, "{seconds} s"),
            seconds @ ..7200 => write!(f, "{} min", seconds / 60),
            seconds @ ..172_800 => write!(f, "{} h {} min", seconds / 3600, seconds / 60 % 60),
            seconds => write!(f, "{} days", seconds / 86_400),
        }
    }
}

/// `90` (seconds), `500ms`, `5m`, `1h30m`.
impl FromStr for HumanDuration {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(text).ok(),
        };
        (parsed.filter(|&duration| duration <= LONGEST).map(Self))
            .ok_or("give seconds, or a duration such as 500ms, 5m or 1h30m, of at most ten years")
    }
}

/// A deadline that `off` or 0 turns off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(pub Option<Duration>);

impl FromStr for Timeout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let HumanDuration(limit) =
            if text == "off" { HumanDuration(Duration::ZERO) } else { text.parse()? };
        Ok(Self(Some(limit).filter(|limit| !limit.is_zero())))
    }
}

/// Exact, so that it is read back as it was.
impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(limit) => humantime::format_duration(limit).fmt(f),
            None => f.write_str("off"),
        }
    }
}

impl Serialize for Timeout {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timeout {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written {
            Seconds(f64),
            Text(String),
        }
        let text = match Written::deserialize(deserializer) {
            Ok(Written::Seconds(seconds)) => seconds.to_string(),
            Ok(Written::Text(text)) => text,
            // Parsing this gives the error that says what a duration looks like.
            Err(_) => String::new(),
        };
        text.parse().map_err(de::Error::custom)
    }
}
