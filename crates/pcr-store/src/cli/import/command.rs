//! The two commands: their flags, their steps and their output.

use anyhow::{Result, ensure};
use clap::{ValueEnum, builder::NonEmptyStringValueParser};
use handover_runtime::{
    output::{self, OutputArgs},
    process::{self, ClusterArgs},
};
use serde_json::{Value, json};

use super::{
    advice,
    apply::{images, keys, record},
    checks,
    context::Context,
    plan,
    report::{Action, Advice, Row},
    revert, snapshot,
};
use crate::publisher::plan::differences::on_way_back::Difference;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The operator's namespace [default: the kubeconfig's].
    // The apiserver takes an empty one for all namespaces.
    #[arg(short, long, value_name = "NAMESPACE", value_parser = NonEmptyStringValueParser::new())]
    namespace: Option<String>,
    /// The output format. With yaml, only the manifests go to standard output.
    #[arg(short, long, value_enum, ignore_case = true, default_value = "table")]
    output: ReportFormat,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum ReportFormat {
    /// Aligned columns, and then the manifests.
    Table,
    /// One JSON document.
    Json,
    /// The manifests alone, for kubectl apply. The rest goes to standard error.
    Yaml,
}

#[derive(Debug, clap::Args)]
pub struct ImportArgs {
    /// Show what would be imported, and change nothing.
    #[arg(long)]
    dry_run: bool,
    /// Import these images with the operator's values, even if they were or may have been withdrawn in pcr-store.
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    again: Vec<String>,
    /// Refused, with the reason.
    #[arg(long, hide = true)]
    delete_old: bool,
    #[command(flatten)]
    common: Args,
}

impl Args {
    async fn connect(&self, dry_run: bool) -> Result<Context> {
        let client = process::connect(&self.cluster).await?;
        let namespace = self.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
        Ok(Context { client, namespace, dry_run })
    }

    fn print(&self, mut document: Value, header: [&str; 4], rows: Vec<[String; 4]>, advice: &Advice) -> Result<()> {
        let notes =
            String::from_iter(advice.notes.iter().map(|note| format!("note: {}\n", handover_common::one_line(note))));
        let mut manifests = String::new();
        for manifest in &advice.manifests {
            manifests += &format!("---\n{}", serde_saphyr::to_string(manifest)?);
        }
        let table = if rows.is_empty() { String::new() } else { output::table(header, rows)? };
        match self.output {
            ReportFormat::Table => output::print(&(table + &notes + &manifests))?,
            ReportFormat::Json => {
                (document["notes"], document["manifests"]) = (json!(advice.notes), json!(advice.manifests));
                OutputArgs { output: output::Format::Json }.print(&document, [], [])?;
            }
            ReportFormat::Yaml => {
                eprint!("{table}{notes}");
                output::print(&manifests)?;
            }
        }
        Ok(())
    }
}

pub async fn import(args: ImportArgs) -> Result<()> {
    ensure!(
        !args.delete_old,
        "--delete-old is gone, and nothing was deleted: the operator keeps running beside pcr-store, and without its \
         ConfigMaps it does not give the disk keys to a new Trustee pod"
    );
    let (context, mut rows, mut advice) = (args.common.connect(args.dry_run).await?, Vec::new(), Advice::default());
    let result = run(&context, &args.again, &mut rows, &mut advice).await;
    let failed = rows.iter().filter(|row| row.action == Action::Fail).count();
    // A pipe goes on whatever the exit status, so half an import gives it no Trustee to apply.
    if result.is_err() || failed > 0 {
        advice.manifests.clear();
    }
    // What was done before a failure is shown too.
    let cells = |row: &Row| [row.kind.to_owned(), row.name.clone(), format!("{:?}", row.action), row.detail.clone()];
    let header = ["KIND", "NAME", if args.dry_run { "WOULD" } else { "ACTION" }, "DETAIL"];
    let document = json!({"dryRun": args.dry_run, "objects": rows});
    args.common.print(document, header, rows.iter().map(cells).collect(), &advice)?;
    result?;
    ensure!(failed == 0, "{failed} of the objects cannot be imported: fix them and run this again");
    Ok(())
}

/// Imports the images and the keys. `again` names images of upstream's to approve even if they were withdrawn here.
async fn run(context: &Context, again: &[String], rows: &mut Vec<Row>, advice: &mut Advice) -> Result<()> {
    let snapshot = snapshot::gather(context).await?;
    let next_steps = advice::advise(context, &snapshot).await?;
    let record = record::read_record(context, &snapshot).await?;
    let steps = plan::plan(&snapshot.their_images, &snapshot.images, &record.known, again)?;
    if !context.dry_run {
        // A dry run of the keys, so that a read that fails does so before any write.
        keys::keys(&Context { dry_run: true, ..context.clone() }, &snapshot.nodes.keys, &mut Vec::new()).await?;
        checks::check_rights(context).await?;
    }
    *advice = next_steps;
    images::images(context, steps, record, rows).await?;
    keys::keys(context, &snapshot.nodes.keys, rows).await
}

pub async fn check_revert(args: Args) -> Result<()> {
    let context = args.connect(true).await?;
    let (differences, advice) = revert::check_revert(&context).await?;
    let cells = |it: &Difference| {
        [format!("{:?}", it.kind), it.name.clone(), format!("{:?}", it.nodes), it.remedy(&context.namespace)]
    };
    let fields =
        |[kind, name, nodes, remedy]: [String; 4]| json!({"kind": kind, "name": name, "nodes": nodes, "mend": remedy});
    let listed = differences.iter().map(cells).map(fields);
    let document = json!({"safe": differences.is_empty(), "differences": Vec::from_iter(listed)});
    args.print(document, ["KIND", "NAME", "NODES", "FIX"], differences.iter().map(cells).collect(), &advice)?;
    ensure!(differences.is_empty(), "going back would change which nodes get in: fix that and run this again");
    Ok(())
}
