//! JSON Web Tokens, signed with a key that the caller keeps.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use serde_json::Value;

/// The compact form. `sign` must use the algorithm that `header` names.
pub fn encode<S: AsRef<[u8]>, E>(
    header: &Value,
    claims: &Value,
    sign: impl FnOnce(&[u8]) -> Result<S, E>,
) -> Result<String, E> {
    let signed = [header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
    Ok(format!("{signed}.{}", BASE64.encode(sign(signed.as_bytes())?)))
}
