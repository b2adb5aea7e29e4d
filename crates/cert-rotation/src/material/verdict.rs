//! What we conclude about certificate material.

use jiff::Timestamp;
use serde::Serialize;

/// Why no pod may be rolled onto a source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Cause {
    /// There is no certificate where one belongs.
    BadCertificate,
    /// There is no private key where one belongs.
    BadKey,
    /// The private key needs a passphrase.
    EncryptedKey,
    /// The private key is not the first certificate's.
    KeyMismatch,
    /// The certificate has expired.
    Expired,
    /// It is cert-manager's stand-in for a certificate that is yet to be issued.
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
