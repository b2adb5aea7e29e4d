//! What we conclude about certificate material.

use jiff::Timestamp;
use serde::Serialize;

/// Why no pod may be rolled onto a source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Cause {
    /// The certificate is missing, or is not a PEM certificate.
    BadCertificate,
    /// The private key is missing, or is not a PEM key.
    BadKey,
    /// The private key needs a passphrase.
    EncryptedKey,
    /// The private key does not belong to the first certificate of the chain.
    KeyMismatch,
    /// The certificate has expired.
    Expired,
    /// It is the temporary certificate that cert-manager stores until the real one is issued.
    Temporary,
}

/// One of the three verdicts, or a reason to wait. No text in it quotes the material.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    /// Roll.
    Good,
    /// Roll, with this warning.
    CannotTell(String),
    /// Roll once this time has come.
    NotYetValid(Timestamp),
    /// Do not roll.
    Rejected(Cause, String),
}
