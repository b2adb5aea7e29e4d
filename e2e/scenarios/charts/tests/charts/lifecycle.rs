//! Installing, upgrading and uninstalling, with each major version of Helm.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use handover_lab::{
    Scenario, TestEnv, chart, output,
    programs::{self, HELM_3},
    scenarios, until,
};
use handover_packaging::NAMES;
use serde_json::{Value, json};

use crate::{no_rule, refused};

const CRDS: &str = "apiextensions.k8s.io/v1/customresourcedefinitions";
const PROFILES: &str = "credentials.handover.dev/v1alpha1/consumerprofiles";
const KINDS: &str = "deployments,daemonsets,services,serviceaccounts,roles,rolebindings,clusterroles,\
                     clusterrolebindings,poddisruptionbudgets,networkpolicies";

pub fn all() -> Vec<Scenario> {
    let all = scenarios![no_rule =>
        releases_come_and_go_with_helm_3,
        releases_come_and_go_with_helm_4,
        an_upgrade_finishes_an_install_that_outran_its_crd_with_helm_3,
        an_upgrade_finishes_an_install_that_outran_its_crd_with_helm_4,
        a_release_is_upgraded_though_listed_namespaces_are_deleted,
    ];
    all.into_iter().map(Scenario::alone).collect()
}

async fn releases_come_and_go_with_helm_3(env: &TestEnv) -> Result<()> {
    come_and_go(&Helm::v3(env).await?).await
}

async fn releases_come_and_go_with_helm_4(env: &TestEnv) -> Result<()> {
    come_and_go(&Helm::v4(env).await?).await
}

async fn an_upgrade_finishes_an_install_that_outran_its_crd_with_helm_3(env: &TestEnv) -> Result<()> {
    outrun_and_finish(&Helm::v3(env).await?).await
}

async fn an_upgrade_finishes_an_install_that_outran_its_crd_with_helm_4(env: &TestEnv) -> Result<()> {
    outrun_and_finish(&Helm::v4(env).await?).await
}

async fn a_release_is_upgraded_though_listed_namespaces_are_deleted(env: &TestEnv) -> Result<()> {
    let cluster = env.cluster();
    let releases = [
        (Helm::v3(env).await?, "cert-rotation"),
        (Helm::v4(env).await?, "ac-finalizer"),
        (Helm::v4(env).await?, "pcr-store"),
    ];
    for namespace in ["kept", "gone", "stuck"] {
        cluster.create_namespace(namespace).await?;
    }
    let held = json!({"metadata": {"name": "held", "finalizers": ["example.com/other"]}});
    cluster.objects_in("stuck", "v1/configmaps").create(&held).await?;
    for (helm, name) in &releases {
        helm.put(&format!("one/{name}"), &chart::dir(name), &["--wait", "--set=namespaces={kept,gone,stuck}"]).await?;
    }
    env.kubectl(&["delete", "namespace", "stuck", "--wait=false"], "").await?;
    env.kubectl(&["delete", "namespace", "gone"], "").await?;
    let roles = cluster.objects_in("stuck", "rbac.authorization.k8s.io/v1/roles");
    until("the Roles to go", async || roles.list().await?.is_empty().then_some(()).context("some are left")).await?;
    for (helm, name) in &releases {
        let (release, chart) = (format!("one/{name}"), chart::dir(name));
        let may_watch = async |scope| {
            let account = format!("--as=system:serviceaccount:one:{name}");
            let kind = if *name == "pcr-store" { "approvedimages.attestation.handover.dev" } else { "pods" };
            env.kubectl(&["auth", "can-i", "watch", kind, scope, &account], "").await.is_ok()
        };
        let notes = helm.put(&release, &chart, &["--reuse-values"]).await?;
        ensure!(notes.contains("no rights there: gone, stuck."), "{notes}");
        ensure!(may_watch("--namespace=kept").await, "{name} has lost its rights");
        helm.put(&release, &chart, &["--set=namespaces={gone}"]).await?;
        ensure!(!may_watch("--all-namespaces").await, "{name} has gained rights");
    }
    Ok(())
}

pub struct Helm<'a> {
    env: &'a TestEnv,
    program: PathBuf,
}

impl<'a> Helm<'a> {
    pub async fn v3(env: &'a TestEnv) -> Result<Self> {
        Ok(Self { env, program: HELM_3.install().await?.join("helm") })
    }

    pub async fn v4(env: &'a TestEnv) -> Result<Self> {
        Ok(Self { env, program: programs::path("helm").await? })
    }

    pub async fn run(&self, namespace: &str, args: &[&str]) -> Result<String> {
        let mut command = self.env.cluster().command(&self.program, namespace)?;
        command.args(args).args(["--namespace", namespace]);
        output(command, "").await.with_context(|| format!("helm {args:?} in {namespace}"))
    }

