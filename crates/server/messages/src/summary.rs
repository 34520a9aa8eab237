//! Reads out of an object what may go into the metrics of a reply.

use prost::Message as _;
use umbel_run_state::{Metric, Metrics, ObjectSummary, limited};
use umbel_wire::flower::{MetricRecord, metric_record::value::Kind as Value, object::Kind};

/// A record dict with more names than fit in this is not an ordinary reply's.
const LARGEST_DICT: usize = 64 << 10;

/// `None` for what cannot be read: the object is passed on all the same.
pub(crate) fn of(kind: Kind, body: &[u8]) -> Option<ObjectSummary> {
    match kind {
        Kind::RecordDict if body.len() <= LARGEST_DICT => {
            serde_json::from_slice(body).ok().map(ObjectSummary::Names)
        }
        Kind::MetricRecord => numbers(body, |_| true).map(ObjectSummary::Metrics),
        Kind::ConfigRecord => {
            numbers(body, |metric| matches!(metric, Metric::One(_))).map(ObjectSummary::Config)
        }
        Kind::RecordDict | Kind::Message | Kind::Opaque => None,
    }
}

/// A config record has its numbers in the same fields as a metric record.
fn numbers(body: &[u8], is_kept: fn(&Metric) -> bool) -> Option<Metrics> {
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
    Some(limited(entries)).filter(|metrics| !metrics.is_empty())
}
