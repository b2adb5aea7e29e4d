//! Hashes, finalizers, conditions and durations. It knows no controller's types, and starts nothing.

pub mod conditions;
pub mod duration;
pub mod finalizer;
pub mod hash;

/// Cuts `text` to at most `limit` bytes, on a character boundary.
pub fn truncate(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

/// Other people's text with its control characters escaped, so that it cannot forge a line or steer a terminal.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        // Beside the control characters: Unicode's line and paragraph separators, and its overrides of direction.
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}
