//! Reads a Markdown page into its sections, code and links.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err as fs;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd, TextMergeStream};

/// A heading, and what follows it up to the next heading of any level.
#[derive(Debug, Default)]
pub struct Section {
    /// What a link to it has after `#`.
    pub anchor: String,
    /// Its fenced blocks.
    pub blocks: Vec<Block>,
    /// Its inline code.
    pub spans: Vec<String>,
    /// The targets of its links.
    pub links: Vec<String>,
}

/// A fenced block of code.
#[derive(Debug, Default)]
pub struct Block {
    /// Such as `sh` or `yaml`.
    pub language: String,
    /// Its lines.
    pub text: String,
    /// The reason in a comment `<!-- not run: REASON -->` just before it.
    pub not_run: Option<String>,
    /// The `text` block that comes next, which shows this block's output.
    pub shown: Option<String>,
}

impl Section {
    /// Its blocks of shell commands.
    pub fn scripts(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| block.language == "sh")
    }
}

/// The files under `dir`, at any depth, whose names have this extension.
pub fn files(dir: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path, extension)?);
        } else if path.extension() == Some(extension.as_ref()) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

/// The sections of a page. The first has what precedes any heading.
pub fn sections(page: &str) -> Vec<Section> {
    let (mut sections, mut section) = (Vec::new(), Section::default());
    let (mut in_heading, mut block, mut not_run) = (false, None::<Block>, None);
    for event in TextMergeStream::new(Parser::new_ext(page, Options::ENABLE_TABLES)) {
        match (event, &mut block) {
            (Event::Start(Tag::Heading { .. }), _) => {
                sections.push(std::mem::take(&mut section));
                in_heading = true;
            }
            (Event::End(TagEnd::Heading(_)), _) => in_heading = false,
            (Event::Text(words) | Event::Code(words), _) if in_heading => section.anchor += &anchor(&words),
            (Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))), _) => {
                block = Some(Block { language: language.into_string(), not_run: not_run.take(), ..Block::default() });
            }
            (Event::Text(lines), Some(block)) => block.text += &lines,
            (Event::End(TagEnd::CodeBlock), Some(ended)) => {
                if let Some(last) = section.blocks.last_mut().filter(|_| ended.language == "text") {
                    last.shown = Some(ended.text.clone());
                }
                section.blocks.extend(block.take());
            }
            (Event::Html(html), _) => {
                let comment = html.trim().strip_prefix("<!-- not run:").and_then(|rest| rest.strip_suffix("-->"));
                not_run = comment.map(|reason| reason.trim().to_owned());
            }
            (Event::Code(span), _) => section.spans.push(span.into_string()),
            (Event::Start(Tag::Link { dest_url, .. }), _) => section.links.push(dest_url.into_string()),
            _ => {}
        }
    }
    sections.push(section);
    sections
}

/// As GitHub makes an anchor of a heading.
fn anchor(words: &str) -> String {
    let words = words.to_lowercase().replace(' ', "-");
    words.chars().filter(|letter| letter.is_alphanumeric() || "-_".contains(*letter)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_section_has_its_scripts_with_their_output_and_excuses() {
        let page = "## Run `a`, twice\n1. [Do](x.md#y) `it`:\n   ```sh\n   # no heading\n   a\n   ```\n```text\nout\n```\n\
                    <!-- not run: needs Azure -->\n```sh\nb\n```\n```sh\nc\n```\n### Next\n```text\nother\n```\n";
        let section = &sections(page)[1];
        assert_eq!([&section.anchor, &section.links[0], &section.spans[0]], ["run-a-twice", "x.md#y", "it"]);
        let scripts =
            Vec::from_iter(section.scripts().map(|it| (&*it.text, it.shown.as_deref(), it.not_run.as_deref())));
        assert_eq!(
            scripts,
            [("# no heading\na\n", Some("out\n"), None), ("b\n", None, Some("needs Azure")), ("c\n", None, None)]
        );
    }
}
