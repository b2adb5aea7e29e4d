//! `kms-hsm audit`: counts the raw values of etcd, or of a backup, by key. It needs no apiserver.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use handover_common::output::{Format, OutputArgs, one_line, print};
use serde::Serialize;
use serde_json::json;

use super::{
    census::{Census, Row, Storage},
    etcd::EtcdArgs,
};
use crate::{
    backup::{self, Place, Summary, Value},
    key::Key,
    keyring::Keyring,
};

/// The arguments of `audit`.
#[derive(Debug, clap::Args)]
pub struct AuditArgs {
    #[command(flatten)]
    etcd: EtcdArgs,
    /// Read a backup, with its older revisions and freed pages: a file of `etcdctl snapshot save`, or a member's `db`.
    #[arg(long, value_name = "FILE")]
    snapshot: Option<PathBuf>,
    /// Fail unless the backup is shown to hold no plaintext.
    #[arg(long)]
    deny_plaintext: bool,
    /// The apiserver's --etcd-prefix.
    #[arg(long, default_value = "/registry", value_name = "PATH")]
    prefix: String,
    /// The resources that should be encrypted, besides secrets and those that have an encrypted value.
    #[arg(long, value_delimiter = ',', value_name = "RESOURCE")]
    resources: Vec<String>,
    /// A keyring, to name the keys of values that another plugin wrote.
    #[arg(long, value_name = "FILE")]
    keyring: Option<PathBuf>,
    /// Also list the resources that are not meant to be encrypted.
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    output: OutputArgs,
}

/// Whether a backup holds plaintext of a resource that should be encrypted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Plaintext {
    Found,
    Unknown,
    None,
}

/// A key, or a provider that stores no key id, without which a restore cannot read some values.
#[derive(Serialize)]
struct Need<'a> {
    #[serde(flatten)]
    storage: &'a Storage,
    key: &'a Option<Key>,
    live: u64,
    history: u64,
}

pub(super) async fn run(args: &AuditArgs) -> anyhow::Result<()> {
    // It would match nothing, and so let any plaintext pass.
    ensure!(!args.resources.iter().any(|name| name.contains('*')), "--resources takes no wildcard; name each resource");
    let load = |path: &PathBuf| Keyring::load(path)?.with_context(|| format!("{} does not exist", path.display()));
    let census = Census::new(&args.prefix, args.keyring.as_ref().map(load).transpose()?.as_ref());
    match &args.snapshot {
        Some(file) => audit_backup(args, file, census),
        None => audit_etcd(args, census).await,
    }
}

async fn audit_etcd(args: &AuditArgs, mut census: Census) -> anyhow::Result<()> {
    ensure!(!args.deny_plaintext, "--deny-plaintext needs --snapshot, as etcd does not serve its freed pages");
    let folder = census.folder().to_owned();
    let count = |path: &[u8], bytes: &[u8]| census.add(&Value { path, bytes, place: Place::Live, whole: true });
    let revision = args.etcd.scan(&folder, count).await?;
    let rows: Vec<Row> = rows(args, census)?.into_iter().map(|row| Row { place: None, ..row }).collect();
    let table = rows.iter().map(|row| {
        let key = key_name(&row.storage, row.key.as_ref());
        [row.resource.clone(), row.storage.provider.clone(), key, row.count.to_string()]
    });
    args.output.print(
        &json!({"revision": revision, "values": rows}),
        ["RESOURCE", "PROVIDER", "KEY", "COUNT"],
        table,
    )?;
    if args.output.output == Format::Table {
        let folder = one_line(&folder);
        eprintln!("note: these are the live values under {folder}; --snapshot also reads all else that etcd keeps");
    }
    Ok(())
}

