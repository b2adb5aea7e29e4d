//! Kubernetes objects as plain JSON, which keeps scenarios close to the manifests that users write.

use anyhow::{Context, Result, ensure};
use http::{Method, Request};
use kube::Client;
use serde_json::{Value, json};

/// One collection, such as the Secrets of a namespace.
#[derive(Clone)]
pub struct Objects {
    client: Client,
    path: String,
}

impl Objects {
    /// `resource` is an API version and a plural, such as `v1/secrets` or `apps/v1/deployments`.
    pub fn new(client: Client, namespace: Option<&str>, resource: &str) -> Self {
        let (version, plural) = resource.rsplit_once('/').unwrap_or(("v1", resource));
        let root = if version.contains('/') { "apis" } else { "api" };
        let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
        Self { client, path: format!("/{root}/{version}{scope}/{plural}") }
    }

    /// Its plural, such as `secrets`.
    pub(crate) fn plural(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Creates an object.
    pub async fn create(&self, object: &Value) -> Result<Value> {
        self.send(Method::POST, "", "application/json", Some(object)).await
    }

    /// Posts to a subresource, such as `NAME/token`.
    pub async fn post(&self, subresource: &str, body: &Value) -> Result<Value> {
        self.send(Method::POST, &format!("/{subresource}"), "application/json", Some(body)).await
    }

    /// Creates or updates an object by server-side apply.
    pub async fn apply(&self, object: &Value) -> Result<Value> {
        let name = object["metadata"]["name"].as_str().context("the object has no name")?;
        let suffix = format!("/{name}?fieldManager=lab&force=true");
        self.send(Method::PATCH, &suffix, "application/apply-patch+yaml", Some(object)).await
    }

    /// Merges `patch` into an object, or into a subresource such as `NAME/status`.
    pub async fn patch(&self, name: &str, patch: &Value) -> Result<Value> {
        self.send(Method::PATCH, &format!("/{name}"), "application/merge-patch+json", Some(patch)).await
    }

    /// Dates the object's `managedFields` later than jiff can decode.
    pub async fn date_out_of_range(&self, name: &str) -> Result<()> {
        self.misdate(name, "9999-12-31T23:59:59Z").await
    }

    /// Sets the time of the object's first field manager, as any client that may write the object can.
    pub async fn misdate(&self, name: &str, time: &str) -> Result<()> {
        let mut managers = self.get(name).await?["metadata"]["managedFields"].take();
        // The apiserver ignores a write that changes nothing but these times.
        (managers[0]["manager"], managers[0]["time"]) = ("misdated".into(), time.into());
        let stored = self.patch(name, &json!({"metadata": {"managedFields": managers}})).await?;
        ensure!(
            stored["metadata"]["managedFields"].to_string().contains("misdated"),
            "the apiserver ignored the write"
        );
        Ok(())
    }

    /// Reads an object that must exist.
    pub async fn get(&self, name: &str) -> Result<Value> {
        self.send(Method::GET, &format!("/{name}"), "application/json", None).await
    }

    /// Reads an object that may not exist.
    pub async fn find(&self, name: &str) -> Result<Option<Value>> {
        match self.get(name).await {
            Err(error) if has_code(&error, 404) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Lists all objects.
    pub async fn list(&self) -> Result<Vec<Value>> {
        self.list_where("").await
    }

    /// Lists the objects that a query selects, such as `labelSelector=app=web`.
    pub async fn list_where(&self, query: &str) -> Result<Vec<Value>> {
        let mut list = self.send(Method::GET, &format!("?{query}"), "application/json", None).await?;
        Ok(serde_json::from_value::<Option<_>>(list["items"].take())?.unwrap_or_default())
    }

    /// Asks for an object's deletion.
    pub async fn delete(&self, name: &str) -> Result<()> {
        self.delete_with(name, &json!({})).await
    }

    /// Asks for an object's deletion, with DeleteOptions.
    pub async fn delete_with(&self, name: &str, options: &Value) -> Result<()> {
        self.send(Method::DELETE, &format!("/{name}"), "application/json", Some(options)).await.map(drop)
    }

    async fn send(&self, method: Method, suffix: &str, content_type: &str, body: Option<&Value>) -> Result<Value> {
        let uri = format!("{}{suffix}", self.path);
        let body = body.map(serde_json::to_vec).transpose()?.unwrap_or_default();
        let request = Request::builder().method(&method).uri(&uri).header("content-type", content_type).body(body)?;
        self.client.request(request).await.with_context(|| format!("{method} {uri}"))
    }
}

/// Whether the apiserver answered with this HTTP status.
pub(crate) fn has_code(error: &anyhow::Error, code: u16) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == code)
}
