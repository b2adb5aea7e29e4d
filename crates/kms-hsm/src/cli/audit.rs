//! `kms-hsm audit`: counts the raw values of etcd, or of a backup, by key. It needs no apiserver.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use handover_common::one_line;
use handover_runtime::output::{Format, OutputArgs, print};
use serde::Serialize;
use serde_json::json;

use super::source::SourceArgs;
use crate::{
    encryption_config::readers::Missing,
    etcd::backup::Summary,
    files,
    inventory::{Inventory, Place, Row, Storage},
    key::Key,
};

/// The arguments of `audit`.
#[derive(Debug, clap::Args)]
pub struct AuditArgs {
    #[command(flatten)]
    source: SourceArgs,
    /// List the providers that this EncryptionConfiguration lacks, and fail if a live value needs one.
    #[arg(long, value_name = "FILE")]
    encryption_config: Option<PathBuf>,
    /// Fail if the backup holds plaintext, or may hold some.
    #[arg(long)]
    deny_plaintext: bool,
    /// The resources that should be encrypted, besides secrets and those that have an encrypted value. Pass
    /// the list from your EncryptionConfiguration, without wildcards.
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
enum Exposure {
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
    let load =
        |path: &PathBuf| files::load_keyring(path)?.with_context(|| format!("{} does not exist", path.display()));
    let snapshot = args.source.snapshot.as_deref();
    let can_deny = snapshot.is_some() || !args.deny_plaintext;
    ensure!(can_deny, "--deny-plaintext needs --snapshot, as etcd does not serve its freed pages");
    let readers = args.encryption_config.as_deref().map(files::load_readers).transpose()?;
    let mut inventory = Inventory::new(&args.source.prefix, args.keyring.as_ref().map(load).transpose()?.as_ref());
    let folder = inventory.folder().to_owned();
    let summary = args.source.scan(&folder, |value| inventory.add(value)).await?;
    for resource in args.resources.iter().filter(|resource| !inventory.protect(resource)) {
        eprintln!("warning: no value of {} was found; check its spelling in --resources", one_line(resource));
    }
    let mut rows = inventory.rows()?;
    let missing = readers.map(|readers| readers.missing(&rows));
    rows.retain(|row| args.all || row.is_protected);
    match snapshot {
        Some(file) => report_backup(args, file, summary, &rows, missing.as_deref())?,
        None => report_etcd(args, &folder, summary.revision, rows, missing.as_deref())?,
    }
    let needed = missing.iter().flatten().filter(|missing| missing.live > 0);
    let needed: Vec<&str> = needed.map(|missing| missing.provider.as_str()).collect();
    ensure!(
        needed.is_empty(),
        "--encryption-config lacks {}, so an apiserver would fail on those values with \"no matching prefix found\"",
        needed.join(", ")
    );
    Ok(())
}

fn report_etcd(
    args: &AuditArgs,
    folder: &str,
    revision: i64,
    rows: Vec<Row>,
    missing: Option<&[Missing]>,
) -> anyhow::Result<()> {
    let rows: Vec<Row> = rows.into_iter().map(|row| Row { place: None, ..row }).collect();
    let table = rows.iter().map(|row| {
        let key = key_name(&row.storage, row.key.as_ref());
        [row.resource.clone(), row.storage.provider.clone(), key, row.count.to_string()]
    });
    args.output.print(
        &json!({"revision": revision, "values": rows, "missing": missing}),
        ["RESOURCE", "PROVIDER", "KEY", "COUNT"],
        table,
    )?;
    if args.output.output == Format::Table {
        print_lines(missing.map(Missing::describe_all).unwrap_or_default())?;
        let folder = one_line(folder);
        eprintln!("note: these are the live values under {folder}; --snapshot also reads all else that etcd keeps");
    }
    Ok(())
}

fn report_backup(
    args: &AuditArgs,
    file: &Path,
    Summary { revision, unknown_pages }: Summary,
    rows: &[Row],
    missing: Option<&[Missing]>,
) -> anyhow::Result<()> {
    let (needs, (plaintext, finding)) = (needs(rows), exposure(rows, unknown_pages));
    let live = rows.iter().filter(|row| row.place == Some(Place::Live) && !row.storage.is_damaged());
    let providers: BTreeSet<&str> = live.map(|row| row.storage.provider.as_str()).collect();

    let table = rows.iter().map(|row| {
        let (key, place) = (key_name(&row.storage, row.key.as_ref()), row.place.map_or("", place_name));
        [row.resource.clone(), row.storage.provider.clone(), key, place.to_owned(), row.count.to_string()]
    });
    let document = json!({
        "revision": revision, "values": rows, "needs": needs, "plaintext": plaintext, "unknownPages": unknown_pages,
        "providers": providers, "missing": missing,
    });
    args.output.print(&document, ["RESOURCE", "PROVIDER", "KEY", "PLACE", "COUNT"], table)?;
    if args.output.output == Format::Table {
        let mut lines: Vec<String> = needs.iter().map(Need::describe).collect();
        lines.extend(needs.is_empty().then(|| "Needs: no key".to_owned()));
        let hint = if missing.is_none() { " (--encryption-config FILE says which are missing)" } else { "" };
        lines.extend(
            (!providers.is_empty()).then(|| format!("Providers: {}{hint}", Vec::from_iter(providers).join(", "))),
        );
        lines.extend(missing.into_iter().flat_map(Missing::describe_all));
        lines.push(format!("Plaintext: {finding}"));
        print_lines(lines)?;
    }
    ensure!(!args.deny_plaintext || plaintext == Exposure::None, "plaintext in {}: {finding}", file.display());
    Ok(())
}

/// Prints what follows the table.
fn print_lines(lines: Vec<String>) -> std::io::Result<()> {
    let gap = (!lines.is_empty()).then(String::new);
    print(&gap.iter().chain(&lines).map(|line| format!("{}\n", one_line(line))).collect::<String>())
}

fn key_name(storage: &Storage, key: Option<&Key>) -> String {
    match key {
        Some(key) if storage.is_interim(key) => format!("{key} (interim id)"),
        Some(key) => key.to_string(),
        None => storage.key_id.clone().unwrap_or_default(),
    }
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

/// Whether there is any, and the same in words with what to do next.
fn exposure(rows: &[Row], unknown_pages: u64) -> (Exposure, String) {
    const COMPACT: &str = "compact etcd, defragment each member, and take a new backup";
    let exposed = || rows.iter().filter(|row| row.is_protected && row.storage.is_plaintext());
    let count = |place| exposed().filter(|row| row.place == Some(place)).map(|row| row.count).sum::<u64>();
    let (live, history, freed) = (count(Place::Live), count(Place::History), count(Place::Freed));
    if live + history + freed > 0 {
        let first = if live > 0 { "finish the encryption, " } else { "" };
        let counts = format!("{live} live, {history} in history, {freed} in freed pages");
        (Exposure::Found, format!("found ({counts}); {first}{COMPACT}"))
    } else if unknown_pages > 0 {
        let cause = format!("freed pages with a part of a value that cannot be identified: {unknown_pages}");
        (Exposure::Unknown, format!("unknown ({cause}); {COMPACT} at once"))
    } else {
        (Exposure::None, "none".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{encoding::Encoding, key::example};

    #[test]
    fn the_two_ids_of_a_change_of_encoding_are_told_apart() {
        let key = example("1");
        let name =
            |id| key_name(&Storage { provider: "kms:v2:p".into(), key_id: Some(id), wrapping: None }, Some(&key));
        assert_eq!(name(key.id()), key.to_string());
        assert_eq!(name(key.interim_id(Encoding::Azure)), format!("{key} (interim id)"));
    }
}
