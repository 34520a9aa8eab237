//! Starts the SuperNode, waits for a reason to end it, and starts it again.

use crate::NodeOptions;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::Code;

use super::{
    SuperNodeCommand,
    activity::NodePhase,
    command::SuperNodeStart,
    health::{ClientApp, Health},
    lease,
    relay::{self, Membership, Rejection, Relay},
    tree::ProcessTree,
};
use crate::{site::review, upstream::Upstream};

const TICK: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// A process that fails sooner than this, with no message to blame, is restarted after a pause.
const SETTLED: Duration = Duration::from_secs(60);
/// More than one, because a start can lose the race for its port.
const FIRST_START_TRIES: u32 = 3;

/// Why one SuperNode process is ended.
enum EndReason {
    Stop,
    Fault(String),
    Order(String),
    Rejected(Rejection),
}

/// Supervises until `stop` is cancelled. Fails only if the node never gets to join the server.
pub async fn supervise(
    options: NodeOptions,
    command: SuperNodeCommand,
    recycle: bool,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    umbel_host::process::adopt_orphans().context("cannot adopt the SuperNode's orphans")?;
    let prepare = async { anyhow::Ok((command.probe().await?, Upstream::new(options).await?)) };
    let Some(prepared) = stop.run_until_cancelled(prepare).await else { return Ok(()) };
    let (launch, upstream) = prepared?;

    let membership = Arc::new(Membership { upstream, recycle, unreported: Mutex::default() });
    let mut supervisor = Supervisor { launch, membership, stop, has_joined: false, setbacks: 0 };
    supervisor.run().await?;
    if supervisor.has_joined {
        supervisor.membership.upstream.detach("its supervisor was told to stop").await;
    }
    Ok(())
}

struct Supervisor {
    launch: SuperNodeStart,
    membership: Arc<Membership>,
    stop: CancellationToken,
    has_joined: bool,
    /// Processes in a row that failed early.
    setbacks: u32,
}

impl Supervisor {
    async fn run(&mut self) -> anyhow::Result<()> {
        loop {
            let began = Instant::now();
            let (ending, worked) = self.run_once().await;
            let early = !worked && began.elapsed() < SETTLED;
            let cause = match ending {
                EndReason::Stop => return Ok(()),
                EndReason::Order(_) => {
                    self.setbacks = 0;
                    continue;
                }
                EndReason::Rejected(Rejection::AtAttach(reason)) if !self.has_joined => {
                    bail!(
                        "the server refused node {}: {reason}",
                        self.membership.upstream.identity.name
                    )
                }
                ending => ending.to_string(),
            };
            self.setbacks = if early { self.setbacks + 1 } else { 0 };
            if !self.has_joined && self.setbacks >= FIRST_START_TRIES {
                bail!("giving up after {FIRST_START_TRIES} starts that never joined: {cause}");
            }
            let pause = pause_after(self.setbacks);
            if !pause.is_zero() {
                tracing::info!("starting it again in {} s", pause.as_secs());
            }
            tokio::select! {
                () = self.stop.cancelled() => return Ok(()),
                () = sleep(pause) => {}
                never = self.stay_known() => match never {},
            }
        }
    }

