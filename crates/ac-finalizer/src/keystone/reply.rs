//! Reads Keystone's replies. Its messages can quote a request or a whole token, so each is redacted here.

use handover_common::{
    conditions::{Because, Finding},
    truncate,
};
use handover_runtime::whole_second;
use jiff::{Timestamp, civil::DateTime, tz::Offset};
use reqwest::StatusCode;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{error::Result, session::Issued};
use crate::api::IssuerReason;

const LONGEST_MESSAGE: usize = 400;

/// Tokens and generated secrets are longer than this, and IDs are no longer.
const LONGEST_PLAIN_WORD: usize = 64;

pub struct Reply {
    pub status: StatusCode,
    pub token: Option<SecretString>,
    /// The first factor was accepted, and the user's rules ask for another.
    pub has_receipt: bool,
    pub body: Vec<u8>,
}

#[derive(Deserialize)]
pub struct Token {
    pub user: Identified,
    pub project: Option<Identified>,
    pub issued_at: String,
}

#[derive(Deserialize)]
pub struct Identified {
    pub id: String,
}

#[derive(Deserialize)]
pub struct Described {
    pub id: String,
    pub name: String,
    description: Option<String>,
    expires_at: Option<String>,
}

impl Described {
    pub fn into_issued(self) -> Result<Issued, Finding<IssuerReason>> {
        let expires_at = self.expires_at.as_deref().map_or(Ok(Timestamp::MAX), parse_time)?;
        Ok(Issued { id: self.id, name: self.name, description: self.description.unwrap_or_default(), expires_at })
    }
}

impl Reply {
    pub fn field<T: DeserializeOwned>(&self, name: &str) -> Result<T, Finding<IssuerReason>> {
        let mut body: Value = serde_json::from_slice(&self.body).map_err(|_| unintelligible())?;
        serde_json::from_value(body.get_mut(name).ok_or_else(unintelligible)?.take()).map_err(|_| unintelligible())
    }

    /// The message of an error in Keystone's own format. Whatever else answers is never quoted.
    pub fn message(&self) -> Option<String> {
        self.field::<Value>("error").ok()?["message"].as_str().map(str::to_owned)
    }

    /// A proxy's 404 says nothing about a credential.
    pub fn is_absence(&self) -> bool {
        self.status == StatusCode::NOT_FOUND && self.message().is_some()
    }

    /// A dead token is also a 404, but one that does not name the credential.
    pub fn is_absence_of(&self, id: &str) -> bool {
        self.is_absence() && self.message().is_some_and(|message| says(&message, Statement::AbsenceOf(id)))
    }

    pub fn refusal(&self, action: &str, secrets: &[&SecretString]) -> Finding<IssuerReason> {
        let status = self.status;
        if self.has_receipt {
            return IssuerReason::MultiFactorRequired.because(format!(
                "cannot {action}: Keystone asks this user for a second factor. Use a user without that rule, or an \
                 unrestricted application credential that the rule allows"
            ));
        }
        let Some(message) = self.message() else {
            let (reason, why) = match status.as_u16() {
                408 | 429 | 500.. => {
                    (IssuerReason::KeystoneUnavailable, "Keystone is down or busy: the server in front of it")
                }
                401 | 403 | 407 => (IssuerReason::KeystoneError, "a proxy or firewall in front of Keystone"),
                300..=399 => (IssuerReason::KeystoneError, "redirects are not followed, so check auth_url: the server"),
                _ => (IssuerReason::KeystoneError, "check auth_url: a server that is not Keystone"),
            };
            return reason.because(format!("cannot {action}: {why} answered {status}"));
        };
        let reason = match self.status {
            StatusCode::UNAUTHORIZED => IssuerReason::LoginRefused,
            StatusCode::FORBIDDEN if says(&message, Statement::LimitReached) => IssuerReason::LimitReached,
            StatusCode::FORBIDDEN => IssuerReason::Forbidden,
            StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND => IssuerReason::RequestRejected,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => IssuerReason::KeystoneUnavailable,
            _ => IssuerReason::KeystoneError,
        };
        reason.because(format!("cannot {action}: Keystone answered {}: {}", self.status, redact(&message, secrets)))
    }
}

/// What Keystone tells only in words, under a status code that has other meanings too.
enum Statement<'a> {
    /// The user has as many credentials as `user_limit` allows.
    LimitReached,
    /// There is no credential with this ID.
    AbsenceOf(&'a str),
}

