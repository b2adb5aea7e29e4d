//! A chart's values with their comments.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::read;

/// One documented value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Setting {
    /// Its keys from the top.
    pub path: Vec<String>,
    /// Its default.
    pub default: Value,
    /// The comment above it.
    pub comment: String,
}

/// The values of a chart, in the order of its file.
pub fn of_chart(name: &str) -> Result<Vec<Setting>> {
    let path = format!("charts/{name}/values.yaml");
    parse(&read(&path)?).with_context(|| format!("cannot read {path}"))
}

/// A key with a comment is a value, whatever lies under it. One without is a group of values.
fn parse(text: &str) -> Result<Vec<Setting>> {
    let defaults: Value = serde_saphyr::from_str(text)?;
    let (mut settings, mut path, mut comment) = (Vec::<Setting>::new(), Vec::new(), Vec::new());
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let content = line.trim_start();
        if let Some(words) = content.strip_prefix('#') {
            comment.push(words.trim());
            continue;
        }
        path.truncate((line.len() - content.len()) / 2);
        let comment = std::mem::take(&mut comment).join(" ");
        if settings.last().is_some_and(|last| path.starts_with(&last.path)) {
            continue;
        }
        let (key, rest) = content.split_once(':').with_context(|| format!("no key in {content:?}"))?;
        path.push(key.to_owned());
        if comment.is_empty() {
            ensure!(rest.is_empty(), "{} needs a comment", path.join("."));
        } else {
            let default = path.iter().fold(&defaults, |value, key| &value[key]).clone();
            settings.push(Setting { path: path.clone(), default, comment });
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_comment_marks_a_value_and_every_value_needs_one() {
        let settings = parse("group:\n  # One\n  # two.\n  a:\n    b: 1\n\n# Three.\nc: []\n").unwrap();
        let found: Vec<_> = settings.iter().map(|it| json!([it.path.join("."), it.default, it.comment])).collect();
        assert_eq!(found, [json!(["group.a", {"b": 1}, "One two."]), json!(["c", [], "Three."])]);
        assert_eq!(parse("group:\n  a: 1\n").unwrap_err().to_string(), "group.a needs a comment");
    }
}
