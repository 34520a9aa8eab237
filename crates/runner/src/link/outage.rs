//! Decides which failures to connect are worth a line in the log.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_hours(1);
const MOST_CAUSES: usize = 32;

/// The causes that the log has named since the last connection.
pub struct Outage {
    /// The latest is last.
    said: Vec<String>,
    said_at: Instant,
    /// How long an earlier cause that is back must wait for its line.
    pause: Duration,
}

impl Outage {
    pub fn new(now: Instant) -> Self {
        Self { said: Vec::new(), said_at: now, pause: FIRST_PAUSE }
    }

    /// A new cause is news at once. One that comes back is news after a pause that grows, so the
    /// log's last line becomes true again, and two causes that alternate do not flood it.
    pub fn is_news(&mut self, cause: &str, now: Instant) -> bool {
        // Some causes tell the time, as that of an expired certificate does.
        let cause = cause.replace(|letter: char| letter.is_ascii_digit(), "");
        if self.said.last() == Some(&cause) {
            return false;
        }
        if self.said.contains(&cause) || self.said.len() == MOST_CAUSES {
            if now - self.said_at < self.pause {
                return false;
            }
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
            self.said.remove(self.said.iter().position(|said| *said == cause).unwrap_or(0));
        }
        self.said.push(cause);
        self.said_at = now;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds that get a line, in a day with one failure a second.
    fn lines(cause_at: impl Fn(u64) -> String) -> Vec<u64> {
        let start = Instant::now();
        let mut outage = Outage::new(start);
        let is_news = |&at: &u64| outage.is_news(&cause_at(at), start + Duration::from_secs(at));
        (0..86_400).filter(is_news).collect()
    }

    #[test]
    fn each_cause_is_named_and_the_last_line_ends_up_true() {
        let causes = |at| match at {
            5..10 => format!("expired {at} seconds ago"),
            _ => "refused".to_owned(),
        };
        assert_eq!(lines(causes), [0, 5, 35]);
    }

    #[test]
    fn causes_that_alternate_do_not_flood_the_log() {
        let lines = lines(|at| ["refused", "reset"][at as usize % 2].to_owned());
        assert_eq!(lines[..2], [0, 1]);
        assert!(lines.len() < 40, "{lines:?}");
    }
}
