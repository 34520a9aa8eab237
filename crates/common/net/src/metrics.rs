//! What listeners count about calls, traffic and certificates, for Prometheus. No label takes a value
//! from a user.

use std::sync::LazyLock;

use prometheus::{
    HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, register_histogram_vec,
    register_int_counter, register_int_counter_vec, register_int_gauge_vec,
};

/// The last ones are for pulls, which are held on purpose.
const BUCKETS: [f64; 10] = [0.0005, 0.002, 0.005, 0.02, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0];

pub(crate) static METRICS: LazyLock<CallMetrics> =
    LazyLock::new(|| CallMetrics::register().expect("the metrics have valid and distinct names"));

pub(crate) struct CallMetrics {
    pub call_seconds: HistogramVec,
    pub refusals: IntCounterVec,
    pub received_bytes: IntCounter,
    pub sent_bytes: IntCounter,
    pub certificate_expiry: IntGaugeVec,
}

impl CallMetrics {
    fn register() -> prometheus::Result<Self> {
        Ok(Self {
            call_seconds: register_histogram_vec!(
                "umbel_call_seconds",
                "Time until a call is answered",
                &["service", "call"],
                BUCKETS.into()
            )?,
            refusals: register_int_counter_vec!(
                "umbel_refusals_total",
                "Calls answered with an error",
                &["kind"]
            )?,
            received_bytes: register_int_counter!(
                "umbel_received_bytes_total",
                "Bytes read from connections"
            )?,
            sent_bytes: register_int_counter!(
                "umbel_sent_bytes_total",
                "Bytes written to connections"
            )?,
            certificate_expiry: register_int_gauge_vec!(
                "umbel_certificate_expiry_timestamp_seconds",
                "When a certificate that the server presents, or its CA's, expires",
                &["certificate"]
            )?,
        })
    }
}
