//! Where raw values are read from: etcd, or a backup of it.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use crate::{
    etcd::{
        backup::{self, Summary},
        client::EtcdArgs,
    },
    inventory::{Place, Value},
};

#[derive(Debug, clap::Args)]
pub(super) struct SourceArgs {
    #[command(flatten)]
    etcd: EtcdArgs,
    /// Read a backup, with its older revisions and freed pages: a file of `etcdctl snapshot save`, or a member's `db`.
    #[arg(long, value_name = "FILE")]
    pub snapshot: Option<PathBuf>,
    /// The apiserver's --etcd-prefix.
    #[arg(long, default_value = "/registry", value_name = "PATH")]
    pub prefix: String,
}

impl SourceArgs {
    /// Shows `see` every value of the backup, or etcd's live values in `folder`.
    pub(super) async fn scan(
        &self,
        folder: &str,
        mut see: impl FnMut(&Value) -> anyhow::Result<()>,
    ) -> anyhow::Result<Summary> {
        let Some(file) = &self.snapshot else {
            let live = |path: &[u8], bytes: &[u8]| see(&Value { path, bytes, place: Place::Live, whole: true });
            return Ok(Summary { revision: self.etcd.scan(folder, live).await?, unknown_pages: 0 });
        };
        ensure!(!self.etcd.is_on_command_line(), "pass --snapshot or --endpoints, and not both");
        let scanned = open(file).and_then(|file| backup::scan(file, |value| see(&value)));
        scanned.with_context(|| format!("cannot audit {}", file.display()))
    }
}

fn open(file: &Path) -> anyhow::Result<std::fs::File> {
    // Asked before it is opened, because opening a pipe waits for a writer.
    let kind = std::fs::metadata(file)?.file_type();
    ensure!(!kind.is_dir(), "it is a folder; in a member's data folder, the database is member/snap/db");
    ensure!(kind.is_file(), "it is a pipe or a device; save the backup to a file first");
    Ok(std::fs::File::open(file)?)
}
