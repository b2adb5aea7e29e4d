//! What must hold of the manual's text: its links lead somewhere, and its commands are safe and tested.

#![cfg(test)]

mod safety;

use std::path::PathBuf;

use anyhow::Result;
use fs_err as fs;
use handover_lab::{
    manual::page::{self, Section},
    workspace::{NAMES, root},
};

fn sections(path: &PathBuf) -> Result<Vec<Section>> {
    Ok(page::sections(&fs::read_to_string(path)?))
}

/// The pages for users, by their paths from `docs/`.
fn user_pages() -> Result<Vec<(String, Vec<Section>)>> {
    let (docs, mut pages) = (root().join("docs"), Vec::new());
    for path in page::files(&docs, "md")?.iter().filter(|path| !path.starts_with(docs.join("development"))) {
        pages.push((path.strip_prefix(&docs)?.display().to_string(), sections(path)?));
    }
    Ok(pages)
}

fn top_pages() -> [PathBuf; 4] {
    ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"].map(|name| root().join(name))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() -> Result<()> {
    let (mut broken, mut seen) = (Vec::new(), 0);
    for path in page::files(&root().join("docs"), "md")?.into_iter().chain(top_pages()) {
        for link in sections(&path)?.into_iter().flat_map(|section| section.links).filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            seen += 1;
            if !target.exists() || !(anchor.is_empty() || sections(&target)?.iter().any(|it| it.anchor == anchor)) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(seen > 0 && broken.is_empty(), "{broken:#?}");
    Ok(())
}

#[test]
fn every_block_of_commands_is_run_by_a_scenario_or_says_why_not() -> Result<()> {
    let scenarios = page::files(&root().join("e2e/scenarios"), "rs")?;
    let scenarios = scenarios.iter().map(fs::read_to_string).collect::<Result<String, _>>()?;
    let (mut untested, mut seen) = (Vec::new(), 0);
    for (page, sections) in user_pages()? {
        for section in sections {
            for (_, number) in section.scripts().zip(1..).filter(|(block, _)| block.not_run.is_none()) {
                let places = [format!("{page}#{}", section.anchor), format!("{page}#{}/{number}", section.anchor)];
                seen += 1;
                if !places.iter().any(|place| scenarios.contains(&format!("\"{place}\""))) {
                    untested.push(places[1].clone());
                }
            }
        }
    }
    assert!(seen > 0 && untested.is_empty(), "no call of `manual::steps` names these: {untested:#?}");
    Ok(())
}

#[test]
fn every_command_names_its_namespace_and_its_resource_in_full() -> Result<()> {
    let mut texts = Vec::new();
    for (page, sections) in user_pages()?.into_iter().chain([("README.md".into(), sections(&top_pages()[0])?)]) {
        for section in sections {
            texts.extend(section.scripts().map(|block| (page.clone(), block.text.clone())));
            // A shorter span is the name of a command, such as `helm upgrade`, and nothing to type.
            let typed = section.spans.into_iter().filter(|span| safety::has_operand(span));
            texts.extend(typed.map(|span| (page.clone(), span)));
        }
    }
    for notes in NAMES.map(|name| format!("charts/{name}/templates/NOTES.txt")) {
        texts.push((notes.clone(), fs::read_to_string(root().join(notes))?));
    }
    let faults =
        texts.iter().flat_map(|(page, text)| safety::faults(text).into_iter().map(move |it| format!("{page}: {it}")));
    let faults = Vec::from_iter(faults);
    assert!(!texts.is_empty() && faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
