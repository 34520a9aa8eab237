//! Reads out of an object what may go into the metrics of a reply.

use prost::Message as _;
use umbel_run_state::{Metric, Metrics, ObjectSummary, limited};
use umbel_wire::flower::{MetricRecord, metric_record::value::Kind as Value, object::Kind};

/// A record dict with more names than fit in this is not an ordinary reply's.
const LARGEST_DICT: usize = 64 << 10;

/// `None` for what cannot be read: the object is passed on all the same. A `body` that is too large
/// to be read is absent.
pub(crate) fn of(kind: Kind, body: Option<&[u8]>) -> Option<ObjectSummary> {
    let (kept, lost) = match (kind, body) {
        (Kind::Message | Kind::Opaque, _) => return None,
        (Kind::RecordDict, Some(body)) if body.len() <= LARGEST_DICT => {
            return serde_json::from_slice(body).ok().map(ObjectSummary::Names);
        }
        (Kind::RecordDict, _) => (Metrics::new(), Some("among too many records".to_owned())),
        (_, None) => (Metrics::new(), Some("in a record that is too large".to_owned())),
        (Kind::MetricRecord, Some(body)) => numbers(body, |_| true)?,
        // A client's metrics in the older API are never lists.
        (Kind::ConfigRecord, Some(body)) => numbers(body, |it| matches!(it, Metric::One(_)))?,
    };
    let has_numbers = !kept.is_empty();
    let kept = match kind {
        Kind::ConfigRecord => ObjectSummary::Config(kept),
        _ => ObjectSummary::Metrics(kept),
    };
    match lost {
        Some(lost) => Some(ObjectSummary::Partial { kept: Box::new(kept), lost }),
        None => has_numbers.then_some(kept),
    }
}

/// A config record has its numbers in the same fields as a metric record.
fn numbers(body: &[u8], is_kept: fn(&Metric) -> bool) -> Option<(Metrics, Option<String>)> {
    let entries = MetricRecord::decode(body).ok()?.items.into_iter().filter_map(|item| {
        let metric = match item.value?.kind? {
            Value::Double(number) => Metric::One(number),
            Value::Sint64(number) => Metric::One(number as f64),
            Value::Uint64(number) => Metric::One(number as f64),
            Value::DoubleList(list) => Metric::Many(list.vals),
            Value::SintList(list) => Metric::Many(list.vals.iter().map(|&n| n as f64).collect()),
            Value::UintList(list) => Metric::Many(list.vals.iter().map(|&n| n as f64).collect()),
        };
        is_kept(&metric).then_some((item.key, metric))
    });
    Some(limited(entries))
}
