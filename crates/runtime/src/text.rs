//! The one decoder for files that people type.

use std::borrow::Cow;

/// The bytes are not text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("it is neither UTF-8 nor UTF-16 with a byte order mark")]
pub struct NotText;

/// UTF-8, or the UTF-16 that PowerShell writes. A byte order mark is dropped.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed { Err(NotText) } else { Ok(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_encodings_give_one_text_and_nothing_is_replaced() {
        let units = || "\u{feff}é\r\n".encode_utf16();
        let (little, big) =
            (units().flat_map(u16::to_le_bytes).collect(), units().flat_map(u16::to_be_bytes).collect());
        for bytes in [Vec::from("é\r\n"), Vec::from("\u{feff}é\r\n"), little, big] {
            assert_eq!(decode(&bytes).as_deref(), Ok("é\r\n"));
        }
        assert_eq!((decode(b"caf\xe9"), decode(b"\xff\xfea")), (Err(NotText), Err(NotText)));
    }
}
