//! Has the real apiserver answer 429, by a FlowSchema whose priority level has no free seat.

use std::io;

use anyhow::{Result, ensure};
use futures::stream;
use reqwest::{Body, Certificate, Method, RequestBuilder, StatusCode};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use crate::{TestEnv, until};

const VERSION: &str = "flowcontrol.apiserver.k8s.io/v1";

/// Throttling of the service accounts of one test. The apiserver's `Retry-After` starts at 1 s, and grows up to 32 s
/// while requests go on arriving.
#[must_use]
pub struct Throttling<'a> {
    env: &'a TestEnv,
    user: User,
    _seat: AbortOnDropHandle<()>,
}

impl<'a> Throttling<'a> {
    /// Throttles these verbs on these resources, where `*` is any, and waits until that is in force.
    pub async fn start(env: &'a TestEnv, verbs: &[&str], resources: &[&str]) -> Result<Self> {
        let (cluster, name, user) = (env.cluster(), env.namespace(), User::of(env)?);
        let binding = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": user.name},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "User", "name": user.name}],
        });
        env.objects("rbac.authorization.k8s.io/v1/rolebindings").apply(&binding).await?;
        let limited = json!({
            "nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"},
        });
        let level = json!({
            "apiVersion": VERSION, "kind": "PriorityLevelConfiguration", "metadata": {"name": name},
            "spec": {"type": "Limited", "limited": limited},
        });
        cluster.objects(&format!("{VERSION}/prioritylevelconfigurations")).apply(&level).await?;
        let rule = |subject, verbs: &[&str], resources: &[&str]| {
            json!({"subjects": [subject], "resourceRules": [{
                "verbs": verbs, "apiGroups": ["*"], "resources": resources, "namespaces": ["*"], "clusterScope": true,
            }]})
        };
        let accounts = json!({"kind": "ServiceAccount", "serviceAccount": {"namespace": name, "name": "*"}});
        let occupier = json!({"kind": "User", "user": {"name": user.name}});
        let rules = [rule(accounts, verbs, resources), rule(occupier, &["*"], &["*"])];
        let schema = json!({
            "apiVersion": VERSION, "kind": "FlowSchema", "metadata": {"name": name},
            "spec": {"priorityLevelConfiguration": {"name": name}, "matchingPrecedence": 50, "rules": rules},
        });
        let schema = cluster.objects(&format!("{VERSION}/flowschemas")).apply(&schema).await?;
        until("the FlowSchema to apply", async || {
            let answer = user.request(Method::GET).send().await?.error_for_status()?;
            let applied = answer.headers().get("x-kubernetes-pf-flowschema-uid").and_then(|uid| uid.to_str().ok());
            ensure!(applied == schema["metadata"]["uid"].as_str(), "another applies");
            Ok(())
        })
        .await?;
        let _seat = AbortOnDropHandle::new(tokio::spawn(user.clone().occupy_seat()));
        // The first 429 may be caused by another client's request, before ours has taken the seat.
        for _ in 0..2 {
            user.is_answered(StatusCode::TOO_MANY_REQUESTS).await?;
        }
        Ok(Self { env, user, _seat })
    }

    /// Ends it, and waits until the apiserver answers again.
    pub async fn end(self) -> Result<()> {
        self.env.cluster().objects(&format!("{VERSION}/flowschemas")).delete(self.env.namespace()).await?;
        self.user.is_answered(StatusCode::OK).await
    }
}

/// Shares the priority level with the service accounts.
#[derive(Clone)]
struct User {
    name: String,
    http: reqwest::Client,
    url: String,
    token: String,
}

impl User {
    fn of(env: &TestEnv) -> Result<Self> {
        let (cluster, namespace) = (env.cluster(), env.namespace());
        let authority = Certificate::from_pem(cluster.credentials.authority.certificate().as_bytes())?;
        Ok(Self {
            name: format!("occupier-{namespace}"),
            http: reqwest::Client::builder().no_proxy().tls_certs_only([authority]).build()?,
            url: format!("https://{}/api/v1/namespaces/{namespace}/limitranges", cluster.address),
            token: cluster.credentials.admin_token.clone(),
        })
    }

    fn request(&self, method: Method) -> RequestBuilder {
        self.http.request(method, &self.url).bearer_auth(&self.token).header("impersonate-user", &self.name)
    }

    /// Even a level without seats runs one request at a time. This is that request: its body never ends.
    async fn occupy_seat(self) {
        loop {
            let body = Body::wrap_stream(stream::pending::<io::Result<Vec<u8>>>());
            _ = self.request(Method::POST).header("content-type", "application/json").body(body).send().await;
        }
    }

    async fn is_answered(&self, wanted: StatusCode) -> Result<()> {
        until(&format!("the apiserver to answer {wanted}"), async || {
            let status = self.request(Method::GET).send().await?.status();
            ensure!(status == wanted, "it answers {status}");
            Ok(())
        })
        .await
    }
}
