//! One figure for each metric of a round, as Flower's FedAvg would give it.

use std::collections::BTreeMap;

use umbel_run_state::{Metric, MetricsRecord};

/// The second is that of the strategy API before messages.
const WEIGHTS: [&str; 2] = ["num-examples", "num_examples"];

fn weight(reply: &MetricsRecord) -> Option<f64> {
    WEIGHTS.iter().find_map(|&key| match reply.values.get(key)? {
        Metric::One(weight) => Some(*weight),
        Metric::Many(_) => None,
    })
}

/// By `<message type>.<key>`. A mean is weighted by the number of examples if every reply with that
/// key has one, and the numbers of examples themselves are summed. Lists are left out.
pub fn averages(replies: &[MetricsRecord]) -> BTreeMap<String, f64> {
    let mut samples = BTreeMap::<_, Vec<_>>::new();
    for reply in replies {
        for (key, metric) in &reply.values {
            if let Metric::One(value) = metric {
                samples.entry((&reply.kind, key)).or_default().push((*value, weight(reply)));
            }
        }
    }
    let figures = samples.into_iter().map(|((kind, key), samples)| {
        let sum: f64 = samples.iter().map(|&(value, _)| value).sum();
        let total = samples.iter().map(|&(_, weight)| weight).sum::<Option<f64>>();
        let figure = match total {
            _ if WEIGHTS.contains(&key.as_str()) => sum,
            Some(total) if total > 0.0 => {
                samples.iter().filter_map(|&(value, weight)| Some(value * weight?)).sum::<f64>()
                    / total
            }
            _ => sum / samples.len() as f64,
        };
        (format!("{kind}.{key}"), figure)
    });
    figures.collect()
}

#[cfg(test)]
mod tests {
    use umbel_run_state::{NodeId, RunId};

    use super::*;

    fn reply(kind: &str, values: &str) -> MetricsRecord {
        let (kind, values) = (kind.to_owned(), toml::from_str(values).unwrap());
        MetricsRecord { run: RunId(2), seq: 0, node: NodeId(2), kind, round: 1, values }
    }

    #[test]
    fn a_mean_is_weighted_only_where_every_reply_has_a_weight() {
        let figures = averages(&[
            reply("train", "loss = 1.0\nnum-examples = 1.0\ncurve = [1.0]"),
            reply("train", "loss = 5.0\nnum-examples = 3.0"),
            reply("evaluate", "loss = 1.0\nnum-examples = 9.0"),
            reply("evaluate", "loss = 5.0"),
            reply("query", "loss = 2.0\nnum_examples = 0.0"),
        ]);
        let expected = [
            ("evaluate.loss", 3.0),
            ("evaluate.num-examples", 9.0),
            ("query.loss", 2.0),
            ("query.num_examples", 0.0),
            ("train.loss", 4.0),
            ("train.num-examples", 4.0),
        ];
        assert_eq!(figures, expected.map(|(key, value)| (key.to_owned(), value)).into());
    }
}
