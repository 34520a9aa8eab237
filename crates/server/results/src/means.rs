//! Umbel's own mean over the replies of a round, as Flower's FedAvg would take it by default.

use umbel_run_state::{Metric, MetricsRecord};

/// The second is that of the strategy API before messages.
const WEIGHTS: [&str; 2] = ["num-examples", "num_examples"];

/// Whether the figure counts examples. Umbel sums those, where it averages all others.
pub fn is_count(figure: &str) -> bool {
    figure.rsplit_once('.').is_some_and(|(_, key)| WEIGHTS.contains(&key))
}

/// How Umbel has computed a figure from the replies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Computed {
    Mean,
    Sum,
}

impl Computed {
    pub(crate) const ALL: [Self; 2] = [Self::Mean, Self::Sum];

    pub fn of(figure: &str) -> Self {
        if is_count(figure) { Self::Sum } else { Self::Mean }
    }

    /// The figures of this kind, among those that Umbel has computed.
    pub fn among<'a>(self, computed: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
        computed.into_iter().map(String::as_str).filter(|name| Self::of(name) == self).collect()
    }

    /// The column that lists the figures of this kind.
    pub fn column(self) -> &'static str {
        match self {
            Self::Mean => "umbel_means",
            Self::Sum => "umbel_sums",
        }
    }
}

fn weight(reply: &MetricsRecord) -> Option<f64> {
    WEIGHTS.iter().find_map(|&key| match reply.values.get(key)? {
        Metric::One(weight) => Some(*weight),
        Metric::Many(_) => None,
    })
}

/// The values of one metric in one round.
#[derive(Clone, Copy, Default)]
pub struct MetricSum {
    count: u32,
    sum: f64,
    weighted_sum: f64,
    weights: f64,
    lacks_weight: bool,
    is_weight: bool,
}

impl MetricSum {
    /// A mean is weighted by the number of examples if every reply has one, and the numbers of
    /// examples themselves are summed.
    pub fn figure(&self) -> f64 {
        match self {
            Self { is_weight: true, .. } => self.sum,
            Self { lacks_weight: false, .. } if self.weights > 0.0 => {
                self.weighted_sum / self.weights
            }
            _ => self.sum / f64::from(self.count),
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.sum += other.sum;
        self.weighted_sum += other.weighted_sum;
        self.weights += other.weights;
        self.lacks_weight |= other.lacks_weight;
        self.is_weight |= other.is_weight;
    }
}

/// By `<message type>.<key>`. Lists are left out.
pub fn sums(reply: &MetricsRecord) -> impl Iterator<Item = (String, MetricSum)> {
    let (weights, lacks_weight) = weight(reply).map_or((0.0, true), |weight| (weight, false));
    reply.values.iter().filter_map(move |(key, metric)| {
        let &Metric::One(sum) = metric else { return None };
        let name = format!("{}.{key}", reply.kind);
        let is_weight = is_count(&name);
        let part = MetricSum {
            count: 1,
            sum,
            weighted_sum: sum * weights,
            weights,
            lacks_weight,
            is_weight,
        };
        Some((name, part))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use umbel_run_state::{NodeId, RunId};

    use super::*;

    fn averages(replies: &[MetricsRecord]) -> BTreeMap<String, f64> {
        let mut all = BTreeMap::<_, MetricSum>::new();
        replies
            .iter()
            .flat_map(sums)
            .for_each(|(key, part)| all.entry(key).or_default().merge(part));
        all.into_iter().map(|(key, part)| (key, part.figure())).collect()
    }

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
