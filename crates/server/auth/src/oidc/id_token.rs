//! Checks that an ID token is from the provider, for Umbel and for now.

use jsonwebtoken::{
    Algorithm::{self, *},
    DecodingKey, Validation,
    errors::ErrorKind,
    jwk::{Jwk, PublicKeyUse},
};
use serde::Deserialize;
use serde_json::{Map, Value};
use umbel_run_state::Time;

use crate::oidc::LoginError;

/// No HMAC: whoever can check such a token can also make one.
const ALGORITHMS: [Algorithm; 9] = [RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384, EdDSA];
/// Its tokens name it with or without the scheme.
const GOOGLE: &str = "https://accounts.google.com";
const CLOCK_SKEW_SECONDS: f64 = 60.0;

pub(crate) type TokenClaims = Map<String, Value>;

/// Its keys are parsed one by one, so that one of an unknown type does not spoil the rest.
#[derive(Deserialize)]
pub(crate) struct KeySet {
    keys: Vec<Value>,
}

impl KeySet {
    fn signing_keys(&self, id: Option<&str>) -> impl Iterator<Item = DecodingKey> {
        (self.keys.iter().filter_map(|key| Jwk::deserialize(key).ok()))
            .filter(|key| key.common.public_key_use != Some(PublicKeyUse::Encryption))
            .filter(move |key| id.is_none() || key.common.key_id.as_deref() == id)
            .filter_map(|key| DecodingKey::from_jwk(&key).ok())
    }
}

pub(crate) struct Expected<'a> {
    pub issuer: &'a str,
    pub client_id: &'a str,
    pub now: Time,
}

pub(crate) fn validate(
    token: &str,
    keys: &KeySet,
    expected: &Expected,
) -> Result<TokenClaims, LoginError> {
    signed_claims(token, keys, expected)
        .and_then(|claims| check_use(&claims, expected).map(|()| claims))
        .map_err(LoginError::InvalidToken)
}

fn signed_claims(token: &str, keys: &KeySet, expected: &Expected) -> Result<TokenClaims, String> {
    let header = jsonwebtoken::decode_header(token)
        .map_err(|error| format!("it is not a signed JWT: {error}"))?;
    if !ALGORITHMS.contains(&header.alg) {
        return Err(format!("it is signed with {:?}, not one of {ALGORITHMS:?}", header.alg));
    }
    let mut validation = Validation::new(header.alg);
    validation.set_required_spec_claims(&["iss", "aud", "sub"]);
    match expected.issuer {
        GOOGLE => validation.set_issuer(&[GOOGLE, GOOGLE.trim_start_matches("https://")]),
        issuer => validation.set_issuer(&[issuer]),
    }
    validation.set_audience(&[expected.client_id]);
    // The library would read the clock itself.
    validation.validate_exp = false;

    let candidates = keys.signing_keys(header.kid.as_deref());
    for key in candidates.filter(|key| key.family() == header.alg.family()) {
        let error = match jsonwebtoken::decode(token, &key, &validation) {
            Ok(data) => return Ok(data.claims),
            Err(error) => error,
        };
        return Err(match error.kind() {
            ErrorKind::InvalidSignature => continue,
            ErrorKind::InvalidIssuer => format!("its issuer is not {}", expected.issuer),
            ErrorKind::InvalidAudience => format!("its audience is not {}", expected.client_id),
            _ => error.to_string(),
        });
    }
    Err("none of the provider's keys has signed it".to_owned())
}