fn audit_backup(args: &AuditArgs, file: &Path, mut census: Census) -> anyhow::Result<()> {
    ensure!(!args.etcd.is_on_command_line(), "pass --snapshot or --endpoints, and not both");
    let Summary { revision, unknown_pages } =
        scan(file, &mut census).with_context(|| format!("cannot audit {}", file.display()))?;
    let rows = rows(args, census)?;
    let (needs, (plaintext, finding)) = (needs(&rows), judge(&rows, unknown_pages));

    let table = rows.iter().map(|row| {
        let (key, place) = (key_name(&row.storage, row.key.as_ref()), row.place.map_or("", place_name));
        [row.resource.clone(), row.storage.provider.clone(), key, place.to_owned(), row.count.to_string()]
    });
    let document = json!({
        "revision": revision, "values": rows, "needs": needs, "plaintext": plaintext, "unknownPages": unknown_pages,
    });
    args.output.print(&document, ["RESOURCE", "PROVIDER", "KEY", "PLACE", "COUNT"], table)?;
    if args.output.output == Format::Table {
        let mut lines = vec![String::new()];
        lines.extend(needs.iter().map(Need::describe));
        lines.extend(needs.is_empty().then(|| "Needs: no key".to_owned()));
        lines.push(format!("Plaintext: {finding}"));
        print(&lines.iter().map(|line| format!("{}\n", one_line(line))).collect::<String>())?;
    }
    ensure!(!args.deny_plaintext || plaintext == Plaintext::None, "plaintext in {}: {finding}", file.display());
    Ok(())
}

fn scan(file: &Path, census: &mut Census) -> anyhow::Result<Summary> {
    // Asked before it is opened, because opening a pipe waits for a writer.
    let kind = std::fs::metadata(file)?.file_type();
    ensure!(!kind.is_dir(), "it is a folder; in a member's data folder, the database is member/snap/db");
    ensure!(kind.is_file(), "it is a pipe or a device; save the backup to a file first");
    backup::scan(std::fs::File::open(file)?, |value| census.add(&value))
}

/// The rows to show.
fn rows(args: &AuditArgs, mut census: Census) -> anyhow::Result<Vec<Row>> {
    for resource in args.resources.iter().filter(|resource| !census.protect(resource)) {
        eprintln!("warning: no value of {} was found; check its spelling in --resources", one_line(resource));
    }
    Ok(census.rows()?.into_iter().filter(|row| args.all || row.is_protected).collect())
}

fn key_name(storage: &Storage, key: Option<&Key>) -> String {
    key.map(Key::to_string).or(storage.key_id.clone()).unwrap_or_default()
}

fn place_name(place: Place) -> &'static str {
    match place {
        Place::Live => "live",
        Place::History => "history",
        Place::Freed => "freed",
    }
}

fn needs(rows: &[Row]) -> Vec<Need<'_>> {
    let mut needs = BTreeMap::new();
    for Row { storage, key, place, count, .. } in rows {
        if !storage.is_plaintext() && *place != Some(Place::Freed) {
            let need = needs.entry(storage).or_insert(Need { storage, key, live: 0, history: 0 });
            *(if *place == Some(Place::Live) { &mut need.live } else { &mut need.history }) += count;
        }
    }
    needs.into_values().collect()
}

impl Need<'_> {
    fn describe(&self) -> String {
        let Self { storage, key, live, history } = self;
        let name = format!("{} {}", storage.provider, key_name(storage, key.as_ref()));
        format!("Needs: {} ({live} live, {history} in history)", name.trim_end())
    }
}

/// The verdict, and the same in words with what to do next.
fn judge(rows: &[Row], unknown_pages: u64) -> (Plaintext, String) {
    const COMPACT: &str = "compact etcd, defragment each member, and take a new backup";
    let exposed = || rows.iter().filter(|row| row.is_protected && row.storage.is_plaintext());
    let count = |place| exposed().filter(|row| row.place == Some(place)).map(|row| row.count).sum::<u64>();
    let (live, history, freed) = (count(Place::Live), count(Place::History), count(Place::Freed));
    if live + history + freed > 0 {
        let first = if live > 0 { "finish the encryption, " } else { "" };
        let counts = format!("{live} live, {history} in history, {freed} in freed pages");
        (Plaintext::Found, format!("found ({counts}); {first}{COMPACT}"))
    } else if unknown_pages > 0 {
        let cause = format!("freed pages with a part of a value that cannot be identified: {unknown_pages}");
        (Plaintext::Unknown, format!("unknown ({cause}); {COMPACT} at once"))
    } else {
        (Plaintext::None, "none".to_owned())
    }
}
