//! What the charts' pods and service accounts may do.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, chart, scenarios};
use handover_packaging::NAMES;
use serde_json::{Value, json};

use crate::{admit, items, no_rule, of_kind, refused, restrict};

pub fn all() -> Vec<Scenario> {
    scenarios![no_rule =>
        every_pod_is_restricted_but_for_what_the_agent_must_reach,
        listed_namespaces_leave_no_right_on_a_namespaced_kind_elsewhere,
        no_chart_grants_more_than_its_controller_needs,
    ]
}

async fn every_pod_is_restricted_but_for_what_the_agent_must_reach(env: &TestEnv) -> Result<()> {
    restrict(env).await?;
    for name in NAMES {
        let objects = chart::render(env, name, &json!({})).await?;
        let pod = chart::pod_spec(&objects, "Deployment")?;
        admit(env, pod).await?;
        ensure!(pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"] == true);
        ensure!(!pod.to_string().contains("runAsUser"), "{name} fixes a user id, which OpenShift would refuse");
    }
    let mut agent = chart::pod_spec(&chart::render(env, "kms-hsm", &json!({})).await?, "DaemonSet")?.clone();
    refused(admit(env, &agent).await, "hostPath")?;
    env.say("Without its folders, and the user that owns them, the agent is restricted too.");
    agent["volumes"] =
        ["keyring", "socket", "encryption-config"].map(|name| json!({"name": name, "emptyDir": {}})).into();
    agent["securityContext"]["runAsUser"] = json!(1);
    agent["securityContext"]["runAsNonRoot"] = json!(true);
    admit(env, &agent).await
}

async fn listed_namespaces_leave_no_right_on_a_namespaced_kind_elsewhere(env: &TestEnv) -> Result<()> {
    let served = format!("{}-served", env.namespace());
    env.cluster().create_namespace(&served).await?;
    // Profiles and definitions are cluster-scoped, so no Role can grant them.
    for (name, cluster_wide, verb) in [
        ("cert-rotation", json!([]), "get"),
        ("ac-finalizer", json!(["consumerprofiles", "customresourcedefinitions"]), "patch"),
        ("pcr-store", json!(["customresourcedefinitions", "namespaces"]), "get"),
    ] {
        let objects = install(env, name, json!({"namespaces": [served, served]})).await?;
        let rules = of_kind(&objects, "ClusterRole").flat_map(|role| items(&role["rules"]));
        let resources: Value = rules.flat_map(|rule| items(&rule["resources"])).cloned().collect();
        ensure!(resources == cluster_wide, "{name} has a ClusterRole for {resources}");
        let may = async |namespace| may(env, &account(env, name), namespace, &format!("{verb} secrets")).await;
        ensure!([may(&served).await?, may("default").await?, may(env.namespace()).await?] == [true, false, false]);
    }
    refused(chart::render(env, "kms-hsm", &json!({"namespaces": [served]})).await, "namespaces")
}

async fn no_chart_grants_more_than_its_controller_needs(env: &TestEnv) -> Result<()> {
    for name in NAMES {
        let objects = install(env, name, json!({})).await?;
        let rules = objects.iter().flat_map(|object| items(&object["rules"])).cloned().collect::<Value>().to_string();
        for word in ["*", "rbac.authorization", "escalate", "impersonate", "deletecollection", "pods/", "/token"] {
            ensure!(!rules.contains(word), "{name} grants {word}");
        }
        let (account, own) = (account(env, name), env.namespace());
        ensure!(may(env, &account, own, &format!("update leases.coordination.k8s.io {account}")).await?);
        ensure!(!may(env, &account, own, "update leases.coordination.k8s.io another").await?);
    }
    for (name, allowed, denied) in [
        ("cert-rotation", "patch deployments.apps", ["patch secrets", "create secrets", "delete pods"]),
        ("ac-finalizer", "patch secrets", ["create secrets", "delete secrets", "patch deployments.apps"]),
        ("kms-hsm", "patch secrets", ["create secrets", "delete secrets", "list configmaps"]),
        ("kms-hsm-agent", "get etcdencryptions.kms.handover.dev", ["get secrets", "list secrets", "get nodes"]),
        ("pcr-store", "get secrets", ["list secrets", "delete secrets", "delete persistentvolumeclaims"]),
    ] {
        let account = account(env, name);
        ensure!(may(env, &account, "default", allowed).await?, "{name} may not {allowed}");
        for request in denied {
            ensure!(!may(env, &account, "default", request).await?, "{name} may {request}");
        }
    }
    Ok(())
}

async fn install(env: &TestEnv, name: &str, values: Value) -> Result<Vec<Value>> {
    let mut objects = chart::render(env, name, &values).await?;
    objects.retain(|object| object["kind"] != "CustomResourceDefinition");
    chart::install_rights(env, &objects).await?;
    Ok(objects)
}

fn account(env: &TestEnv, name: &str) -> String {
    format!("{}-{name}", env.namespace())
}

/// Asks the apiserver about `VERB RESOURCE[.GROUP] [NAME]`.
async fn may(env: &TestEnv, account: &str, namespace: &str, request: &str) -> Result<bool> {
    let words: Vec<_> = request.split(' ').collect();
    let (resource, group) = words[1].split_once('.').unwrap_or((words[1], ""));
    let review = json!({"spec": {
        "user": format!("system:serviceaccount:{}:{account}", env.namespace()),
        "resourceAttributes":
            {"namespace": namespace, "verb": words[0], "group": group, "resource": resource, "name": words.get(2)},
    }});
    let reviews = env.cluster().objects("authorization.k8s.io/v1/subjectaccessreviews");
    Ok(reviews.create(&review).await?["status"]["allowed"] == true)
}
