//! The examples in `deploy/` and in the documentation, against the definitions that are installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use handover_lab::{TestEnv, chart, manual::page};
use handover_packaging::{NAMES, objects};
use regex_lite::Regex;
use serde_json::json;

use crate::dry_run;

/// Applies the examples of the commit whose top folder is `root`.
pub async fn apply_all(env: &TestEnv, root: &Path) -> Result<()> {
    let mut files = vec![root.join("deploy/kms-hsm/etcd-encryption.yaml")];
    for name in NAMES {
        files.extend(files_in(&root.join("deploy").join(name).join("examples"))?);
    }
    for file in files {
        dry_run(env, &fs::read_to_string(&file)?).await.with_context(|| file.display().to_string())?;
    }
    let mut applied = 0;
    for page in page::files(&root.join("docs"), "md")? {
        let text = fs::read_to_string(&page)?;
        let both = async { anyhow::Ok(apply_blocks(env, &text).await? + apply_inline(env, &text).await?) };
        applied += both.await.with_context(|| page.display().to_string())?;
    }
    ensure!(applied >= 8, "only {applied} examples were found in the documentation");
    Ok(())
}

fn files_in(dir: &Path) -> Result<Vec<PathBuf>> {
    if !dir.exists() {
        return Ok(Vec::new());
    }
    fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect()
}

/// Applies what a text pipes to kubectl, and counts it.
pub async fn apply_inline(env: &TestEnv, text: &str) -> Result<usize> {
    let mut applied = 0;
    for found in Regex::new(r"(?s)kubectl [^\n]*(?:apply|create) [^\n]*<<EOF\n(.*?)\nEOF\n")?.captures_iter(text) {
        let manifest = found[1].replace("IMAGE@", "registry.example/os@").replace("DIGEST", &"0".repeat(64));
        // What the shell would put in.
        let manifest = Regex::new(r"\$\(.*\)")?.replace_all(&manifest, "output");
        // A definition is served a moment after it is stored.
        handover_lab::until("the example to be accepted", async || dry_run(env, &manifest).await).await?;
        applied += 1;
    }
    Ok(applied)
}

/// Applies a page's YAML, and counts it. What is left out is a status, or belongs to another program.
async fn apply_blocks(env: &TestEnv, page: &str) -> Result<usize> {
    let mut applied = 0;
    for found in Regex::new(r"(?s)```yaml\n(.*?)\n *```")?.captures_iter(page) {
        for mut example in objects(&found[1])? {
            if ["external", "managed"].iter().any(|field| example["spec"][field].is_object()) {
                example["apiVersion"] = json!("attestation.handover.dev/v1alpha1");
                example["kind"] = json!("Trustee");
                example["metadata"]["name"] = json!("main");
            }
            if example["apiVersion"].as_str().is_some_and(|version| version.contains(".handover.dev/")) {
                dry_run(env, &example.to_string()).await?;
            } else if example.get("profiles").or(example.get("prometheusRule")).is_some() {
                let name = if example.get("profiles").is_some() { "ac-finalizer" } else { "cert-rotation" };
                chart::render(env, name, &example).await?;
            } else {
                continue;
            }
            applied += 1;
        }
    }
    Ok(applied)
}
