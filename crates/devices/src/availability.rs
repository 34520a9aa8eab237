//! The times at which a device is online.

use std::ops::Range;

use crate::{Micros, NEVER, micros, spreadsheet::Spreadsheet};

const DAY: Micros = 86_400_000_000;

pub struct Availability {
    /// In order, and with gaps between them. Those of a daily pattern cover three days.
    spans: Vec<Range<Micros>>,
    is_daily: bool,
}

fn merged(mut spans: Vec<Range<Micros>>) -> Vec<Range<Micros>> {
    spans.retain(|span| !span.is_empty());
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    spans
}

fn time_of_day(text: &str) -> Option<Micros> {
    let (hours, minutes) = text.split_once(':')?;
    let (hours, minutes) = (hours.parse::<u8>().ok()?, minutes.parse::<u8>().ok()?);
    let time = (Micros::from(hours) * 60 + Micros::from(minutes)) * 60_000_000;
    (minutes < 60 && time <= DAY).then_some(time)
}

impl Availability {
    /// From text such as `22:00-06:00 12:00-13:00`. Without any, it is always online.
    pub(crate) fn daily(text: &str) -> Result<Self, String> {
        let dashed = text.replace('–', "-").split('-').map(str::trim).collect::<Vec<_>>().join("-");
        let mut spans = Vec::from_iter(text.is_empty().then_some(0..3 * DAY));
        for word in dashed.split([' ', ',', ';']).filter(|word| !word.is_empty()) {
            let times =
                word.split_once('-').and_then(|(from, to)| time_of_day(from).zip(time_of_day(to)));
            let (from, to) = times.filter(|(from, to)| from != to).ok_or_else(|| {
                format!("`{text:.80}` is no daily pattern; give times such as 22:00-06:00")
            })?;
            let to = if to < from { to + DAY } else { to };
            spans.extend((0..3).map(|day| from + day * DAY..to + day * DAY));
        }
        Ok(Self { spans: merged(spans), is_daily: true })
    }

    /// By partition, from rows with the seconds at which a time online starts and ends.
    pub(crate) fn of_trace(sheet: &Spreadsheet) -> Result<Vec<Self>, String> {
        let (start, end) = (sheet.place_of("start")?, sheet.place_of("end")?);
        let span = |row| match (sheet.number(row, start)?, sheet.number(row, end)?) {
            (Some(start), Some(end)) if 0.0 <= start && start <= end => {
                Ok(micros(start)..micros(end))
            }
            _ => Err(sheet.mistake(row, "`start` and `end` are seconds from 0, in that order")),
        };
        let all = sheet.by_partition()?.into_iter().map(|rows| {
            let spans = rows.into_iter().map(span).collect::<Result<_, _>>()?;
            Ok(Self { spans: merged(spans), is_daily: false })
        });
        all.collect()
    }

    /// `ahead` is how far the device's day is ahead. The range is empty if it is never online again.
    pub(crate) fn online_from(&self, now: Micros, ahead: Micros) -> Range<Micros> {
        // The middle day has the spans that began the day before, and those that end the day after.
        let own = if self.is_daily { (now + ahead) % DAY + DAY } else { now };
        match self.spans.get(self.spans.partition_point(|span| span.end <= own)) {
            Some(span) if self.is_daily && span.end - span.start >= DAY => now..NEVER,
            Some(span) => now + span.start.saturating_sub(own)..now + (span.end - own),
            None => NEVER..NEVER,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daily_pattern_goes_through_midnight_and_follows_the_devices_own_day() {
        const HOUR: Micros = DAY / 24;
        let hours = |pattern: &str, now: Micros, ahead: Micros| {
            let span = Availability::daily(pattern).unwrap().online_from(now * HOUR, ahead * HOUR);
            (span.start / HOUR, span.end / HOUR)
        };
        let night = "22:00 - 06:00, 12:00-13:00";
        assert_eq!(
            [0, 6, 13, 47].map(|now| hours(night, now, 0)),
            [(0, 6), (12, 13), (22, 30), (47, 54)]
        );
        assert_eq!(hours(night, 0, 9), (3, 4));
        assert_eq!(hours("00:00-02:00 23:00-24:00", 23, 0), (23, 26));
        assert_eq!(hours("06:00-18:00 18:00-06:00", 5, 0), (5, NEVER / HOUR));
        assert!(
            ["25:00-26:00", "8-9", "08:00-08:00"].iter().all(|it| Availability::daily(it).is_err())
        );
    }
}
