//! Parses the names, selectors and durations that people type in flags and annotations.

use std::time::Duration;

use handover_common::duration;

/// Whether an object could have this name, letter case aside.
pub fn is_name(text: &str) -> bool {
    (1..=253).contains(&text.len())
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '.')
}

/// A label selector. Reloader's old forms `key:value` and `key:*` are taken too.
pub fn selector(text: &str) -> Result<String, std::convert::Infallible> {
    let terms: Vec<String> = text.split(',').map(|term| term.trim().trim_end_matches(":*").replace(':', "=")).collect();
    Ok(terms.join(","))
}

/// A timeout, which must not be zero.
pub fn seconds_or_more(text: &str) -> Result<Duration, String> {
    let time = duration::parse(text).map_err(|error| error.to_string())?;
    (time.as_secs() > 0).then_some(time).ok_or_else(|| "it must be 1s or more".to_owned())
}

/// A name that the apiserver takes for a Secret.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    is_name(&name).then_some(name).ok_or("a Secret's name is made of letters, digits, dashes and dots")
}

/// A key that the apiserver takes for an annotation. It would otherwise refuse us only at the first rotation.
pub fn annotation_key(text: &str) -> Result<String, &'static str> {
    let is_made_of = |part: &str, limit: usize, punctuation: &str| {
        part.len() <= limit
            && [part.chars().next(), part.chars().last()]
                .iter()
                .all(|end| end.is_some_and(|c| c.is_ascii_alphanumeric()))
            && part.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
    };
    let text = text.trim();
    let is_key = match text.split_once('/') {
        Some((domain, name)) => is_made_of(domain, 253, "-.") && is_made_of(name, 63, "-._"),
        None => is_made_of(text, 63, "-._"),
    };
    is_key.then(|| text.to_owned()).ok_or("write an annotation key, such as example.com/cert-hash")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reloaders_old_selectors_are_translated() {
        assert_eq!(selector("team:a, tier:*,zone in (x,y)").unwrap(), "team=a,tier,zone in (x,y)");
    }
}