fn check_use(claims: &TokenClaims, expected: &Expected) -> Result<(), String> {
    if claims.get("azp").is_some_and(|party| party != expected.client_id) {
        return Err(format!("it was issued to another client than {}", expected.client_id));
    }
    let now = expected.now.seconds();
    let time = |name| claims.get(name).and_then(Value::as_f64);
    let expiry = time("exp").ok_or("it has no expiry")?;
    if expiry <= now - CLOCK_SKEW_SECONDS {
        return Err("it has expired; compare the provider's clock with the server's".to_owned());
    }
    if time("nbf").is_some_and(|start| start > now + CLOCK_SKEW_SECONDS) {
        return Err("it is not valid yet; compare the provider's clock with the server's".into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
    use jsonwebtoken::{EncodingKey, Header};
    use serde_json::json;

    use super::*;

    const NOW: u32 = 1_000_000;
    const ISSUER: &str = "https://id.example.org";

    fn new_key() -> EncodingKey {
        let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        EncodingKey::from_ec_der(pair.to_pkcs8v1().unwrap().as_ref())
    }

    fn public(key: &EncodingKey, id: &str) -> Value {
        let mut jwk = json!(Jwk::from_encoding_key(key, ES256).unwrap());
        jwk["kid"] = id.into();
        jwk
    }

    /// Valid claims, but for `changes`, where null takes one out.
    fn claims(changes: Value) -> TokenClaims {
        let valid = json!({"iss": ISSUER, "aud": "umbel", "sub": "7", "exp": NOW + 1});
        let mut claims = valid.as_object().unwrap().clone();
        claims.extend(changes.as_object().unwrap().clone());
        claims.retain(|_, value| !value.is_null());
        claims
    }

    fn sign(key: &EncodingKey, id: Option<&str>, changes: Value) -> String {
        let mut header = Header::new(ES256);
        header.kid = id.map(str::to_owned);
        jsonwebtoken::encode(&header, &claims(changes), key).unwrap()
    }

    fn check(token: &str, keys: &[Value]) -> Result<TokenClaims, LoginError> {
        let now = Time::from_seconds(NOW.into());
        let expected = Expected { issuer: ISSUER, client_id: "umbel", now };
        validate(token, &KeySet { keys: keys.to_vec() }, &expected)
    }

    #[track_caller]
    fn assert_refused(token: &str, keys: &[Value], cause: &str) {
        let error = check(token, keys).expect_err(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }

    #[test]
    fn the_right_key_is_found_among_others() {
        let key = new_key();
        let keys = [json!({"kty": "novel"}), public(&new_key(), "old"), public(&key, "new")];
        for id in [Some("new"), None] {
            assert_eq!(check(&sign(&key, id, json!({})), &keys), Ok(claims(json!({}))));
        }
    }

    #[test]
    fn further_audiences_and_a_little_skew_are_accepted() {
        let key = new_key();
        let changes =
            json!({"aud": ["api", "umbel"], "azp": "umbel", "exp": NOW - 59, "nbf": NOW + 60});
        let token = sign(&key, None, changes.clone());
        assert_eq!(check(&token, &[public(&key, "k")]), Ok(claims(changes)));
    }

    #[test]
    fn only_google_may_leave_the_scheme_out_of_its_name() {
        let key = new_key();
        let keys = KeySet { keys: vec![public(&key, "k")] };
        let accepts = |issuer, named: &str| {
            let now = Time::from_seconds(NOW.into());
            let token = sign(&key, None, json!({"iss": named}));
            validate(&token, &keys, &Expected { issuer, client_id: "umbel", now }).is_ok()
        };
        assert!(accepts(GOOGLE, GOOGLE) && accepts(GOOGLE, "accounts.google.com"));
        assert!(!accepts(ISSUER, "id.example.org") && !accepts(ISSUER, "accounts.google.com"));
    }

    #[test]
    fn wrong_or_missing_claims_are_refused() {
        let key = new_key();
        for (changes, cause) in [
            (json!({"iss": "https://id.example.org/"}), "its issuer is not"),
            (json!({"iss": null}), "claim: iss"),
            (json!({"aud": "other"}), "its audience is not"),
            (json!({"aud": []}), "its audience is not"),
            (json!({"aud": null}), "claim: aud"),
            (json!({"aud": ["umbel", "other"], "azp": "other"}), "another client"),
            (json!({"sub": null}), "claim: sub"),
            (json!({"exp": NOW - 60}), "expired"),
            (json!({"exp": null}), "no expiry"),
            (json!({"nbf": NOW + 61}), "not valid yet"),
        ] {
            assert_refused(&sign(&key, None, changes), &[public(&key, "k")], cause);
        }
    }

    #[test]
    fn only_a_signature_by_a_published_signing_key_counts() {
        let key = new_key();
        let mut keys = [public(&key, "k")];
        let token = sign(&key, Some("k"), json!({}));
        let other = sign(&new_key(), Some("k"), json!({"sub": "8"}));
        let altered =
            format!("{}.{}", other.rsplit_once('.').unwrap().0, token.rsplit_once('.').unwrap().1);
        for wrong in [other, altered, sign(&key, Some("unknown"), json!({}))] {
            assert_refused(&wrong, &keys, "none of the provider's keys");
        }
        keys[0]["use"] = "enc".into();
        assert_refused(&token, &keys, "none of the provider's keys");
    }

    #[test]
    fn shared_secrets_and_unsigned_tokens_are_refused() {
        let secret = EncodingKey::from_secret(&[7; 32]).unwrap();
        let keys = [json!(Jwk::from_encoding_key(&secret, HS256).unwrap())];
        let token = jsonwebtoken::encode(&Header::new(HS256), &claims(json!({})), &secret).unwrap();
        assert_refused(&token, &keys, "signed with HS256");

        // The header is {"alg":"none"}.
        let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", token.split('.').nth(1).unwrap());
        for wrong in [&unsigned, "", "a.b.c"] {
            assert_refused(wrong, &keys, "not a signed JWT");
        }
    }
}
