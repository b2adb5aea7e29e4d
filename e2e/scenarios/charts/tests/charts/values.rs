//! Values that must be taken, and values that must be refused.

use anyhow::{Result, ensure};
use handover_lab::{Scenario, TestEnv, chart, scenarios};
use handover_packaging::{NAMES, helm::find, read_yaml};
use serde_json::{Value, json};

use crate::{dry_run, items, no_rule, of_kind, refused, stream};

pub fn all() -> Vec<Scenario> {
    scenarios![no_rule =>
        ordinary_values_reach_objects_that_the_apiserver_takes,
        wrong_values_are_refused_by_name,
        the_extras_are_off_until_asked_for,
        a_network_policy_admits_only_the_scrapers_that_are_named,
        each_monitor_finds_its_own_pods_and_their_port,
    ]
}

async fn ordinary_values_reach_objects_that_the_apiserver_takes(env: &TestEnv) -> Result<()> {
    let on_pod = json!({
        "imagePullSecrets": [{"name": "login"}],
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "tolerations": [{"key": "infra", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 1, "preference": {"matchExpressions": [{"key": "infra", "operator": "Exists"}]}},
        ]}},
        "volumes": [{"name": "ca", "configMap": {"name": "ca"}}],
    });
    let mut values = json!({
        "replicaCount": 3,
        "image": {"repository": "registry.example:5000/team/it", "tag": 20_260_101, "pullPolicy": "Always"},
        "log": {"format": "json", "level": "debug"},
        "serviceAccount": {"name": "mine", "annotations": {"example.com/role": "a"}},
        "resources": {"limits": {"cpu": 1, "memory": "1Gi"}},
        "podSecurityContext": {"runAsUser": 1_000_680_000},
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
        "podLabels": {"team": "a", "app.kubernetes.io/name": "not taken"},
        "podAnnotations": {"example.com/scrape": "true"},
        "extraArgs": ["--lease-duration=30s"],
        "extraEnv": [{"name": "SSL_CERT_FILE", "value": "/ca/ca.crt"}],
        "volumeMounts": [{"name": "ca", "mountPath": "/ca"}],
        "proxy": {"https": "http://proxy.example:3128", "noProxy": ".svc,10.0.0.0/8"},
        "podDisruptionBudget": {"enabled": true, "maxUnavailable": "50%"},
        "networkPolicy": {"enabled": true, "metricsFrom": [{"namespaceSelector": {}}], "egress": [{"ports": [{"port": 443}]}]},
        "global": {"of": "a parent chart"},
    });
    let on_pod = on_pod.as_object().into_iter().flatten();
    on_pod.clone().for_each(|(key, value)| values[key] = value.clone());
    for name in NAMES {
        let mut objects = chart::render(env, name, &values).await?;
        objects.retain(|object| object["kind"] != "ConsumerProfile");
        dry_run(env, &stream(&objects)).await?;

        let deployment = &find(&objects, "Deployment")?["spec"];
        let (metadata, pod) = (&deployment["template"]["metadata"], &deployment["template"]["spec"]);
        let container = &pod["containers"][0];
        let budget = &find(&objects, "PodDisruptionBudget")?["spec"];
        let variables: Value = items(&container["env"]).map(|variable| variable["name"].clone()).collect();
        let expected = [
            (&deployment["replicas"], &values["replicaCount"]),
            (&metadata["annotations"], &values["podAnnotations"]),
            (&metadata["labels"]["team"], &json!("a")),
            (&pod["serviceAccountName"], &json!("mine")),
            (&pod["securityContext"]["runAsUser"], &values["podSecurityContext"]["runAsUser"]),
            (&pod["topologySpreadConstraints"][0]["labelSelector"], &deployment["selector"]),
            (&container["image"], &json!("registry.example:5000/team/it:20260101")),
            (&container["resources"]["limits"], &values["resources"]["limits"]),
            (&container["volumeMounts"], &values["volumeMounts"]),
            (&variables, &json!(["SSL_CERT_FILE", "HTTPS_PROXY", "NO_PROXY"])),
            (&budget["selector"], &deployment["selector"]),
            (&budget["maxUnavailable"], &json!("50%")),
        ];
        for (found, wanted) in expected.into_iter().chain(on_pod.clone().map(|(key, value)| (&pod[key], value))) {
            ensure!(found == wanted, "{name} has {found} for {wanted}");
        }
        for flag in ["--leader-elect", "--log-format=json", "--lease-duration=30s"] {
            ensure!(items(&container["args"]).any(|arg| arg == flag), "{name} lacks {flag}");
        }
    }
    Ok(())
}

