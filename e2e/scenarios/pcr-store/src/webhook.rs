//! An admission webhook that refuses or changes the controller's writes, as a policy engine would.

use std::{
    any::Any,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, ensure};
use axum::{Router, body::Bytes};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_lab::{TestEnv, http_stub, pki::Authority, registry::behind_tls, until};
use handover_runtime::lock;
use serde_json::{Value, json};

pub const REFUSAL: &str = "the policy says no";

pub enum Decision {
    Allow,
    Refuse,
    /// Answers only once another policy decides otherwise.
    Delay,
    /// Removes what is at this JSON pointer, if anything is.
    Strip(&'static str),
}

/// Decides by the resource, such as `trustees/status`, and the admission request.
type Policy = fn(&str, &Value) -> Decision;

/// Whether the name of the request's namespace ends so.
pub fn is_about(request: &Value, suffix: &str) -> bool {
    request["namespace"].as_str().is_some_and(|namespace| namespace.ends_with(suffix))
}

/// It allows everything until it is given a policy, and once it is dropped.
pub struct Webhook {
    policy: Arc<Mutex<Policy>>,
    _servers: Box<dyn Any>,
}

impl Webhook {
    /// Puts it in force in these namespaces, of which the first is the test's.
    pub async fn install(env: &TestEnv, namespaces: &[&str]) -> Result<Self> {
        let policy = Arc::new(Mutex::<Policy>::new(|_, _| Decision::Allow));
        let (current, authority) = (policy.clone(), Authority::new()?);
        let review = async move |body: Bytes| {
            let review: Value = serde_json::from_slice(&body).unwrap_or_default();
            let response = loop {
                let policy = *lock(&current);
                match answer(&review["request"], policy) {
                    Some(response) => break response,
                    None => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            };
            let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
            ([("content-type", "application/json")], review.to_string())
        };
        let (plain, server) = http_stub::serve(|_| Router::new().fallback(review)).await?;
        let (secure, tls) = behind_tls(plain, &authority.issue(&["127.0.0.1"])?).await?;
        let rule = |group: &str, resources: &[&str]| {
            let operations = ["CREATE", "UPDATE"];
            json!({"apiGroups": [group], "apiVersions": ["*"], "operations": operations, "resources": resources})
        };
        let names = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces});
        let webhook = json!({
            "name": "policy.example.com",
            "clientConfig": {"url": format!("https://{secure}"), "caBundle": STANDARD.encode(authority.certificate())},
            "rules": [
                rule("attestation.handover.dev", &["*/*"]),
                rule(pcr_store::upstream::GROUP, &["attestationkeys"]),
                rule("coordination.k8s.io", &["leases"]),
                rule("", &["configmaps", "services", "limitranges"]),
            ],
            "namespaceSelector": {"matchExpressions": [names]},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Ignore",
            "timeoutSeconds": 30,
        });
        let configurations = env.cluster().objects("admissionregistration.k8s.io/v1/mutatingwebhookconfigurations");
        configurations.create(&json!({"metadata": {"name": env.namespace()}, "webhooks": [webhook]})).await?;
        until("the webhook to be in force", async || {
            let probe = env.objects("v1/limitranges").create(&json!({"metadata": {"generateName": "probe-"}})).await;
            ensure!(probe.is_err_and(|error| format!("{error:#}").contains(REFUSAL)), "it is not asked");
            Ok(())
        })
        .await?;
        Ok(Self { policy, _servers: Box::new((server, tls)) })
    }

    pub fn enforce(&self, policy: Policy) {
        *lock(&self.policy) = policy;
    }
}

fn answer(request: &Value, policy: Policy) -> Option<Value> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let resource = [text(&request["resource"]["resource"]), text(&request["subResource"])].join("/");
    let decision = match resource.trim_end_matches('/') {
        "limitranges" => Decision::Refuse,
        resource if text(&request["userInfo"]["username"]).ends_with("pcr-store") => policy(resource, request),
        _ => Decision::Allow,
    };
    Some(match decision {
        Decision::Delay => return None,
        Decision::Refuse => {
            json!({"uid": request["uid"], "allowed": false, "status": {"code": 403, "message": REFUSAL}})
        }
        Decision::Strip(path) if request["object"].pointer(path).is_some() => {
            let patch = STANDARD.encode(json!([{"op": "remove", "path": path}]).to_string());
            json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch})
        }
        _ => json!({"uid": request["uid"], "allowed": true}),
    })
}
