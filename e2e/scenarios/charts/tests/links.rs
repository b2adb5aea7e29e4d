//! The runbook and the manual rely on their links, so each must lead to a file and a heading.

#![cfg(test)]

use anyhow::Result;
use fs_err as fs;
use handover_lab::workspace::root;
use regex_lite::Regex;

/// As GitHub makes an anchor of a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|letter| letter.is_alphanumeric() || "-_".contains(*letter)).collect()
}

#[test]
fn every_link_in_the_documentation_leads_somewhere() -> Result<()> {
    let (link, mut broken, mut seen) = (Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)")?, Vec::new(), 0);
    for entry in fs::read_dir(root())?.chain(fs::read_dir(root().join("docs"))?) {
        let page = entry?.path();
        if page.extension() != Some("md".as_ref()) {
            continue;
        }
        for found in link.captures_iter(&fs::read_to_string(&page)?) {
            let target = if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let has_heading = |wanted: &str| {
                let text = fs::read_to_string(&target).unwrap_or_default();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            seen += 1;
            if !found.get(2).map_or(target.exists(), |wanted| has_heading(wanted.as_str())) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert!(seen > 0 && broken.is_empty(), "{broken:#?}");
    Ok(())
}
