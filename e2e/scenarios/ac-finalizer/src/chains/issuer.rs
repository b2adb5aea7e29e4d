//! The chains of `ApplicationCredential`. Each object has a Keystone user of its own.

use std::{collections::BTreeMap, sync::Mutex};

use anyhow::{Context, Result, ensure};
use handover_lab::{
    Objects, TestEnv,
    chain::{Chain, Driver, Field, conditions_of},
    keystone::{Keystone, User},
};
use handover_runtime::{CLAIM, lock};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::fixture::{API, Fixture, finalizers, items, key, text};

const RENEW: &str = "credentials.handover.dev/renew";

pub fn chains() -> Vec<Chain> {
    let base = |login: Value| {
        let spec = json!({"authSecretRef": login, "target": {"name": "$-a"}, "revoke": "WhenUnused"});
        json!({"apiVersion": API, "kind": "ApplicationCredential", "metadata": {"name": "$"}, "spec": spec})
    };
    let together = |fields: Vec<Field>| Chain::new(&base(json!({"name": "$-login"})), fields);
    let chain = |field| together(vec![field]);
    let rule = |method: &str| json!([{"service": "compute", "method": method, "path": "/v2.1/servers"}]);
    let template = |key: &str, text: &str| json!({key: text});
    let cloud = Field::spec("authSecretRef.cloud", "second", "third")
        .broken(Value::Null, "set authSecretRef.cloud")
        .broken("absent", "there is no cloud");
    vec![
        chain(Field::spec("authSecretRef.name", "$-spare", "$-login").required().broken("absent", "does not exist")),
        Chain::new(&base(json!({"name": "$-several", "cloud": "first"})), [cloud]),
        chain(Field::spec("roles", json!(["reader"]), json!(["member"])).broken(json!(["nonesuch"]), "nonesuch")),
        chain(Field::spec("accessRules", rule("GET"), rule("POST")).broken(rule("FETCH"), "should match")),
        chain(Field::switch("unrestricted")),
        chain(Field::spec("lifetime", "90h", "5d").broken("soon", "should match").broken("1s", "at least 5s")),
        chain(Field::spec("renewBefore", "100h", "200h").broken("9999h", "less than lifetime")),
        chain(Field::spec("target.name", "$-b", "$-c").required().broken("$-spare", "TargetConflict")),
        chain(Field::switch("target.immutable")),
        chain(Field::switch("target.env")),
        chain(
            Field::spec("target.templates", template("a.conf", "{{ cloud }}"), template("b.conf", "{{ auth_url }}"))
                .broken(template("a.conf", "{{ oops"), "syntax error"),
        ),
        chain(Field::spec("target.cloud", "mine", "yours")),
        chain(Field::spec("target.caFile", "/etc/a.pem", "/etc/b.pem")),
        chain(Field::annotation(RENEW, "1", "2").odd("")).unseen(),
        chain(Field::annotation(CLAIM, "another-namespace", "yet-another").odd("")).unseen(),
        // These bear only on what happens at a rotation, a conflict or a deletion.
        together(vec![
            Field::switch("target.adopt"),
            Field::switch("restartConsumers"),
            Field::spec("revoke", "AtExpiry", "WhenUnused").broken("Never", "Unsupported value"),
            Field::spec("deletionPolicy", "Orphan", "Revoke").broken("Keep", "Unsupported value"),
            Field::spec("suspend", false, true),
        ])
        .unseen(),
    ]
}

pub struct Issuing {
    fixture: Fixture,
    keystone: &'static Keystone,
    users: Mutex<BTreeMap<String, User>>,
}

impl Issuing {
    pub async fn start(env: &TestEnv) -> Result<Self> {
        let fixture = Fixture::of(env);
        let issuer = fixture.launch().value("issuer", json!({"enabled": true})).start();
        let (_, keystone) = tokio::try_join!(issuer, Keystone::shared())?;
        Ok(Self { fixture, keystone, users: Mutex::default() })
    }