async fn wrong_values_are_refused_by_name(env: &TestEnv) -> Result<()> {
    for name in NAMES {
        refused(chart::render(env, name, &json!({"replicas": 2})).await, "replicas")?;
    }
    let (on, off) = (json!({"enabled": true}), json!({"enabled": false}));
    for (name, values, cause) in [
        ("cert-rotation", json!({"image": {"tags": "1"}}), "tags"),
        ("cert-rotation", json!({"image": {"digest": "latest"}}), "digest"),
        ("cert-rotation", json!({"log": {"level": "loud"}}), "level"),
        ("cert-rotation", json!({"replicaCount": "two"}), "replicaCount"),
        ("cert-rotation", json!({"namespaces": [""]}), "namespaces"),
        ("cert-rotation", json!({"podLabels": {"tier": 1}}), "podLabels"),
        ("cert-rotation", json!({"replicaCount": 2, "leaderElection": off}), "needs leaderElection.enabled"),
        ("cert-rotation", json!({"serviceAccount": {"create": false}}), "serviceAccount.name is needed"),
        ("cert-rotation", json!({"serviceMonitor": on, "podMonitor": on}), "scrape each replica twice"),
        ("cert-rotation", json!({"prometheusRule": {"enabled": true, "disabled": ["Typo"]}}), "names Typo"),
        ("ac-finalizer", json!({"profiles": {"disabled": ["typo"]}}), "names typo"),
        ("kms-hsm", json!({"encryptedResources": ["*.*"]}), "encryptedResources"),
        ("kms-hsm", json!({"agent": {"socket": "/a"}}), "socket"),
    ] {
        refused(chart::render(env, name, &values).await, cause)?;
    }
    Ok(())
}

async fn the_extras_are_off_until_asked_for(env: &TestEnv) -> Result<()> {
    for name in NAMES {
        let objects = chart::render(env, name, &json!({"rbac": {"create": false}})).await?;
        let extras = ["ServiceMonitor", "PodMonitor", "PrometheusRule", "NetworkPolicy", "PodDisruptionBudget"];
        for kind in extras.into_iter().chain(["Role", "ClusterRole"]) {
            ensure!(find(&objects, kind).is_err(), "{name} has a {kind}");
        }
        for object in objects {
            ensure!(object["metadata"]["labels"]["app.kubernetes.io/name"] == name, "{object}");
        }
    }
    Ok(())
}

/// No network plugin runs here, so this reads the policies as the apiserver stores them.
async fn a_network_policy_admits_only_the_scrapers_that_are_named(env: &TestEnv) -> Result<()> {
    let scrapers = json!([{"podSelector": {"matchLabels": {"app": "prometheus"}}}]);
    let admitted = json!([{"from": scrapers, "ports": [{"port": "admin", "protocol": "TCP"}]}]);
    for name in NAMES {
        for (from, ingress) in [(&scrapers, &admitted), (&json!([]), &Value::Null), (&Value::Null, &Value::Null)] {
            let values = json!({"networkPolicy": {"enabled": true, "metricsFrom": from}});
            let objects = chart::render(env, name, &values).await?;
            find(&objects, "NetworkPolicy")?;
            for policy in of_kind(&objects, "NetworkPolicy") {
                let stored = env.objects("networking.k8s.io/v1/networkpolicies").apply(policy).await?;
                ensure!(
                    stored["spec"]["policyTypes"][0] == "Ingress" && stored["spec"]["ingress"] == *ingress,
                    "{stored}"
                );
            }
        }
        let unscraped = json!({"networkPolicy": {"enabled": true}, "serviceMonitor": {"enabled": true}});
        refused(chart::render(env, name, &unscraped).await, "networkPolicy.metricsFrom")?;
    }
    Ok(())
}

async fn each_monitor_finds_its_own_pods_and_their_port(env: &TestEnv) -> Result<()> {
    for (name, monitor) in NAMES.into_iter().flat_map(|name| [(name, "serviceMonitor"), (name, "podMonitor")]) {
        let values = json!({monitor: {"enabled": true, "labels": {"prometheus": "main"}}});
        let objects = chart::render(env, name, &values).await?;
        let mut pods: Vec<Value> = vec![read_yaml("deploy/kms-hsm/static-pod.yaml")?];
        for workload in of_kind(&objects, "Deployment").chain(of_kind(&objects, "DaemonSet")) {
            let mut pod = workload["spec"]["template"].clone();
            pod["metadata"]["namespace"] = workload["metadata"]["namespace"].clone();
            pods.push(pod);
        }
        let services: Vec<_> = of_kind(&objects, "Service").cloned().collect();
        let mut jobs = Vec::new();
        for (kind, targets, endpoints, ports) in [
            ("ServiceMonitor", &services, "endpoints", "/spec/ports"),
            ("PodMonitor", &pods, "podMetricsEndpoints", "/spec/containers/0/ports"),
        ] {
            for monitor in of_kind(&objects, kind) {
                let (spec, endpoint) = (&monitor["spec"], &monitor["spec"][endpoints][0]);
                let found: Vec<_> = targets.iter().filter(|target| selects(spec, &target["metadata"])).collect();
                let [target] = found[..] else { anyhow::bail!("{monitor} finds {found:?}") };
                let mut ports = target.pointer(ports).into_iter().flat_map(items);
                ensure!(ports.any(|port| port["name"] == endpoint["port"]), "{monitor} names no port of {target}");
                ensure!(endpoint["honorLabels"] == true && monitor["metadata"]["labels"]["prometheus"] == "main");
                jobs.extend(endpoint["relabelings"][0]["replacement"].as_str());
            }
        }
        jobs.sort_unstable();
        let expected: &[&str] = if name == "kms-hsm" { &[name, "kms-hsm-agent", "kms-hsm-plugin"] } else { &[name] };
        ensure!(jobs == expected, "{name} scrapes {jobs:?}");
    }
    Ok(())
}

fn selects(monitor: &Value, metadata: &Value) -> bool {
    let mut labels = monitor["selector"]["matchLabels"].as_object().into_iter().flatten();
    monitor["namespaceSelector"]["matchNames"][0] == metadata["namespace"]
        && labels.all(|(key, value)| metadata["labels"][key] == *value)
}
