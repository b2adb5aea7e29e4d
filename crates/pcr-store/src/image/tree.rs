//! An image's file system, from layers or from a directory. Links never lead out of it.

use std::{collections::BTreeSet, io, path::PathBuf, sync::Arc};

use fs_err as fs;

use super::layer::{self, Layer, Node, Plain};
use crate::boot::{Refusal, refuse};

/// The most links that one path may pass through, as in Linux.
const MAX_LINKS: usize = 40;
/// The most paths that one pattern may match.
const MAX_MATCHES: usize = 4096;

/// A root file system.
#[derive(Debug)]
pub enum Tree {
    /// Layers, lowest first.
    Layers(Vec<Arc<Layer>>),
    /// An unpacked tree.
    Directory(PathBuf),
}

impl Tree {
    /// What `path` leads to once all links are followed, and where that is.
    pub fn resolve(&self, path: &str) -> Result<Option<(String, Node)>, Refusal> {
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
    pub fn find(&self, pattern: &str) -> Result<Vec<String>, Refusal> {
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

    /// What is at a path that has no symbolic link among its directories.
    fn entry(&self, path: &str) -> Result<Option<Node>, Refusal> {
        match self {
            _ if path.is_empty() => Ok(Some(Node::Plain(Plain::Directory))),
            Self::Layers(layers) => stacked(layers, path),
            Self::Directory(root) => match on_disk(root.join(path)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                result => result.map(Some).map_err(|error| Refusal(error.to_string())),
            },
        }
    }

    fn children(&self, directory: &str) -> Result<BTreeSet<String>, Refusal> {
        match self {
            Self::Layers(layers) => {
                let names: BTreeSet<&str> = layers.iter().flat_map(|layer| layer.children(directory)).collect();
                Ok(names.into_iter().map(str::to_owned).collect())
            }
            Self::Directory(root) => fs::read_dir(root.join(directory))
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name().display().to_string())).collect())
                .map_err(|error| Refusal(error.to_string())),
        }
    }
}

fn stacked(mut layers: &[Arc<Layer>], path: &str) -> Result<Option<Node>, Refusal> {
    let mut wanted = path.to_owned();
    let mut linked = false;
    while let Some((top, lower)) = layers.split_last() {
        match top.get(&wanted) {
            // A hard link holds its target as it was then, whatever later happens to that path.
            Some(Node::HardLink(target)) => (wanted, linked) = (target, true),
            Some(node) => return Ok(Some(node)),
            None if top.hides(&wanted) => break,
            None => {}
        }
        layers = lower;
    }
    if linked {
        refuse!("{path} is a hard link to {wanted}, which the image does not hold at that point");
    }
    Ok(None)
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