    /// Its Secrets: whether each login is held, and the content of each that was issued.
    async fn secrets(&self, name: &str) -> Result<Value> {
        let mut found = json!({});
        for login in self.fixture.secrets().list_where(&format!("labelSelector=login={name}")).await? {
            found[text(&login["metadata"]["name"])] = json!(finalizers(&login));
        }
        let issued = self.fixture.secrets().list_where("labelSelector=credentials.handover.dev/issued").await?;
        for secret in issued.iter().filter(|secret| text(&secret["metadata"]["name"]).starts_with(name)) {
            let (id, password) = (key(secret, "AC_ID")?, key(secret, "AC_SECRET")?);
            let mut content = json!({"immutable": secret["immutable"]});
            for entry in secret["data"].as_object().into_iter().flat_map(|data| data.keys()) {
                content[entry] = key(secret, entry)?.replace(&id, "ID").replace(&password, "SECRET").into();
            }
            found[text(&secret["metadata"]["name"])] = content;
        }
        Ok(found)
    }

    async fn in_keystone(&self, name: &str) -> Result<Vec<Value>> {
        let user = lock(&self.users).get(name).cloned().context("it has no user")?;
        let describe = |credential: &Value| {
            let mut roles = Vec::from_iter(items(&credential["roles"]).map(|role| text(&role["name"])));
            roles.sort_unstable();
            let rules = Vec::from_iter(items(&credential["access_rules"]).map(|rule| &rule["method"]));
            json!([credential["id"], roles, rules, credential["unrestricted"]])
        };
        Ok(self.keystone.credentials(&user).await?.iter().map(describe).collect())
    }
}

impl Driver for Issuing {
    fn collection(&self, _: &str, _: &str) -> Objects {
        self.fixture.objects(&format!("{API}/applicationcredentials"))
    }

    async fn create(&self, name: &str, object: &Value) -> Result<()> {
        let user = self.keystone.create_user().await?;
        self.fixture.env.register_secret(&user.password);
        let url = format!("http://{}", self.keystone.address);
        let auth =
            json!({"auth_url": url, "user_id": user.id, "password": user.password, "project_id": user.project_id});
        for (suffix, clouds) in [("login", 1), ("spare", 1), ("several", 3)] {
            let clouds = ["first", "second", "third"].into_iter().take(clouds);
            let file = json!({"clouds": Value::from_iter(clouds.map(|cloud| (cloud, json!({"auth": auth}))))});
            let metadata = json!({"name": format!("{name}-{suffix}"), "labels": {"login": name}});
            let data = json!({"clouds.yaml": file.to_string()});
            self.fixture.secrets().create(&json!({"metadata": metadata, "stringData": data})).await?;
        }
        lock(&self.users).insert(name.to_owned(), user);
        self.collection("", name).apply(object).await.map(drop)
    }

    async fn observe(&self, kind: &str, name: &str) -> Result<Value> {
        let resource = self.collection(kind, name).get(name).await?;
        let (status, conditions) = (&resource["status"], conditions_of(&resource)?);
        let (current, request) = (&status["current"], &resource["metadata"]["annotations"][RENEW]);
        let is_settled = conditions[0].starts_with("Ready=True")
            && conditions[0].contains(text(&current["id"]))
            && (request.is_null() || *request == status["lastHandledRenew"])
            && (status["previous"].is_null() && status["pending"].is_null());
        ensure!(is_settled, "{status}");
        let second = |time: &Value| text(time).parse().map(Timestamp::as_second);
        let hours_left = |at| anyhow::Ok((second(&current["expiresAt"])? - second(at)? + 1800) / 3600);
        let state = json!({
            "conditions": conditions,
            "hours": [hours_left(&current["issuedAt"])?, hours_left(&status["renewAt"])?],
            "secrets": self.secrets(name).await?,
            "keystone": self.in_keystone(name).await?,
        });
        // An immutable Secret's name ends as its credential's does.
        let unique = text(&current["name"]).rsplit('.').next().unwrap_or_default();
        Ok(serde_json::from_str(&state.to_string().replace(text(&current["id"]), "ID").replace(unique, "UNIQUE"))?)
    }
}
