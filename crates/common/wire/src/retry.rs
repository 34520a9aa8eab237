//! The pauses between tries, for [`backon::Retryable`].

use std::time::Duration;

use backon::ExponentialBuilder;

/// Each pause is twice the last, from `first` up to `longest`. The tries never run out.
pub fn pauses(first: Duration, longest: Duration) -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times()
}
