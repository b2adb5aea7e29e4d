//! Compares the output that a page shows with the real one.

use anyhow::{Result, ensure};
use regex_lite::Regex;

/// Checks that the lines of `shown` are in `real`, in order. Spacing does not count. A word with a digit, such as an
/// age, a date or a hash, matches any word, and `…` matches anything.
pub fn ensure_shown(shown: &str, real: &str) -> Result<()> {
    let words = Vec::from_iter(real.split_whitespace()).join(" ");
    let mut rest = words.as_str();
    for line in shown.lines().filter(|line| !line.trim().is_empty()) {
        let pattern = Vec::from_iter(line.split('…').map(pattern)).join(".*?");
        let found = Regex::new(&pattern)?.find(rest);
        ensure!(found.is_some(), "the page shows\n{line}\nand the real output is\n{real}");
        rest = &rest[found.map_or(0, |found| found.end())..];
    }
    Ok(())
}

fn pattern(part: &str) -> String {
    let word = |word: &str| {
        if word.contains(|letter: char| letter.is_ascii_digit()) { r"\S+".to_owned() } else { regex_lite::escape(word) }
    };
    Vec::from_iter(part.split_whitespace().map(word)).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_spacing_and_what_is_left_out_may_differ_and_nothing_else() {
        let real = "NAME  READY  AGE\nother False 2m\nweb   True   5s (since then)\n";
        for shown in ["NAME READY AGE\nweb True 11s", "web … (since\n   then)", "…\noth… 3h"] {
            ensure_shown(shown, real).unwrap();
        }
        for shown in ["web False 5s", "web True 5s\nNAME READY", "NAME AGE", "web … later"] {
            assert!(ensure_shown(shown, real).is_err(), "{shown}");
        }
    }
}
