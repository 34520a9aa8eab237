//! Whether a run may use the node.

use umbel_run_state::FabHash;
use umbel_wire::flower::Run;

use super::{Site, desk::Decision, policy::Approval};

#[derive(Clone, PartialEq)]
pub(crate) enum Judgement {
    /// With the ground for that, for the audit.
    Accepted(String),
    Undecided,
    /// With the reason, for the submitter.
    Refused(String),
}

impl Site {
    /// The refusal that needs no look at the app, if there is one.
    pub(super) fn refuse_submitter(&self, run: &Run) -> Option<Judgement> {
        let (listed, name) = (self.policy.as_ref()?.submitters.as_ref()?, &run.account_name);
        let reason = || format!("the account {name:.80?} is not among its policy's `submitters`");
        (!listed.contains(name)).then(|| Judgement::Refused(reason()))
    }

    /// Asked anew for each message and reply, since a person may change a decision at any time.
    pub(crate) fn judge(&self, run: &Run) -> Judgement {
        if let Some(refusal) = self.refuse_submitter(run) {
            return refusal;
        }
        let Ok(app) = run.fab_hash.parse() else {
            return Judgement::Refused("the server has not named the app's hash".to_owned());
        };
        let approval = self.policy.as_ref().map_or(Approval::None, |policy| policy.approval);
        match self.desk.decision(app) {
            Err(error) => Judgement::Refused(format!("its decision on the app is lost: {error}")),
            Ok(Some(Decision::Approved { .. })) => Judgement::Accepted("approved".to_owned()),
            Ok(Some(Decision::Refused { reason, .. })) => Judgement::Refused(reason),
            Ok(None) => match (approval, self.signer_of(app)) {
                (Approval::None, _) => Judgement::Accepted("not required".to_owned()),
                (_, Some(signer)) => Judgement::Accepted(format!("signed by {signer}")),
                (Approval::Manual, None) => Judgement::Undecided,
                (Approval::Signed, None) => Judgement::Refused(
                    "the app is not signed by one of its policy's `signers`; see `umbel run --sign`"
                        .to_owned(),
                ),
            },
        }
    }

    fn signer_of(&self, app: FabHash) -> Option<String> {
        let stored = || self.verify(app, &self.apps.signature(app)?);
        self.signers.lock().entry(app).or_insert_with(stored).clone()
    }

    fn verify(&self, app: FabHash, signature: &str) -> Option<String> {
        let (signers, fab) = (&self.policy.as_ref()?.signers, self.apps.fab(app).ok()?);
        signers.iter().find(|key| key.has_signed(&fab, signature)).map(ToString::to_string)
    }

    /// Keeps the signature of a stored app, if it is that of a listed signer.
    pub(super) fn note_signature(&self, app: FabHash, signature: &str) -> std::io::Result<()> {
        let Some(signer) = self.verify(app, signature) else { return Ok(()) };
        self.signers.lock().insert(app, Some(signer));
        self.apps.store_signature(app, signature)
    }
}
