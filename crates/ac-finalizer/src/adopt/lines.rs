//! Edits a user's file line by line, and leaves every other byte as it was.

use handover_runtime::text;

pub fn contains(bytes: &[u8], part: &str) -> bool {
    !part.is_empty() && widen(bytes).contains(part)
}

/// One character for each byte, so that text in any encoding that extends ASCII comes back as it was.
pub fn widen(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

pub fn narrow(text: &str) -> Vec<u8> {
    text.chars().filter_map(|c| u8::try_from(c).ok()).collect()
}

/// A file's lines, and how to put them together again as it was saved.
pub struct Lines {
    pub lines: Vec<String>,
    ending: &'static str,
}

impl Lines {
    pub fn new(text: &str) -> Self {
        let ending = ["\r\n", "\n", "\r"].into_iter().find(|ending| text.contains(ending)).unwrap_or("\n");
        let text = if ending == "\r" { text.replace('\r', "\n") } else { text.to_owned() };
        Self { lines: text.lines().map(str::to_owned).collect(), ending }
    }

    pub fn join(&self, lines: impl IntoIterator<Item = String>) -> String {
        lines.into_iter().fold(String::new(), |text, line| text + &line + self.ending)
    }
}

pub fn indent(line: &str) -> &str {
    &line[..line.len() - line.trim_ascii_start().len()]
}

/// Splits a value from the comment after it, which keeps the blanks before it.
pub fn split_comment<'a>(value: &'a str, starts: &[char]) -> (&'a str, &'a str) {
    let (mut quote, mut last) = (None, ' ');
    for (at, c) in value.char_indices() {
        match quote {
            Some(open) if c == open && (last != '\\' || open == '\'') => quote = None,
            None if "\"'".contains(c) && " \t=[{,".contains(last) => quote = Some(c),
            None if starts.contains(&c) && last.is_ascii_whitespace() => {
                return value.split_at(value[..at].trim_ascii_end().len());
            }
            _ => {}
        }
        last = if last == '\\' && c == '\\' { '/' } else { c };
    }
    (value, "")
}

/// What is left of a line whose setting is taken out.
pub fn remains(line: &str, comment: &str) -> Option<String> {
    (!comment.is_empty()).then(|| format!("{}{}", indent(line), comment.trim_ascii_start()))
}

/// Splits off the bytes with which a UTF-8 file begins and that decode to no text, so that they can be put back.
pub fn split_preamble(file: &[u8]) -> (&[u8], &[u8]) {
    let is_no_text = |(start, _): &(&[u8], &[u8])| text::decode(start).as_deref() == Ok("");
    file.split_at_checked(3).filter(is_no_text).unwrap_or((&[], file))
}
