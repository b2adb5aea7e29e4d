//! Runs the manual's shell commands as they are typed, and checks the output that it shows.

pub mod page;
mod shown;

use std::{ffi::OsString, path::PathBuf};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use regex_lite::{NoExpand, Regex};

pub use self::shown::ensure_shown;
use crate::{
    TestEnv,
    env::COMMAND_DEADLINE,
    output, programs, until,
    workspace::{self, NAMES, Profile},
};

/// The shell's default namespace. It does not exist, so a command that names none fails.
const NO_NAMESPACE: &str = "not-named";

/// Some blocks of a page, ready to be run.
#[must_use]
pub struct Steps<'a> {
    env: &'a TestEnv,
    place: String,
    blocks: Vec<page::Block>,
    variables: Vec<(String, String)>,
}

/// The `sh` blocks under a heading, which is named as in a link from `docs/`: `kms-hsm/guide.md#rotate-the-key`. A
/// suffix such as `/2` takes one of them. Write it as one string literal: a test looks for the blocks that none names.
pub fn steps<'a>(env: &'a TestEnv, place: &str) -> Result<Steps<'a>> {
    let (file, anchor) = place.split_once('#').with_context(|| format!("{place} names no heading"))?;
    let (anchor, only) = match anchor.split_once('/') {
        Some((anchor, number)) => (anchor, Some(number.parse::<usize>()?)),
        None => (anchor, None),
    };
    let sections = page::sections(&fs::read_to_string(workspace::root().join("docs").join(file))?);
    let section = sections.into_iter().find(|section| section.anchor == anchor);
    let blocks = section.with_context(|| format!("{file} has no heading {anchor}"))?.blocks;
    let numbered = blocks.into_iter().filter(|block| block.language == "sh").zip(1..);
    let chosen = numbered.filter(|(block, number)| block.not_run.is_none() && only.is_none_or(|only| only == *number));
    let blocks = Vec::from_iter(chosen.map(|(block, _)| block));
    ensure!(!blocks.is_empty(), "{place} has no commands to run");
    Ok(Steps { env, place: place.to_owned(), blocks, variables: env.exports() })
}

impl Steps<'_> {
    /// Fills in a placeholder, where it is a whole word. `NAMESPACE` is the scenario's own unless it is given.
    pub fn with(self, placeholder: &str, value: impl ToString) -> Self {
        let (word, value) = (Regex::new(&format!(r"\b{}\b", regex_lite::escape(placeholder))), value.to_string());
        self.edit(|text| word.as_ref().map_or(text.into(), |word| word.replace_all(text, NoExpand(&value)).into()))
    }

    /// Replaces any text, such as an example's name or address.
    pub fn replace(self, text: &str, other: impl ToString) -> Self {
        self.edit(|block| block.replace(text, &other.to_string()))
    }

    /// Sets a variable of the shell.
    pub fn var(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.to_owned(), value.to_string()));
        self
    }

    fn edit(mut self, edit: impl Fn(&str) -> String) -> Self {
        for block in &mut self.blocks {
            block.text = edit(&block.text);
            block.shown = block.shown.as_deref().map(&edit);
        }
        self
    }

    /// Runs each block once in a shell of its own, as the administrator, and returns what they print.
    pub async fn run(self) -> Result<String> {
        self.run_blocks(false).await
    }

    /// Repeats each block until it succeeds and prints what the page shows. For commands that are safe to repeat.
    pub async fn run_until_shown(self) -> Result<String> {
        self.run_blocks(true).await
    }

    async fn run_blocks(self, repeats: bool) -> Result<String> {
        let namespace = self.env.namespace();
        let (steps, mut printed) = (self.with("NAMESPACE", namespace), String::new());
        for block in &steps.blocks {
            let once = async || steps.run_block(block).await;
            let result = if repeats { until("the output that is shown", once).await } else { once().await };
            printed += &result.with_context(|| format!("following {}:\n{}", steps.place, block.text))?;
        }
        Ok(printed)
    }

    async fn run_block(&self, block: &page::Block) -> Result<String> {
        let ours = NAMES.into_iter().filter(|name| block.text.contains(&format!("{name} ")));
        let mut shell = self.env.cluster().command("bash", NO_NAMESPACE)?;
        shell.current_dir(self.folder()?).envs(self.variables.iter().cloned());
        let mut path = tool_path(ours).await?;
        path.push(":");
        path.push(std::env::var_os("PATH").unwrap_or_default());
        // A terminal shows both streams.
        shell.env("PATH", path).args(["-euo", "pipefail", "-c", &format!("exec 2>&1\n{}", block.text)]);
        let printed = tokio::time::timeout(COMMAND_DEADLINE, output(shell, "")).await.context("it did not end")??;
        ensure_shown(block.shown.as_deref().unwrap_or_default(), &printed)?;
        Ok(printed)
    }

    /// The scenario's scratch folder, made to look like the top of the checkout.
    fn folder(&self) -> Result<PathBuf> {
        let folder = self.env.folder();
        fs::create_dir_all(&folder)?;
        for name in ["charts", "deploy"].into_iter().filter(|name| !folder.join(name).exists()) {
            fs::os::unix::fs::symlink(workspace::root().join(name), folder.join(name))?;
        }
        Ok(folder)
    }
}

/// The folders of kubectl, helm and these programs of ours, as a part of `PATH`.
pub(crate) async fn tool_path(ours: impl IntoIterator<Item = &str>) -> Result<OsString> {
    let mut tools = vec![programs::path("kubectl").await?, programs::path("helm").await?];
    for name in ours {
        tools.push(workspace::binary(name, Profile::Debug).await?);
    }
    let mut folders = Vec::from_iter(tools.iter().filter_map(|tool| tool.parent()));
    folders.dedup();
    Ok(std::env::join_paths(folders)?)
}