    /// Installs or upgrades `NAMESPACE/NAME`, and returns the notes.
    pub async fn put(&self, release: &str, chart: &Path, flags: &[&str]) -> Result<String> {
        let (namespace, name) = release.split_once('/').context("no namespace")?;
        let args = ["upgrade", "--install", "--create-namespace", name, &chart.to_string_lossy()];
        self.run(namespace, &[&args, flags].concat()).await
    }

    /// A first install, as the manual has it. Only `--wait` makes Helm wait for a new CRD before it runs a hook.
    pub async fn install(&self, release: &str, chart: &Path) -> Result<String> {
        self.put(release, chart, &["--wait"]).await
    }

    pub async fn remove(&self, release: &str) -> Result<()> {
        let (namespace, name) = release.split_once('/').context("no namespace")?;
        self.run(namespace, &["uninstall", name]).await.map(drop)
    }
}

async fn come_and_go(helm: &Helm<'_>) -> Result<()> {
    for name in NAMES {
        helm.env.say(name);
        let chart = chart::dir(name);
        helm.run("one", &["lint", "--strict", &chart.to_string_lossy()]).await?;
        let releases = [format!("one/{name}"), format!("two/{name}"), format!("one/other-{name}")];
        three_releases_stand_apart(helm, name, &releases).await?;
        if chart.join("crd").exists() {
            definitions_upgrade_and_stay(helm, name, &releases[0]).await?;
        } else {
            helm.remove(&releases[0]).await?;
        }
        let selector = format!("--selector=app.kubernetes.io/name={name}");
        let left = helm.env.kubectl(&["get", KINDS, "--all-namespaces", &selector, "--output=name"], "").await?;
        ensure!(left.is_empty(), "uninstalling left {left}");
    }
    profiles_that_a_hook_left_are_taken_over(helm).await
}

/// A release that was never upgraded has made its profiles from a hook, so they outlive it.
async fn profiles_that_a_hook_left_are_taken_over(helm: &Helm<'_>) -> Result<()> {
    let chart = chart::dir("ac-finalizer");
    helm.install("one/brief", &chart).await?;
    helm.remove("one/brief").await?;
    follow(helm.env, &helm.put("two/lasting", &chart, &[]).await?).await?;
    let changed = ["--set=profiles.extra.heat.spec.readyCondition=Other"];
    let notes = helm.put("two/lasting", &chart, &changed).await?;
    ensure!(notes.matches("kubectl patch").count() <= 1, "an unchanged profile is to be patched: {notes}");
    follow(helm.env, &notes).await?;
    let profile = helm.env.cluster().objects(PROFILES).get("heat").await?;
    ensure!(profile["spec"]["readyCondition"] == "Other", "{profile}");
    Ok(())
}

/// Without `--wait`, the profiles' hook may run before their kind is served. A CRD with a conflicting name makes that
/// certain.
async fn outrun_and_finish(helm: &Helm<'_>) -> Result<()> {
    let (cluster, chart) = (helm.env.cluster(), chart::dir("ac-finalizer"));
    let (conflicting, release) = ("conflicts.credentials.handover.dev", "one/hasty");
    let names = json!({"kind": "Conflict", "plural": "conflicts", "shortNames": ["consumerprofile"]});
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": conflicting},
        "spec": {"group": "credentials.handover.dev", "scope": "Cluster", "names": names, "versions": [version]},
    });
    cluster.install_crd(&crd).await?;
    refused(helm.put(release, &chart, &[]).await, r#"no matches for kind "ConsumerProfile""#)?;

    cluster.objects(CRDS).delete(conflicting).await?;
    until("the kind to be served", async || helm.env.kubectl(&["get", "consumerprofiles"], "").await).await?;
    helm.run("one", &["upgrade", "hasty", &chart.to_string_lossy(), "--reuse-values", "--wait"]).await?;
    let shipped: Value = handover_packaging::read_yaml("charts/ac-finalizer/profiles.yaml")?;
    let made = cluster.objects(PROFILES).list().await?.len();
    ensure!(Some(made) == shipped.as_object().map(|all| all.len()), "the upgrade made {made} profiles");
    Ok(())
}

/// Runs the commands with which a release's notes take objects over.
async fn follow(env: &TestEnv, notes: &str) -> Result<()> {
    for command in notes.lines().filter_map(|line| line.trim().strip_prefix("kubectl ")) {
        let words: Vec<_> = command.split(' ').map(|word| word.trim_matches('\'')).collect();
        if ["annotate", "patch"].contains(&words[0]) {
            env.kubectl(&words, "").await?;
        }
    }
    Ok(())
}

