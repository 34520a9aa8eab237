//! Refusals as callers hear them.

use umbel_run_state::Refusal;
use umbel_wire::{Fault, FaultKind, flower::releases::served};

pub fn fault(refusal: Refusal) -> Fault {
    let kind = match refusal {
        // A SuperNode that was turned away prints the refusal of its next pull, not of its ping.
        Refusal::UnknownKey => {
            let text = format!("{refusal}, unless it is too old: {}", served());
            return Fault::new(FaultKind::Unauthenticated, text);
        }
        Refusal::NotAdmitted
        | Refusal::BadJoinToken
        | Refusal::ApprovalRevoked
        | Refusal::ReplayedClaim
        | Refusal::WrongNode(_)
        | Refusal::UnknownToken => FaultKind::Unauthenticated,
        Refusal::UnknownNode(_) => FaultKind::UnknownNode,
        Refusal::NotRunning(_) | Refusal::Withdrawn => FaultKind::RunOver,
        Refusal::NotYourRun(_) | Refusal::NotYourMessage => FaultKind::Forbidden,
        Refusal::AlreadyFinished(..) => FaultKind::AlreadyFinished,
        Refusal::UnknownFederation(_) => FaultKind::UnknownFederation,
        Refusal::UnknownCampaign(_) | Refusal::UnknownPoint(_) => FaultKind::UnknownCampaign,
        Refusal::FederationExists(_)
        | Refusal::Archived(_)
        | Refusal::NoSimulation(_)
        | Refusal::NotAMember(..)
        | Refusal::CampaignUnfinished(_)
        | Refusal::AppChanged { .. }
        | Refusal::CannotKeep { .. }
        | Refusal::EarlierResult(_)
        | Refusal::TooMany(..)
        | Refusal::NoAllowance { .. }
        | Refusal::ReservedName(_)
        | Refusal::PartOfGroup(_)
        | Refusal::SharedKey
        | Refusal::NotResumable(..)
        | Refusal::ResumedByCampaign(..)
        | Refusal::NoCheckpoints(_)
        | Refusal::NameInUse { .. } => FaultKind::Conflict,
        Refusal::KeyInUse(_) | Refusal::TooManyNodes(_) | Refusal::UnknownCredential(_) => {
            FaultKind::Conflict
        }
        Refusal::StorageFull(_) | Refusal::DiskFull => FaultKind::NoSpace,
        Refusal::IdInUse(_) | Refusal::Mismatch { .. } => FaultKind::Malformed,
    };
    Fault::new(kind, refusal)
}

/// Database trouble is always worth a retry.
pub fn store_fault(error: umbel_store::Error) -> Fault {
    Fault::unavailable(format!("the server cannot use its database: {error}"))
}

/// So is trouble with the disk or the bucket.
pub fn files_fault(error: umbel_store::Error) -> Fault {
    Fault::unavailable(format!("the server cannot use its files: {error}"))
}
