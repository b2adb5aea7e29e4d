//! PEM, as people paste it: indented, or on one line, which a parser that goes by lines refuses.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use handover_runtime::text;

/// PEM text without a usable block. It never quotes the text, which may be a private key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("expected a PEM block \"BEGIN {0}\" with valid base64")]
pub struct InvalidPem(&'static str);

/// The text of a PEM file that someone has typed. What stands between its blocks may be in any encoding, as the
/// comments in a CA bundle are. Material that a pod gets is judged raw, and does not go through this.
pub fn typed(file: &[u8]) -> Cow<'_, str> {
    text::decode(file).unwrap_or_else(|_| String::from_utf8_lossy(file))
}

/// The content of each block with this label, of which there must be one at least.
pub fn blocks(text: &[u8], label: &'static str) -> Result<Vec<Vec<u8>>, InvalidPem> {
    let (begin, end) = (format!("-----BEGIN {label}-----"), format!("-----END {label}-----"));
    let decode = |block: &str| STANDARD.decode(block.split_once(&end)?.0.split_whitespace().collect::<String>()).ok();
    let found: Option<Vec<_>> = String::from_utf8_lossy(text).split(&begin).skip(1).map(decode).collect();
    found.filter(|found| !found.is_empty()).ok_or(InvalidPem(label))
}

/// The content of the only block with this label.
pub fn block(text: &[u8], label: &'static str) -> Result<Vec<u8>, InvalidPem> {
    <[_; 1]>::try_from(blocks(text, label)?).map(|[block]| block).map_err(|_| InvalidPem(label))
}

/// One block.
pub fn encode(label: &str, content: &[u8]) -> String {
    let body = String::from_iter(content.chunks(48).map(|line| STANDARD.encode(line) + "\n"));
    format!("-----BEGIN {label}-----\n{body}-----END {label}-----\n")
}
