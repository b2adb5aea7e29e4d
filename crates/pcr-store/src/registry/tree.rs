//! An image's file system, from layers or from a directory. Links never lead out of it.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    path::PathBuf,
    sync::Arc,
};

use fs_err as fs;

use super::layer::{self, Layer, Node, Plain};
use crate::boot::{Refusal, refuse};

/// The most links that one path may pass through, as in Linux.
const MAX_LINKS: usize = 40;
/// The most paths that one pattern may match.
const MAX_MATCHES: usize = 4096;
/// The most work in one search, in steps of about a name compared or a block hashed. The limits on links and matches
/// alone would multiply to hours.
const MAX_STEPS: usize = 2_000_000;
const BLOCK: usize = 64;

/// A root file system.
#[derive(Debug)]
pub enum Tree {
    /// Layers, lowest first.
    Layers(Vec<Arc<Layer>>),
    /// An unpacked tree.
    Directory(PathBuf),
}

/// A search in a tree. All its lookups together have a bounded cost.
pub struct Walk<'a> {
    tree: &'a Tree,
    steps: usize,
    seen: HashMap<String, Option<Node>>,
}

impl<'a> Walk<'a> {
    /// Starts one.
    pub fn new(tree: &'a Tree) -> Self {
        Self { tree, steps: 0, seen: HashMap::new() }
    }

    /// What `path` leads to once all links are followed, and where that is.
    pub fn resolve(&mut self, path: &str) -> Result<Option<(String, Node)>, Refusal> {
        let mut pending: Vec<String> = path.rsplit('/').map(str::to_owned).collect();
        let (mut reached, mut links) = (Vec::<String>::new(), 0);
        let mut node = Node::Plain(Plain::Directory);
        while let Some(part) = pending.pop() {
            if node != Node::Plain(Plain::Directory) {
                return Ok(None);
            }
            match part.as_str() {
                "" | "." => continue,
                ".." => drop(reached.pop()),
                _ => reached.push(part),
            }
            match self.entry(&reached.join("/"))? {
                None => return Ok(None),
                Some(Node::Symlink(_)) if links == MAX_LINKS => refuse!("{path} leads through too many links"),
                Some(Node::Symlink(target)) => {
                    links += 1;
                    self.spend(target.len())?;
                    reached.truncate(if target.starts_with('/') { 0 } else { reached.len().saturating_sub(1) });
                    pending.extend(target.rsplit('/').map(str::to_owned));
                }
                Some(found) => node = found,
            }
        }
        Ok(Some((reached.join("/"), node)))
    }

    /// The paths that match `pattern`, in which each part may have one `*` and letter case does not count. A link
    /// that leads nowhere is among them.
    pub fn find(&mut self, pattern: &str) -> Result<Vec<String>, Refusal> {
        let mut found = vec![String::new()];
        for part in pattern.split('/') {
            let mut next = Vec::new();
            for path in found {
                let Some((real, Node::Plain(Plain::Directory))) = self.resolve(&path)? else { continue };
                let mut names = self.children(&real)?;
                // A layer lists only the directories that lead to a boot file within itself.
                if !part.contains('*') && !names.iter().any(|name| matches(part, name)) {
                    names.insert(part.to_owned());
                }
                for name in names.iter().filter(|name| matches(part, name)) {
                    if self.entry(&join(&real, name))?.is_some() {
                        next.push(join(&path, name));
                    }
                }
                if next.len() > MAX_MATCHES {
                    refuse!("over {MAX_MATCHES} paths match {pattern}");
                }
            }
            found = next;
        }
        Ok(found)
    }

    fn spend(&mut self, steps: usize) -> Result<(), Refusal> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > MAX_STEPS {
            refuse!("finding the boot files takes over {MAX_STEPS} steps: too many links or deep paths lead to them");
        }
        Ok(())
    }

    /// What is at a path that has no symbolic link among its directories.
    fn entry(&mut self, path: &str) -> Result<Option<Node>, Refusal> {
        self.spend(1 + path.len() / 8)?;
        if let Some(node) = self.seen.get(path) {
            return Ok(node.clone());
        }
        let node = match self.tree {
            _ if path.is_empty() => Some(Node::Plain(Plain::Directory)),
            Tree::Layers(layers) => self.stacked(layers, path)?,
            Tree::Directory(root) => match on_disk(root.join(path)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                result => Some(result.map_err(|error| Refusal(error.to_string()))?),
            },
        };
        // For the memory that it takes from now on.
        self.spend(16 + if let Some(Node::Symlink(target)) = &node { target.len() / 8 } else { 0 })?;
        self.seen.insert(path.to_owned(), node.clone());
        Ok(node)
    }

    fn children(&mut self, directory: &str) -> Result<BTreeSet<String>, Refusal> {
        match self.tree {
            Tree::Layers(layers) => {
                self.spend(layers.len())?;
                let mut names = BTreeSet::new();
                for name in layers.iter().flat_map(|layer| layer.children(directory)) {
                    self.spend(1 + (directory.len() + name.len()) / BLOCK)?;
                    names.insert(name);
                }
                Ok(names.into_iter().map(str::to_owned).collect())
            }
            Tree::Directory(root) => {
                let names: BTreeSet<String> = fs::read_dir(root.join(directory))
                    .and_then(|entries| entries.map(|entry| Ok(entry?.file_name().display().to_string())).collect())
                    .map_err(|error| Refusal(error.to_string()))?;
                self.spend(names.len()).map(|()| names)
            }
        }
    }

    fn stacked(&mut self, mut layers: &[Arc<Layer>], path: &str) -> Result<Option<Node>, Refusal> {
        let mut current = path.to_owned();
        let mut linked = false;
        while let Some((top, lower)) = layers.split_last() {
            // A layer hashes the path, and each directory above it.
            self.spend((2 + current.matches('/').count()) * (1 + current.len() / BLOCK))?;
            match top.get(&current) {
                // A hard link holds its target as it was then, whatever later happens to that path.
                Some(Node::HardLink(target)) => (current, linked) = (target, true),
                Some(node) => return Ok(Some(node)),
                None if top.hides(&current) => break,
                None => {}
            }
            layers = lower;
        }
        if linked {
            refuse!("{path} is a hard link to {current}, which the image does not hold at that point");
        }
        Ok(None)
    }
}

fn on_disk(path: PathBuf) -> io::Result<Node> {
    let metadata = fs::symlink_metadata(&path)?;
    Ok(if metadata.is_symlink() {
        Node::Symlink(fs::read_link(path)?.display().to_string())
    } else if metadata.is_dir() {
        Node::Plain(Plain::Directory)
    } else if metadata.is_file() {
        layer::classify(metadata.len(), &mut fs::File::open(path)?, &mut vec![0; 128 << 10])?
    } else {
        Node::Plain(Plain::Other)
    })
}

fn join(directory: &str, name: &str) -> String {
    if directory.is_empty() { name.to_owned() } else { format!("{directory}/{name}") }
}

fn matches(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.to_ascii_lowercase(), name.to_ascii_lowercase());
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == name,
    }
}
