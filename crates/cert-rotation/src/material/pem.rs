//! Finds PEM blocks as leniently as Go and OpenSSL together do, and no more so.
//!
//! PEM crates each refuse something that one of the two loads, or load something that both refuse.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::RequireCanonical),
);

/// One whole block.
pub struct Block<'a> {
    pub label: &'a [u8],
    pub der: Vec<u8>,
    /// It has OpenSSL's old `Proc-Type: 4,ENCRYPTED` header.
    pub encrypted: bool,
}

impl Block<'_> {
    pub fn is_certificate(&self) -> bool {
        matches!(self.label, b"CERTIFICATE" | b"X509 CERTIFICATE" | b"TRUSTED CERTIFICATE")
    }

    pub fn is_private_key(&self) -> bool {
        self.label == b"PRIVATE KEY" || self.label.ends_with(b" PRIVATE KEY")
    }

    pub fn is_revocation_list(&self) -> bool {
        self.label == b"X509 CRL"
    }
}

/// What a value contains.
#[derive(Default)]
pub struct Pem<'a> {
    pub blocks: Vec<Block<'a>>,
    /// Some block begins and is not whole.
    pub damaged: bool,
}

/// Text around blocks is skipped, and so is a damaged block.
pub fn parse(value: &[u8]) -> Pem<'_> {
    let mut pem = Pem::default();
    let mut open: Option<Block<'_>> = None;
    for line in value.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end) {
        let line = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line);
        if let Some(label) = boundary(line, b"-----BEGIN ") {
            pem.damaged |= open.replace(Block { label, der: Vec::new(), encrypted: false }).is_some();
        } else if line.starts_with(b"-----END ") {
            let Some(block) = open.take() else { continue };
            match BASE64.decode(&block.der) {
                Ok(der) if boundary(line, b"-----END ") == Some(block.label) => pem.blocks.push(Block { der, ..block }),
                _ => pem.damaged = true,
            }
        } else if let Some(block) = &mut open {
            if block.der.is_empty() && line.contains(&b':') {
                block.encrypted |= line.starts_with(b"Proc-Type:") && line.ends_with(b"ENCRYPTED");
            } else {
                block.der.extend(line.iter().filter(|byte| !byte.is_ascii_whitespace()));
            }
        }
    }
    pem.damaged |= open.is_some();
    pem
}

fn boundary<'a>(line: &'a [u8], opening: &[u8]) -> Option<&'a [u8]> {
    line.strip_prefix(opening)?.strip_suffix(b"-----")
}

/// Why a value without a usable block has none, in words that quote nothing of it.
pub fn diagnose(value: &[u8]) -> &'static str {
    let begins = |text: &[u8]| text.trim_ascii_start().starts_with(b"-----BEGIN ");
    match value.trim_ascii() {
        [] => "it is empty",
        [0x30, 0x80..=0x84, ..] | [0x30, _, 0x02, ..] => "it looks like raw DER; convert it to PEM",
        text if text.starts_with(b"LS0tLS1CRUdJTi") => "it is base64-encoded twice",
        _ if parse(value).damaged => "a PEM block is damaged, cut short or joined to the next without a newline",
        _ if !parse(value).blocks.is_empty() => "its PEM blocks are of other kinds",
        _ if value.split(|byte| *byte == b'\n').any(begins) => "its PEM is indented, or its line breaks are lost",
        _ => "it is not PEM",
    }
}
