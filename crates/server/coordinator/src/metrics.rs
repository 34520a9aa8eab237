//! What a server counts about itself, for Prometheus. No label takes a value from a user, except
//! the names of a bounded number of nodes.

use std::sync::LazyLock;

use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
    core::Collector, proto,
};

const QUICK: [f64; 10] = [0.0005, 0.002, 0.005, 0.02, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0];
const SLOW: [f64; 9] = [0.1, 0.5, 2.0, 10.0, 60.0, 300.0, 1800.0, 7200.0, 43_200.0];
const VALID: &str = "the metrics have valid and distinct names";

/// They count for the process, which may own the state several times.
pub static METRICS: LazyLock<CommitMetrics> = LazyLock::new(CommitMetrics::new);

pub struct CommitMetrics {
    pub commit_seconds: Histogram,
    pub commit_failures: IntCounter,
    pub run_queue_seconds: Histogram,
    pub runs_ended: IntCounterVec,
    pub message_queue_seconds: Histogram,
    pub redeliveries: IntCounter,
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<C>) -> C {
    let collector = made.expect(VALID);
    registry.register(Box::new(collector.clone())).expect(VALID);
    collector
}

impl CommitMetrics {
    fn new() -> Self {
        let registry = prometheus::default_registry();
        let counter = |name: &str, help: &str| register(registry, IntCounter::new(name, help));
        let counters = |name: &str, help: &str, label| {
            register(registry, IntCounterVec::new(Opts::new(name, help), &[label]))
        };
        let timing = |name: &str, help: &str, buckets: &[f64]| {
            HistogramOpts::new(name, help).buckets(buckets.into())
        };
        let histogram = |name, help, buckets| {
            register(registry, Histogram::with_opts(timing(name, help, buckets)))
        };
        Self {
            commit_seconds: histogram("umbel_commit_seconds", "Time that a commit takes", &QUICK),
            commit_failures: counter("umbel_commit_failures_total", "Commits that failed"),
            run_queue_seconds: histogram(
                "umbel_run_queue_seconds",
                "Time from a run's submission until its ServerApp is started",
                &SLOW,
            ),
            runs_ended: counters("umbel_runs_ended_total", "Runs that have ended", "status"),
            message_queue_seconds: histogram(
                "umbel_message_queue_seconds",
                "Time from a message's sending until its node is offered it",
                &SLOW,
            ),
            redeliveries: counter(
                "umbel_redeliveries_total",
                "Offers of a message after its first",
            ),
        }
    }
}

/// All metrics, with the gauges of one moment.
pub struct Scrape(Vec<proto::MetricFamily>);

impl Default for Scrape {
    fn default() -> Self {
        Self(prometheus::gather())
    }
}

impl Scrape {
    pub fn gauge(&mut self, name: &str, help: &str, value: f64) {
        let gauge = prometheus::Gauge::new(name, help).expect(VALID);
        gauge.set(value);
        self.0.extend(gauge.collect());
    }

    /// One gauge for each value of `label`.
    pub fn gauges(&mut self, name: &str, help: &str, label: &str, values: &[(&str, i64)]) {
        let gauges = prometheus::IntGaugeVec::new(Opts::new(name, help), &[label]).expect(VALID);
        values.iter().for_each(|&(each, value)| gauges.with_label_values(&[each]).set(value));
        self.0.extend(gauges.collect().into_iter().filter(|_| !values.is_empty()));
    }

    /// How many things are in each of `states`, which is 0 for a state that none is in.
    pub fn count_by_state<S: PartialEq + ToString>(
        &mut self,
        name: &str,
        help: &str,
        states: &[S],
        things: impl Iterator<Item = S>,
    ) {
        let mut counts = vec![0; states.len()];
        things
            .filter_map(|thing| states.iter().position(|state| *state == thing))
            .for_each(|at| counts[at] += 1);
        let gauges = prometheus::IntGaugeVec::new(Opts::new(name, help), &["state"]).expect(VALID);
        states
            .iter()
            .zip(counts)
            .for_each(|(state, count)| gauges.with_label_values(&[state.to_string()]).set(count));
        self.0.extend(gauges.collect());
    }

    pub fn text(self) -> String {
        TextEncoder::new().encode_to_string(&self.0).expect("every family has a name and a series")
    }
}