/// The one place where Keystone's words are read. Other words mean a plain refusal, which justifies nothing.
fn says(message: &str, statement: Statement) -> bool {
    match statement {
        Statement::LimitReached => message.contains("maximum of"),
        Statement::AbsenceOf(id) => !id.is_empty() && message.contains(id),
    }
}

pub fn unintelligible() -> Finding<IssuerReason> {
    IssuerReason::KeystoneError.because("the answer is not what Keystone's v3 API sends; check auth_url")
}

/// Tokens have a zone. Credentials are in UTC without saying so.
pub fn parse_time(text: &str) -> Result<Timestamp, Finding<IssuerReason>> {
    let zoneless = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    text.parse().ok().or_else(zoneless).map(whole_second).ok_or_else(unintelligible)
}

/// Takes out the secrets that we know, and any word that is long enough to be one that we do not.
fn redact(message: &str, secrets: &[&SecretString]) -> String {
    const REDACTED: &str = "[redacted]";
    let known = secrets.iter().fold(message.to_owned(), |text, secret| text.replace(secret.expose_secret(), REDACTED));
    // A quoted request has its secret escaped, and so unlike the one that we know.
    let unquoted = known.split_once('{').map_or(known.clone(), |(before, _)| format!("{before}{REDACTED}"));
    let in_word = |c: char| c.is_ascii_alphanumeric() || "-_=%".contains(c);
    let pieces = unquoted.split_inclusive(|c| !in_word(c)).flat_map(|piece| {
        let (word, separator) = piece.split_at(piece.trim_end_matches(|c| !in_word(c)).len());
        [if word.len() > LONGEST_PLAIN_WORD { REDACTED } else { word }, separator]
    });
    truncate(&pieces.collect::<String>().replace(char::is_control, " "), LONGEST_MESSAGE).to_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(status: u16, body: &Value) -> Finding<IssuerReason> {
        let reply = Reply {
            status: status.try_into().unwrap(),
            token: None,
            has_receipt: false,
            body: body.to_string().into(),
        };
        reply.refusal("try", &[&"hunter2".into()])
    }

    #[test]
    fn secrets_and_tokens_are_redacted_and_ids_are_not() {
        let id = "0123456789abcdef0123456789abcdef";
        let message = format!("No token gAAAAA{}: hunter2 of {id}. Got {{'password': 'a\\\\b'}}", "x-_".repeat(50));
        let error = refusal(404, &json!({"error": {"message": message}})).to_string();
        assert!(error.ends_with(&format!("No token [redacted]: [redacted] of {id}. Got [redacted]")), "{error}");
    }

    #[test]
    fn each_refusal_has_its_reason() {
        let reason = |status, message| refusal(status, &json!({"error": {"message": message}})).reason;
        assert_eq!(reason(401, ""), IssuerReason::LoginRefused);
        assert_eq!(reason(403, "maximum of 2 already exceeded"), IssuerReason::LimitReached);
        assert_eq!(reason(403, ""), IssuerReason::Forbidden);
        assert_eq!(reason(400, ""), IssuerReason::RequestRejected);
        assert_eq!(reason(500, ""), IssuerReason::KeystoneError);
        for status in [429, 500, 502, 503, 504] {
            let of_proxy = refusal(status, &json!("no server is available"));
            assert!(of_proxy.reason == IssuerReason::KeystoneUnavailable && !of_proxy.to_string().contains("auth_url"));
        }
        let foreign = refusal(404, &json!("a private page"));
        assert!(foreign.reason == IssuerReason::KeystoneError && !foreign.to_string().contains("private"));
    }

    #[test]
    fn unknown_words_show_neither_a_limit_nor_that_a_credential_is_gone() {
        assert!(says("Could not find Application Credential: 1d2e.", Statement::AbsenceOf("1d2e")));
        assert!(says(
            "Unable to create additional credentials, maximum of 2 already exceeded",
            Statement::LimitReached
        ));
        for message in ["", "Could not recognize Fernet token", "Quota dépassé"] {
            let statements = [Statement::AbsenceOf("1d2e"), Statement::AbsenceOf(""), Statement::LimitReached];
            assert!(!statements.into_iter().any(|statement| says(message, statement)), "{message}");
        }
    }

    #[test]
    fn a_time_without_a_zone_is_utc() {
        for text in ["2035-01-01T12:00:00.000000", "2035-01-01T12:00:00.900000Z", "2035-01-01T14:00:00+02:00"] {
            assert_eq!(parse_time(text).unwrap().to_string(), "2035-01-01T12:00:00Z");
        }
    }
}
