//! The chains of `Trustee`. A namespace has one, so each object has a namespace and a verifier of its own.

use std::{
    any::Any,
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use axum::{
    Router,
    body::Bytes,
    http::{HeaderMap, Method, StatusCode, Uri},
};
use handover_lab::{
    Controller, Objects, TestEnv,
    chain::{Chain, Driver, Field, conditions_of},
    http_stub,
    pki::Authority,
    programs,
    registry::behind_tls,
    until,
};
use handover_runtime::lock;
use pcr_store::api::ACCEPT_DIFFERENCE;
use pcr_store::trustee::{
    policy::{self, ResourcePolicy},
    values::{ACCESS, KEYS},
};
use serde_json::{Value, json};
use trustee_double::{Kind, Version};

use crate::{
    fixture::{GROUP, attestation_key, object},
    verifier::{REAL, Verifier},
};

type Verifiers = Arc<Mutex<BTreeMap<String, Arc<Verifier>>>>;

/// Each object's verifier is at `/NAME` below `plain`, and below `secure` under the authority `ca`.
pub fn chains(plain: &str, secure: &str, ca: &str) -> Vec<Chain> {
    let (url, reference) = (format!("{plain}/$"), |name: &str| json!({"name": name}));
    let external = json!({"url": url, "adminKeySecretRef": reference("first")});
    let shared = object("Trustee", "$", json!({"external": external}));
    let mut owned = shared.clone();
    owned["spec"]["external"]["takeOver"] = true.into();
    let managed = |fields: Vec<Field>| {
        Chain::new(&object("Trustee", "$", json!({"managed": {"url": url, "plainHttp": true}})), fields)
    };
    let over_tls =
        |field| Chain::new(&object("Trustee", "$", json!({"managed": {"url": format!("{secure}/$")}})), [field]);
    let term = json!({"weight": 1, "podAffinityTerm": {"topologyKey": "zone"}});
    let affinity = json!({"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}});
    let toleration =
        json!({"key": "k", "operator": "Equal", "value": "v", "effect": "NoExecute", "tolerationSeconds": 1});
    let claims = json!({"claims": [{"name": "gpu", "request": "one"}]});
    // Earlier versions refuse `request` itself, before they look for the pod's claims.
    let no_such_claim = if programs::kubernetes_is_before("1.31") { "request" } else { "resourceClaims" };
    let resources = json!({"limits": {"cpu": 1}, "requests": {"memory": "64Mi"}});
    let connection = [
        Field::spec("external.url", format!("{secure}/$"), format!("{url}/"))
            .required()
            .broken("kbs", "should match")
            .broken(format!("{plain}/nobody"), "answered 404"),
        Field::spec("external.caBundle", ca, ca.repeat(2)).broken("not PEM", "cannot use the CA"),
        Field::spec("external.adminKeySecretRef.name", "second", "first").broken("absent", "cannot read Secret"),
        Field::switch("ignoreUpstreamKeys"),
        Field::annotation(ACCEPT_DIFFERENCE, "0123456789abcdef", "").odd("?"),
        Field::spec("external.issuer", "one", "another"),
        Field::spec("sharedResources", json!(["a/b/c"]), json!(["*/*/*"])).broken(json!(["a"]), "should match"),
    ];
    vec![
        Chain::new(&owned, connection).unseen(),
        Chain::new(&shared, [Field::switch("external.takeOver")]),
        Chain::new(&owned, [Field::switch("keepResourcePolicy")]),
        Chain::new(&owned, [Field::spec("requireTrustedKey", false, true)]),
        managed(vec![Field::spec("requestLimitBytes", 4 << 20, 8 << 20).broken(1, "4096")]),
        over_tls(Field::spec("managed.tlsSecretRef.name", "first", "second").broken("absent", "not found")),
        over_tls(Field::switch("managed.plainHttp")),
        managed(vec![Field::spec("managed.stopped", false, false).broken(true, "Stopped")]).unseen(),
        over_tls(
            Field::spec("managed.serverNames", json!(["kbs.example"]), json!(["::1"]))
                .broken(json!(["kbs:8080"]), "should match"),
        )
        .unseen(),
        managed(vec![
            Field::spec("managed.nodeSelector", json!({"kubernetes.io/arch": "s390x"}), json!({"pool": "infra"})),
            Field::spec("managed.affinity", affinity, json!({"podAffinity": {}}))
                .broken(json!({"nodeAfinity": {}}), "nodeAfinity"),
            Field::spec("managed.tolerations", json!([toleration]), json!([{"operator": "Exists"}])),
            Field::spec("managed.priorityClassName", "system-cluster-critical", "system-node-critical"),
        ]),
        managed(vec![Field::spec("managed.adminSchema", "Roles", "Personas").broken("Users", "Unsupported value")]),
        managed(vec![
            Field::spec("managed.claimRef.name", "first", "second").broken("No Name", "should match"),
            Field::spec("managed.runAsUser", 1000, 0).broken(-1, "runAsUser"),
            Field::spec("managed.imagePullSecrets", json!([reference("first")]), json!([reference("second")])),
            Field::spec("managed.resources", resources, json!({"limits": {"cpu": "2"}}))
                .broken(json!({"limits": {"cpu": "plenty"}}), "quantities must match")
                .broken(claims, no_such_claim),
        ]),
        managed(vec![
            Field::spec("managed.url", format!("{url}/"), url.as_str()).broken("kbs", "should match"),
            // The class counts only when the claim is made.
            Field::spec("managed.storageClassName", "fast", "slow"),
        ])
        .unseen(),
        Chain::new(&owned, [Field::spec("external.audience", "one", "another")]).unseen(),
    ]
}

pub struct Trustees {
    env: TestEnv,
    controller: Controller,
    verifiers: Verifiers,
    key: String,
    _servers: Box<dyn Any>,
}

impl Trustees {
    pub async fn start(env: &TestEnv) -> Result<(Self, Vec<Chain>)> {
        let (verifiers, authority) = (Verifiers::default(), Authority::new()?);
        let (known, http) = (verifiers.clone(), reqwest::Client::builder().no_proxy().build()?);
        let relay = async move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
            let (name, path) = uri.path()[1..].split_once('/').ok_or(StatusCode::NOT_FOUND)?;
            let address = lock(&known).get(name).ok_or(StatusCode::NOT_FOUND)?.address;
            let request = http.request(method, format!("http://{address}/{path}")).headers(headers).body(body);
            let reply = request.send().await.map_err(|_| StatusCode::BAD_GATEWAY)?;
            Ok::<_, StatusCode>((
                reply.status(),
                reply.headers().clone(),
                reply.bytes().await.map_err(|_| StatusCode::BAD_GATEWAY)?,
            ))
        };
        let (plain, front) = http_stub::serve(|_| Router::new().fallback(relay)).await?;
        let (secure, tls) = behind_tls(plain, &authority.issue(&["127.0.0.1"])?).await?;
        let launch = env.controller("pcr-store").cluster_wide();
        let controller = launch.value("trusteeImage", json!("registry.example/kbs:v0.20.0")).start().await?;
        let mut chains = chains(&format!("http://{plain}"), &format!("https://{secure}"), &authority.certificate());
        // The last sets an audience, which v0.20.0 refuses.
        chains.pop_if(|_| matches!(*REAL, Some((_, Version::V0_20))));
        let (env, key) = (env.clone(), attestation_key()?.0);
        Ok((Self { env, controller, verifiers, key, _servers: Box::new((front, tls)) }, chains))
    }

    /// No series outlives the last object of its namespace.
    pub async fn ensure_nothing_lingers(&self) -> Result<()> {
        let name = lock(&self.verifiers).keys().next().cloned().context("there is no Trustee")?;
        self.objects(&name, &format!("{GROUP}/attestationkeys")).delete("key").await?;
        self.collection("", &name).delete(&name).await?;
        until("its series to go", async || {
            let metrics = self.controller.get("/metrics").await?;
            let left = Vec::from_iter(metrics.lines().filter(|line| line.contains(&name)));
            ensure!(left.is_empty(), "there are {left:?}");
            Ok(())
        })
        .await
    }

    fn objects(&self, namespace: &str, resource: &str) -> Objects {
        self.env.cluster().objects_in(namespace, resource)
    }
}

impl Driver for Trustees {
    fn collection(&self, _: &str, name: &str) -> Objects {
        self.objects(name, &format!("{GROUP}/trustees"))
    }

    async fn create(&self, name: &str, manifest: &Value) -> Result<()> {
        let verifier = Arc::new(Verifier::new(&self.env, Kind::Memory)?);
        verifier.restart().await?;
        verifier.set_policy("attestation", &policy::attestation()).await?;
        verifier.set_policy("resource", &ResourcePolicy::printed().text).await?;
        let admin = lock(&verifier.admin).private.clone();
        self.env.register_secret(admin.lines().nth(1).context("the key has no body")?);
        lock(&self.verifiers).insert(name.to_owned(), verifier);
        self.env.cluster().create_namespace(name).await?;
        for secret in ["first", "second"] {
            let data = json!({"private.key": admin, "tls.crt": secret});
            self.objects(name, "v1/secrets").create(&json!({"metadata": {"name": secret}, "stringData": data})).await?;
        }
        let key = object("AttestationKey", "key", json!({"publicKey": self.key}));
        self.objects(name, &format!("{GROUP}/attestationkeys")).create(&key).await?;
        self.collection("", name).apply(manifest).await.map(drop)
    }

    /// Of an external one, what it holds. Of a managed one, whose pod runs nothing here, the objects.
    async fn observe(&self, kind: &str, name: &str) -> Result<Value> {
        let trustee = self.collection(kind, name).get(name).await?;
        let conditions = conditions_of(&trustee)?;
        if trustee["spec"]["managed"].is_null() {
            ensure!(conditions[0].starts_with("Ready=True"), "{conditions:?}");
            let verifier = lock(&self.verifiers).get(name).cloned().context("it has no verifier")?;
            return Ok(json!([conditions, verifier.read(KEYS).await?, verifier.read(ACCESS).await?]));
        }
        ensure!(conditions[1].starts_with("Deployed=True"), "{conditions:?}");
        let own = format!("{name}-kbs");
        let pod = self.objects(name, "apps/v1/deployments").get(&own).await?["spec"]["template"]["spec"].take();
        Ok(json!([pod, self.objects(name, "v1/configmaps").get(&own).await?["data"]["kbs-config.toml"]]))
    }
}
