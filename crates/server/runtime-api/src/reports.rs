//! The reports of the runner's hooks, as the state takes them.

use umbel_run_state::{AppReport, Metric, limited};
use umbel_wire::umbel::reports::{self, Figure, Report};

const MOST_TEXT_BYTES: usize = 1000;

pub fn app_reports(lines: &[u8]) -> Vec<AppReport> {
    reports::parse(lines).filter_map(checked).collect()
}

/// The app can write to the file too, so nothing in it is taken on trust.
fn checked(report: Report) -> Option<AppReport> {
    let clipped = |text: String| text[..text.floor_char_boundary(MOST_TEXT_BYTES)].to_owned();
    let metric = |figure| match figure {
        Figure::One(text) => text.parse().ok().map(Metric::One),
        Figure::Many(texts) => {
            texts.iter().map(|text| text.parse().ok()).collect::<Option<_>>().map(Metric::Many)
        }
    };
    Some(match report {
        Report::Training { number, first_message, continues } => {
            AppReport::Training { number, first_message, continues }
        }
        Report::Waits { nodes } => AppReport::Waits { nodes },
        Report::Polls { nodes } => AppReport::Polls { nodes },
        Report::Figures { training, source, round, values } => {
            // The runner keeps within these limits, and warns of what it leaves out.
            let (values, _) = limited(
                values.into_iter().filter_map(|(key, figure)| Some((key, metric(figure)?))),
            );
            AppReport::Figures { training, source: clipped(source), round, values }
        }
        Report::GaveUp { ids, count } => {
            AppReport::GaveUp { messages: ids.iter().flat_map(|id| id.parse()).collect(), count }
        }
        Report::Reply { message_type, error } => {
            AppReport::Reply { message_type: clipped(message_type), error: error.map(clipped) }
        }
        Report::Warning { text } => AppReport::Warning(clipped(text)),
        Report::Platform { description } => {
            AppReport::Platform(umbel_messages::platform(&description).ok()?)
        }
        Report::Used { uses } => AppReport::Used(umbel_messages::uses(&uses)),
        Report::Returned => return None,
    })
}
