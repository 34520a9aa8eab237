//! The runner's reports, as the state takes them.

use umbel_run_state::{
    AppReport, Blame, MessageRecord, Metric, Metrics, NodeId, NodeLogRecord, PoolReport, PoolWaits,
    RunId, Stage, Time, TrainingRecord, Work, limited,
};
use umbel_wire::umbel::reports::{self, Entry, Figure, Loss, Missed, Outcome, Report, Working};

const MOST_TEXT_BYTES: usize = 1000;

pub fn app_reports(run: RunId, lines: &[u8]) -> Vec<AppReport> {
    reports::parse(lines).filter_map(|report| checked(run, report)).collect()
}

pub(crate) fn clipped(text: String) -> String {
    text[..text.floor_char_boundary(MOST_TEXT_BYTES)].to_owned()
}

fn metrics(values: impl IntoIterator<Item = (String, Figure)>) -> Metrics {
    let metric = |figure| match figure {
        Figure::One(text) => text.parse().ok().map(Metric::One),
        Figure::Many(texts) => {
            texts.iter().map(|text| text.parse().ok()).collect::<Option<_>>().map(Metric::Many)
        }
    };
    // The runner keeps within these limits, and warns of what it leaves out.
    limited(values.into_iter().filter_map(|(key, figure)| Some((key, metric(figure)?)))).0
}

fn message(run: RunId, entry: Entry) -> Option<PoolReport> {
    let (mut values, mut has_crashed, mut warning) = (Metrics::new(), false, None);
    let stage = match entry.outcome {
        Outcome::Replied { metrics: figures, warning: left_out } => {
            (values, warning) = (metrics(figures), left_out.map(clipped));
            Stage::Answered { app_error: None }
        }
        Outcome::Error { reason, has_crashed: is_death } => {
            has_crashed = is_death;
            Stage::Answered { app_error: Some(umbel_messages::kept_error(&reason)) }
        }
        Outcome::Failed { code, reason } => {
            Stage::Failed { code: code.parse().ok()?, reason: clipped(reason) }
        }
        Outcome::Abandoned => Stage::Abandoned,
    };
    let (began, ended) = (entry.began.map(Time), Time(entry.ended));
    let is_answered = matches!(stage, Stage::Answered { .. });
    let record = MessageRecord {
        run,
        seq: entry.seq,
        id: entry.id.parse().ok()?,
        node: NodeId(entry.node),
        kind: clipped(entry.message_type),
        group: clipped(entry.group),
        round: entry.round,
        names_round: entry.names_round,
        batch: entry.batch,
        offers: began.is_some().into(),
        sent_at: Time(entry.sent),
        expires_at: ended,
        offered_at: began,
        confirmed_at: entry.computed.map(|(from, _)| Time(from)).or(began),
        replied_at: is_answered.then(|| entry.computed.map_or(ended, |(_, until)| Time(until))),
        given_up_at: entry.given_up.map(Time),
        sent_bytes: Some(entry.bytes.0),
        reply_bytes: is_answered.then_some(entry.bytes.1),
        settled_at: Some(ended),
        stage,
        collected: entry.given_up.is_none(),
        awaited: false,
        closed: true,
    };
    Some(PoolReport::Message { record, metrics: values, warning, has_crashed })
}

/// The app can write to the file too, so nothing in it is taken on trust.
fn checked(run: RunId, report: Report) -> Option<AppReport> {
    Some(match report {
        Report::Training { number, first_message, continues } => {
            AppReport::Training(TrainingRecord { run, number, first_message, continues })
        }
        Report::Waits { nodes } => AppReport::Waits { nodes },
        Report::Polls { nodes } => AppReport::Polls { nodes },
        Report::Figures { training, source, round, values } => {
            let values = metrics(values);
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
        Report::Exited { status } => AppReport::Exited(status),
        Report::Simulates { nodes } => AppReport::Simulates(nodes),
        Report::Message(entry) => AppReport::Pool(message(run, entry)?),
        Report::Missed(Missed { node, message_type, round }) => {
            AppReport::Pool(PoolReport::Missed {
                node: NodeId(node),
                kind: clipped(message_type),
                round,
            })
        }
        Report::Waiting { since, open, working } => {
            let work = |Working { node, message_type, since }| Work {
                node: NodeId(node),
                kind: clipped(message_type),
                since: Time(since),
            };
            let working = working.into_iter().map(work).collect();
            AppReport::Pool(PoolReport::Waits(PoolWaits { since: Time(since), open, working }))
        }
        Report::Printed(piece) => AppReport::Pool(PoolReport::Printed(NodeLogRecord {
            run,
            node: NodeId::simulated(piece.partition?).simulated_name(),
            position: piece.position,
            text: piece.text,
            is_traceback: piece.is_traceback,
        })),
        Report::HostPlatform { host, worker, description } => {
            let platform = umbel_messages::platform(&description).ok()?;
            AppReport::Pool(PoolReport::Platform { host: clipped(host), worker, platform })
        }
        Report::NodesUsed { uses } => {
            AppReport::Pool(PoolReport::Used(umbel_messages::uses(&uses)))
        }
        Report::Remark { text } => AppReport::Pool(PoolReport::Remark(clipped(text))),
        Report::Lost { cause, loss } => {
            let blame = match loss {
                // Another attempt would ask for the same.
                Loss::Unfit => Blame::App,
                Loss::Broken => Blame::Infrastructure,
                Loss::Interrupted => Blame::Interruption,
            };
            AppReport::Pool(PoolReport::Lost(blame, clipped(cause)))
        }
    })
}