    /// One process from start to end. Also tells whether it was given a message.
    async fn run_once(&mut self) -> (EndReason, bool) {
        let started = relay::bind().and_then(|(listener, address)| {
            let site = self.membership.upstream.site.as_ref();
            let confiner = site.and_then(|site| site.confiner.as_ref());
            let tree = ProcessTree::start(self.launch.command(address, confiner)?)?;
            Ok((listener, Relay::new(self.membership.clone(), address.port(), tree)))
        });
        let (listener, relay) = match started {
            Ok(started) => started,
            Err(error) => {
                let ending =
                    EndReason::Fault(format!("the SuperNode could not be started: {error}"));
                tracing::warn!("{ending}");
                return (ending, false);
            }
        };
        let _serving = relay.serve(listener);
        let ending = tokio::select! {
            biased;
            () = self.stop.cancelled() => EndReason::Stop,
            rejection = relay.rejection.wait() => EndReason::Rejected(rejection.clone()),
            cause = self.find_fault(&relay) => EndReason::Fault(cause),
            ending = self.await_order(&relay) => ending,
            never = self.review(&relay) => match never {},
            never = lease::renew_while_starting(&relay.tree) => match never {},
        };
        relay.retired.cancel();
        match &ending {
            EndReason::Stop | EndReason::Order(_) => {
                tracing::info!("ending the SuperNode: {ending}")
            }
            EndReason::Fault(_) | EndReason::Rejected(_) => {
                tracing::warn!("ending the SuperNode: {ending}")
            }
        }
        if relay.node_id.initialized() {
            self.has_joined = true;
            if let EndReason::Fault(cause) = &ending {
                *self.membership.unreported.lock() = Some(cause.clone());
            }
        }
        // A report that does not get through now goes ahead of the next attach.
        let report = self.stop.run_until_cancelled(self.membership.report());
        let end = relay.tree.lock().end();
        tokio::join!(report, end);

        let mut tree = relay.tree.lock();
        tree.exit();
        (ending, tree.has_had_message())
    }

    async fn review(&self, relay: &Relay) -> std::convert::Infallible {
        loop {
            match relay.node_id.get() {
                Some(&id) => return review::keep_up(&self.membership.upstream, id).await,
                None => sleep(TICK).await,
            }
        }
    }

    async fn find_fault(&self, relay: &Relay) -> String {
        let mut health = Health::default();
        loop {
            sleep(TICK).await;
            let activity = relay.activity.now();
            let mut tree = relay.tree.lock();
            if let Some(exit) = tree.exit() {
                return format!("the SuperNode {exit}");
            }
            let mut app = ClientApp::Unknown;
            if self.launch.has_superexec && activity.phase != NodePhase::Starting {
                if let Some(cause) = tree.superexec_fault() {
                    return cause;
                }
                if activity.phase != NodePhase::Fetching {
                    app = tree.client_app();
                }
            }
            if let Some(cause) = health.check(TICK, activity, app) {
                return cause;
            }
        }
    }

    async fn await_order(&self, relay: &Relay) -> EndReason {
        // Until this process has attached, any order is still the one for the process before it.
        let attached = async {
            while !relay.node_id.initialized() {
                sleep(TICK).await;
            }
        };
        tokio::select! {
            () = attached => {}
            never = self.stay_known() => match never {},
        }
        loop {
            match self.membership.upstream.watch().await {
                Ok(Some(reason)) => return EndReason::Order(reason),
                Ok(None) => sleep(TICK).await,
                Err(status) if status.code() == Code::Unauthenticated => {
                    return EndReason::Rejected(Rejection::Forgotten);
                }
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// Shows signs of life between two processes, so that new runs go on waiting for the node.
    async fn stay_known(&self) -> std::convert::Infallible {
        loop {
            sleep(RETRY_PAUSE).await;
            if self.has_joined && self.membership.report().await.is_ok() {
                let _ = self.membership.upstream.watch().await;
            }
        }
    }
}

impl std::fmt::Display for EndReason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Stop => write!(f, "the supervisor was told to stop"),
            Self::Fault(cause) => write!(f, "{cause}"),
            Self::Order(reason) => write!(f, "the server asks for a restart: {reason}"),
            Self::Rejected(Rejection::AtAttach(reason)) => {
                write!(f, "the server refused: {reason}")
            }
            Self::Rejected(Rejection::Forgotten) => {
                write!(f, "the server no longer accepts this node, so it has to join again")
            }
        }
    }
}

fn pause_after(setbacks: u32) -> Duration {
    Duration::from_secs(match setbacks {
        0 | 1 => 0,
        2..=6 => 1 << (setbacks - 2),
        _ => 30,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repeated_early_failures_slow_the_restarts() {
        let pauses: Vec<_> = (0..9).map(|setbacks| pause_after(setbacks).as_secs()).collect();
        assert_eq!(pauses, [0, 0, 1, 2, 4, 8, 16, 30, 30]);
    }
}
