//! Names that come from other people's fields.

use handover_common::{one_line, truncate};

const LONGEST: usize = 253;

/// Whether a Secret, a namespace or a definition could have this name. Only such a name may go into a URL.
pub fn is_valid(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_label = |label: &str| {
        label.starts_with(is_plain) && label.ends_with(is_plain) && label.chars().all(|c| is_plain(c) || c == '-')
    };
    name.len() <= LONGEST && name.split('.').all(is_label)
}

/// The name, fit for one line of a status. What was no valid name is none afterwards.
pub fn printable(name: &str) -> String {
    let line = one_line(truncate(name, LONGEST + 4));
    if line.len() > LONGEST { format!("{}...", truncate(&line, LONGEST - 3)) } else { line }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_name_stays_bad_short_and_on_one_line() {
        for name in ["a\nb", "../x", "a?b", "A", "a..b", "-a", "", &"a".repeat(254), &"\x1b".repeat(9999)] {
            let shown = printable(name);
            assert!(!is_valid(name) && !is_valid(&shown), "{shown}");
            assert!(shown.len() <= LONGEST && !shown.contains(char::is_control), "{shown}");
        }
        for name in ["ac-heat.1", &"a".repeat(253)] {
            assert!(is_valid(name) && printable(name) == name);
        }
    }
}