/// Leaves the first release installed.
async fn three_releases_stand_apart(helm: &Helm<'_>, name: &str, releases: &[String; 3]) -> Result<()> {
    let (env, chart) = (helm.env, chart::dir(name));
    let notes = helm.install(&releases[0], &chart).await?;
    ensure!(notes.contains("kubectl ") && !notes.contains("owns and upgrades"), "{notes}");
    crate::examples::apply_inline(env, &notes).await?;
    // Null takes a key away, as `--reuse-values` does with the keys that the former release lacked.
    helm.put(&releases[0], &chart, &["--set=podMonitor=null,prometheusRule=null,extraEnv=null,volumes=null"]).await?;
    if name == "ac-finalizer" {
        helm.run("one", &["rollback", name, "1"]).await?;
        env.cluster().objects(PROFILES).get("heat").await.context("a rollback took the profiles away")?;
        helm.put(&releases[0], &chart, &[]).await?;
    }

    let selector = format!("--selector=app.kubernetes.io/name={name}");
    let profiles = if name == "ac-finalizer" { ",consumerprofiles" } else { "" };
    let (kinds, columns) =
        (format!("{KINDS},crds{profiles}"), "--output=custom-columns=:kind,:metadata.name,:metadata.uid");
    let present = async || env.kubectl(&["get", &kinds, "--all-namespaces", &selector, columns], "").await;
    let before = present().await?;
    for release in &releases[1..] {
        let all = "--set=replicaCount=2,podDisruptionBudget.enabled=true,networkPolicy.enabled=true";
        let notes = helm.put(release, &chart, &[all]).await?;
        ensure!(notes.contains(&format!("{} owns", releases[0])) == chart.join("crd").exists(), "{notes}");
    }
    if name == "ac-finalizer" {
        let changed = helm.put(&releases[1], &chart, &["--set=profiles.extra.heat.spec.version=v2"]).await;
        refused(changed, "profiles.extra.heat belongs to the release one/ac-finalizer")?;
    }
    for release in &releases[1..] {
        helm.remove(release).await?;
    }
    let after = present().await?;
    ensure!(before == after, "the others changed the first release from\n{before}\nto\n{after}");
    Ok(())
}

/// Leaves no release installed.
async fn definitions_upgrade_and_stay(helm: &Helm<'_>, name: &str, release: &str) -> Result<()> {
    let (env, chart) = (helm.env, chart::dir(name));
    let definitions =
        async || env.cluster().objects(CRDS).list_where(&format!("labelSelector=app.kubernetes.io/name={name}")).await;
    let count = fs::read_dir(chart.join("crd"))?.count();
    let all_are_of = async |version: &str| -> Result<bool> {
        let is_of = |crd: &&Value| crd["spec"]["names"]["shortNames"].to_string().contains(version);
        Ok(definitions().await?.iter().filter(is_of).count() == count)
    };
    let folder = tempfile::tempdir()?;
    let later = version_of(&chart, folder.path(), "later").await?;
    let latest = version_of(&chart, folder.path(), "latest").await?;
    helm.put(release, &later, &[]).await?;
    ensure!(all_are_of("later").await?, "an upgrade did not reach the definitions");

    let (objects, example) = example_of(env, name)?;
    objects.create(&example).await?;
    helm.remove(release).await?;
    ensure!(objects.list().await?.len() == 1, "uninstalling deleted the user's {}", example["kind"]);

    env.say("A release of another name takes the definitions over as its notes say.");
    let successor = format!("two/next-{name}");
    let notes = helm.put(&successor, &latest, &[]).await?;
    ensure!(all_are_of("later").await?, "it changed definitions that were not its own");
    follow(env, &notes).await?;
    helm.put(&successor, &latest, &["--set=crds.keep=false"]).await?;
    ensure!(all_are_of("latest").await?, "the successor's upgrade did not reach the definitions");
    if name == "ac-finalizer" {
        ensure!(env.cluster().objects(PROFILES).find("heat").await?.is_some(), "the successor has no profiles");
    }
    helm.remove(&successor).await?;
    until("the definitions to go", async || definitions().await?.is_empty().then_some(()).context("some are left"))
        .await
}

/// A copy of a chart in which each definition has a short name that tells its version.
async fn version_of(chart: &Path, folder: &Path, version: &str) -> Result<PathBuf> {
    let (later, mut copy) = (folder.join(version), std::process::Command::new("cp"));
    copy.arg("-R").args([chart, &later]);
    output(copy, "").await?;
    for file in fs::read_dir(later.join("crd"))? {
        let path = file?.path();
        let mut crd = handover_packaging::objects(&fs::read_to_string(&path)?)?.remove(0);
        let names = &mut crd["spec"]["names"];
        names["shortNames"] = json!([format!("{version}{}", names["singular"].as_str().context("no singular")?)]);
        fs::write(path, crd.to_string())?;
    }
    Ok(later)
}

pub fn example_of(env: &TestEnv, name: &str) -> Result<(handover_lab::Objects, Value)> {
    let (objects, file) = match name {
        "ac-finalizer" => (env.objects("credentials.handover.dev/v1alpha1/credentialguards"), "examples/guard"),
        "kms-hsm" => (env.cluster().objects("kms.handover.dev/v1alpha1/etcdencryptions"), "etcd-encryption"),
        _ => (env.objects("attestation.handover.dev/v1alpha1/trustees"), "examples/external-trustee"),
    };
    Ok((objects, handover_packaging::read_yaml(&format!("deploy/{name}/{file}.yaml"))?))
}
