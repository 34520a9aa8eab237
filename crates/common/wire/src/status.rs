//! Errors that callers see, and the one table that turns them into status codes.
//!
//! Status codes steer Flower's clients: 401 ends a client, 403 means "this run is over", only 503
//! is retried, and nearly anything else ends a SuperNode with exit status 0.

use std::fmt::Display;

use http::StatusCode;
use tonic::Code;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum FaultKind {
    Malformed,
    TooLarge,
    /// The server keeps all the objects that it may.
    NoSpace,
    /// The signature, key or token is missing, wrong or unknown.
    Unauthenticated,
    /// The caller is known, and the thing is not theirs.
    Forbidden,
    /// The run, or the caller's part in it, has ended.
    RunOver,
    UnknownRun,
    UnknownNode,
    UnknownFederation,
    UnknownCampaign,
    /// The app bundle or its run config cannot be run.
    BadApp,
    AlreadyFinished,
    /// Well-formed, but at odds with the present state.
    Conflict,
    Unsupported,
    /// Overload, recovery or database trouble: the same call can succeed later.
    Unavailable,
}

/// Who hears the answer, as far as that changes which code makes them do the right thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    Node,
    /// A ServerApp that sends its token with every call. It takes 401 for a stop, and dies without
    /// cleaning up on 403.
    AppWithToken,
    /// An older ServerApp, which takes 403 for a stop.
    AppWithoutToken,
    Operator,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StatusCodes {
    pub grpc: Code,
    pub http: StatusCode,
    /// The number in Flower's error catalogue, where it has one.
    pub flower: Option<u32>,
}

impl Fault {
    pub fn new(kind: FaultKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn malformed(message: impl Display) -> Self {
        Self::new(FaultKind::Malformed, message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(FaultKind::Unavailable, message)
    }

    pub fn grpc_status(&self, audience: Audience) -> tonic::Status {
        // Clients drop trailers above 8 kB, and percent-encoding can triple the text.
        let message = &self.message[..self.message.floor_char_boundary(2000)];
        tonic::Status::new(self.status(audience).grpc, message)
    }

    pub fn status(&self, audience: Audience) -> StatusCodes {
        use FaultKind::*;
        use StatusCode as Http;
        let (grpc, http, flower) = match (self.kind, audience) {
            (Malformed, _) => (Code::InvalidArgument, Http::BAD_REQUEST, Some(1003)),
            // On 413 and RESOURCE_EXHAUSTED a ServerApp carries on as if it had sent nothing.
            (TooLarge | NoSpace, Audience::AppWithToken | Audience::AppWithoutToken) => {
                (Code::InvalidArgument, Http::BAD_REQUEST, None)
            }
            // The one refusal on which an older SuperNode drops its reply and does not exit.
            (NoSpace, Audience::Node) => (Code::PermissionDenied, Http::FORBIDDEN, None),
            (TooLarge | NoSpace, _) => (Code::ResourceExhausted, Http::PAYLOAD_TOO_LARGE, None),
            (Unauthenticated | RunOver, Audience::AppWithToken) => {
                (Code::Unauthenticated, Http::UNAUTHORIZED, Some(1008))
            }
            (Unauthenticated, _) => (Code::Unauthenticated, Http::UNAUTHORIZED, None),
            (RunOver, _) => (Code::PermissionDenied, Http::FORBIDDEN, Some(2007)),
            (Forbidden, _) => (Code::PermissionDenied, Http::FORBIDDEN, None),
            (UnknownRun, _) => (Code::NotFound, Http::NOT_FOUND, Some(16)),
            (UnknownNode, _) => (Code::NotFound, Http::NOT_FOUND, Some(24)),
            (UnknownFederation, _) => (Code::NotFound, Http::NOT_FOUND, Some(2)),
            (UnknownCampaign, _) => (Code::NotFound, Http::NOT_FOUND, None),
            (BadApp, _) => (Code::FailedPrecondition, Http::PRECONDITION_FAILED, Some(15)),
            (AlreadyFinished, _) => (Code::FailedPrecondition, Http::PRECONDITION_FAILED, Some(18)),
            (Conflict, _) => (Code::FailedPrecondition, Http::PRECONDITION_FAILED, None),
            (Unsupported, _) => (Code::Unimplemented, Http::NOT_IMPLEMENTED, Some(1)),
            (Unavailable, _) => (Code::Unavailable, Http::SERVICE_UNAVAILABLE, None),
        };
        StatusCodes { grpc, http, flower }
    }
}

/// For tonic's generated servers. The fault stays the status's source, so that it can be logged.
impl From<Fault> for tonic::Status {
    fn from(fault: Fault) -> Self {
        let mut status = fault.grpc_status(Audience::Operator);
        status.set_source(std::sync::Arc::new(fault));
        status
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_reaches_each_caller_in_the_code_it_understands() {
        let over = Fault::new(FaultKind::RunOver, "stopped");
        assert_eq!(over.status(Audience::Node).http, 403);
        assert_eq!(over.status(Audience::AppWithToken).http, 401);
        assert_eq!(over.status(Audience::AppWithoutToken).grpc, Code::PermissionDenied);
    }

    #[test]
    fn a_server_app_cannot_mistake_a_refused_push_for_an_empty_one() {
        let large = Fault::new(FaultKind::TooLarge, "too large");
        assert_eq!(large.status(Audience::AppWithToken).http, 400);
        assert_eq!(large.status(Audience::AppWithoutToken).grpc, Code::InvalidArgument);
    }
}
