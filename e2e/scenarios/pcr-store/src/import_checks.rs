//! What the import checks before it writes, and the rights that it needs.

use anyhow::{Context, Result, ensure};
use handover_lab::{TestEnv, manual, until, workspace};
use pcr_store::api::IMPORT_RECORD;
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, attestation_key},
    import::{import, offer, refused},
    operator::Operator,
    webhook::{Decision, REFUSAL, Webhook},
};

async fn nothing_is_written(fixture: &Fixture) -> Result<()> {
    let record = fixture.env.objects("v1/configmaps").find(IMPORT_RECORD).await?;
    ensure!(record.is_none() && fixture.images.list().await?.is_empty() && fixture.keys.list().await?.is_empty());
    Ok(())
}

pub async fn an_import_that_would_go_wrong_writes_nothing(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.launch().start().await?;
    let spec = json!({"publicTrusteeAddr": "kbs-service:8443", "trusteeKbsPort": 8443, "trusteeSecret": "tls"});
    let operator = Operator::install_with(&fixture, spec).await?;
    offer(&fixture, &operator, "os", 1).await?;
    operator.add_machine("azure").await?;
    let maps = env.objects("v1/configmaps");

    env.say("The kubeconfig's namespace has nothing of upstream's.");
    let elsewhere = env.neighbour("empty").await?;
    for command in ["import", "check-revert"] {
        let printed = refused(&elsewhere, &[command], "has nothing of the trusted-execution-clusters operator").await?;
        let named = printed.split_once("It is in: ").context("it names no namespace")?.1;
        ensure!(named.trim().split(", ").any(|name| name == env.namespace()), "{printed}");
        refused(env, &[command, "--namespace", ""], "a value is required for '--namespace").await?;
    }
    refused(env, &["check-revert"], "whatever you delete upstream denies its nodes at once").await?;
    ensure!(elsewhere.objects("v1/configmaps").find(IMPORT_RECORD).await?.is_none());

    refused(env, &["import", "--delete-old"], "nothing was deleted").await?;
    ensure!(maps.find("image-pcrs").await?.is_some() && maps.find("trustee-rv-data").await?.is_some());
    refused(env, &["import", "--again", "slip"], "no image of that name").await?;
    operator.secrets.delete("trustee-auth").await?;
    refused(env, &["import"], "trustee-auth").await?;
    fixture.share_admin_key().await?;
    let configure = async |text: &str| maps.patch("trustee-data", &json!({"data": {"kbs-config.toml": text}})).await;
    configure("http_server.certificate = \"/etc/tls/tls.crt\"").await?;
    refused(env, &["import"], "has no ca.crt").await?;
    nothing_is_written(&fixture).await?;

    env.say("Without that Secret at its installation, the operator serves plain HTTP.");
    configure("http_server.insecure_http = true\nattestation_token.insecure_header_jwk = true").await?;
    let report: Value = serde_json::from_str(&env.cli("pcr-store", &["import", "--dry-run", "-o", "json"], "").await?)?;
    let (platform, trustee) = (&report["manifests"][0], &report["manifests"][1]["spec"]);
    ensure!(platform["kind"] == "BootPlatform" && platform["metadata"]["name"] == "default", "{report}");
    ensure!(trustee["external"]["url"] == format!("http://kbs-service.{}.svc:8443", env.namespace()), "{report}");
    ensure!(report["notes"].to_string().contains("no matter who signed it"), "{report}");
    ensure!(trustee["requireTrustedKey"] == false, "the Machine on Azure would be locked out: {report}");
    nothing_is_written(&fixture).await?;

    env.say("An earlier release has deleted the operator's ConfigMaps.");
    maps.delete("image-pcrs").await?;
    maps.delete("trustee-rv-data").await?;
    refused(env, &["check-revert"], "After --delete-old").await?;
    ensure!(operator.replace_trustee().await.is_err(), "the operator does without them");
    manual::steps(env, "pcr-store/migrating.md#after---delete-old")?.run().await?;
    operator.replace_trustee().await?;
    ensure!(import(env, &["--dry-run"]).await? == ["ApprovedImage/os Recompute"]);
    Ok(())
}

