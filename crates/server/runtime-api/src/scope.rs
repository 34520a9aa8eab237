//! Who can reach a listener, and what is asked of them there.

use std::sync::Arc;

use umbel_auth::ExecutorSecret;
use umbel_coordinator::Token;
use umbel_host::{Process, Socket};
use umbel_net::Call;
use umbel_run_state::{AppProof, Claimant, RunId, TokenHash};
use umbel_wire::{Fault, FaultKind};

#[derive(Clone)]
pub enum Scope {
    Shared {
        /// False where Umbel starts ServerApps itself.
        takes_claims: bool,
        /// Whoever reaches it may claim runs, and act for a ServerApp that sends no token.
        is_trusted: bool,
        /// Otherwise a claim must be signed with this.
        secret: Option<Arc<ExecutorSecret>>,
    },
    /// On loopback, for the launched ServerApp of one run.
    Private {
        run: RunId,
        port: u16,
        /// If given, callers must run below this process. Other accounts' ServerApps run as the
        /// same user, and an older release's token can be read off its command line.
        shim: Option<Process>,
    },
}

#[derive(Clone)]
struct SameUser;

impl Scope {
    pub(crate) fn hash(&self, token: &[u8]) -> TokenHash {
        match self {
            Self::Shared { .. } => Token::hash_for(Claimant::Executor, token),
            Self::Private { .. } => Token::hash_for(Claimant::Launcher, token),
        }
    }

    /// The proof of a ServerApp that only names its run.
    pub(crate) fn named(&self, run: u64) -> AppProof {
        match *self {
            Self::Private { run: own, .. } if own.0 == run => AppProof::Private(own),
            _ => AppProof::Named(RunId(run)),
        }
    }

    /// Keeps the host's other users off a private listener.
    pub(crate) fn check_user(&self, Call { connection, .. }: &Call) -> Result<(), Fault> {
        let Self::Private { port, shim, .. } = *self else { return Ok(()) };
        if connection.memo.lock().get::<SameUser>().is_some() {
            return Ok(());
        }
        let is_app = |socket: Socket| shim.is_none_or(|shim| socket.is_held_by(&shim.tree()));
        match Socket::of_peer(connection.peer, port) {
            Some(socket) if socket.is_this_users() && is_app(socket) => {
                connection.memo.lock().insert(SameUser);
            }
            Some(_) => {
                let text = "this port serves only the ServerApp that Umbel started, and you are another user or program";
                return Err(Fault::new(FaultKind::Unauthenticated, text));
            }
            // The kernel's list can miss a socket while it changes.
            None => return Err(Fault::unavailable("cannot tell which user is calling")),
        }
        Ok(())
    }

    pub(crate) fn require_claims(&self) -> Result<(), Fault> {
        if let Self::Shared { takes_claims: true, .. } = self {
            return Ok(());
        }
        let text = "this server starts ServerApps itself; a SuperExec needs `--isolation process`";
        Err(Fault::new(FaultKind::Conflict, text))
    }

    /// For callers that have no credential to show.
    pub(crate) fn require_trust(&self) -> Result<(), Fault> {
        if let Self::Shared { is_trusted: false, .. } = self {
            let text = "this caller has no credential, so it needs a --serverappio-api-address marked with --trust-serverappio-api";
            return Err(Fault::new(FaultKind::Unauthenticated, text));
        }
        Ok(())
    }
}
