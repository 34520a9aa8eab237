//! How replicas come to trust each other: through the database, and nothing else.
//!
//! Each process makes up a certificate and a secret. The owner puts both into its lease. A follower
//! trusts that certificate alone, and shows the secret with each call that it passes on.

use std::net::SocketAddr;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use http::{HeaderMap, HeaderValue};
use serde::{Deserialize, Serialize};
use umbel_net::{ClientTls, ServerTls};
use umbel_wire::{Fault, FaultKind};

/// The name in every replica's certificate.
pub(crate) const TLS_NAME: &str = "replica";

const SECRET: &str = "umbel-replica-secret";
const CALLER: &str = "umbel-replica-caller";
const LISTENER: &str = "umbel-replica-listener";

/// Replicas of other releases read this too, so a field can only be added, with a default.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub address: String,
    pub fingerprint: String,
    /// DER, in hex.
    certificate: String,
    secret: String,
}

/// Who made a call, and on which listener.
#[derive(Clone)]
pub(crate) struct CallOrigin {
    pub caller: SocketAddr,
    pub listener: String,
}

impl Contact {
    pub fn generate(address: &str, fingerprint: &str) -> (Self, ServerTls) {
        let made = rcgen::generate_simple_self_signed([TLS_NAME.to_owned()]).expect("a valid name");
        let certificate = made.cert.der().to_vec();
        let contact = Self {
            address: address.to_owned(),
            fingerprint: fingerprint.to_owned(),
            certificate: hex::encode(&certificate),
            secret: hex::encode(rand::random::<[u8; 32]>()),
        };
        let tls = ServerTls::fixed(certificate, made.signing_key.serialize_der());
        (contact, tls.expect("the key is the certificate's"))
    }

    pub fn tls(&self) -> Option<ClientTls> {
        ClientTls::pinning(hex::decode(&self.certificate).ok()?).ok()
    }

    /// Replaces whatever the caller itself has put into these headers.
    pub fn introduce(&self, origin: &CallOrigin, headers: &mut HeaderMap) {
        let caller = origin.caller.to_string();
        for (name, text) in
            [(SECRET, &self.secret), (CALLER, &caller), (LISTENER, &origin.listener)]
        {
            headers.insert(name, text.parse().unwrap_or(HeaderValue::from_static("")));
        }
    }

    pub fn admit(&self, headers: &HeaderMap) -> Result<CallOrigin, Fault> {
        let header = |name| headers.get(name)?.to_str().ok();
        let origin = || {
            verify_slices_are_equal(header(SECRET)?.as_bytes(), self.secret.as_bytes()).ok()?;
            Some(CallOrigin {
                caller: header(CALLER)?.parse().ok()?,
                listener: header(LISTENER)?.into(),
            })
        };
        let refusal = "this port is for the other replicas alone";
        origin().ok_or_else(|| Fault::new(FaultKind::Unauthenticated, refusal))
    }
}