pub async fn the_import_needs_only_the_role_of_the_guide_and_can_be_stopped(env: &TestEnv) -> Result<()> {
    // The webhook decides only for a name that ends so.
    const ACCOUNT: &str = "importer-of-pcr-store";
    let fixture = Fixture::new(env, Kind::LocalFs).await?;
    fixture.launch().start().await?.process().kill();
    env.expect_forbidden();
    let operator = Operator::install(&fixture).await?;
    for (name, number) in [("one", 1), ("two", 2)] {
        offer(&fixture, &operator, name, number).await?;
    }
    operator.register("node", &attestation_key()?.0).await?;

    let guide = fs_err::read_to_string(workspace::root().join("docs/pcr-store/migrating.md"))?;
    let role = guide.split("```yaml\n").nth(1).and_then(|rest| rest.split_once("```")).context("there is no Role")?.0;
    let role: Value = serde_saphyr::from_str(role)?;
    let mut reader = role.clone();
    for verbs in reader["rules"].as_array_mut().into_iter().flatten().filter_map(|rule| rule["verbs"].as_array_mut()) {
        verbs.retain(|verb| verb == "get" || verb == "list");
    }
    reader["rules"].as_array_mut().context("it has no rules")?.retain(|rule| rule["verbs"] != json!([]));
    let (roles, subject) =
        (env.objects("rbac.authorization.k8s.io/v1/roles"), format!("{}:{ACCOUNT}", env.namespace()));
    roles.apply(&reader).await?;
    env.kubectl(&["create", "serviceaccount", ACCOUNT], "").await?;
    env.kubectl(&["create", "rolebinding", ACCOUNT, "--role=pcr-store-import", "--serviceaccount", &subject], "")
        .await?;
    let token = env.kubectl(&["create", "token", ACCOUNT], "").await?;
    let kubeconfig = env.cluster().credentials.kubeconfig(env.cluster().address, token.trim(), env.namespace());
    let flag = format!("--kubeconfig={}", env.write("importer.kubeconfig", kubeconfig.to_string())?.display());
    let args = ["import", flag.as_str()];

    env.say("With only the Role's reads, it names the rights that are missing.");
    until("the Role to hold", async || refused(env, &args, "update approvedimages/status").await).await?;
    refused(env, &["check-revert", &flag], "going back would change").await?;
    nothing_is_written(&fixture).await?;

    env.say("With the whole Role, it is stopped at one write after another.");
    let webhook = Webhook::install(env, &[env.namespace()]).await?;
    webhook.enforce(|resource, _| refuse_if(resource == "configmaps"));
    roles.apply(&role).await?;
    until("the Role to hold", async || refused(env, &args, REFUSAL).await).await?;
    nothing_is_written(&fixture).await?;
    let stops: [fn(&str, &Value) -> Decision; 4] = [
        |resource, _| refuse_if(resource == "approvedimages"),
        |resource, request| {
            refuse_if(resource == "configmaps" && request["object"].to_string().contains("\"approved\""))
        },
        |resource, _| refuse_if(resource == "approvedimages/status"),
        |resource, _| refuse_if(resource == "attestationkeys"),
    ];
    for stop in stops {
        webhook.enforce(stop);
        let printed = refused(env, &args, REFUSAL).await?;
        ensure!(!printed.contains("kind: Trustee"), "half an import gives a Trustee to apply: {printed}");
    }
    webhook.enforce(|_, _| Decision::Allow);
    ensure!(env.cli("pcr-store", &args, "").await?.contains("kind: Trustee"));
    let images = fixture.images.list().await?;
    ensure!(images.len() == 2 && images.iter().all(|image| image["status"]["imported"] == true), "{images:?}");
    fixture.keys.get("ak-node").await?;
    fixture.describe_machines().await?;
    env.cli("pcr-store", &["check-revert", &flag], "").await.map(drop)
}

fn refuse_if(is_so: bool) -> Decision {
    if is_so { Decision::Refuse } else { Decision::Allow }
}
