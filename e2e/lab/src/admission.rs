//! A mutating admission webhook on loopback, which the real apiserver calls for one namespace.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result};
use axum::{Router, body::Bytes, routing::post, serve::Listener};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::task::AbortOnDropHandle;

use crate::{TestEnv, until};

/// Once this is dropped, everything is admitted as it is.
pub struct Webhook {
    _server: AbortOnDropHandle<()>,
}

impl Webhook {
    /// Has `mutate` edit each update of `plural` in the test's namespace, and waits until the apiserver calls it.
    pub async fn install(env: &TestEnv, plural: &str, mutate: fn(&mut Value)) -> Result<Self> {
        let authority = &env.cluster().credentials.authority;
        let listener = Tls(TcpListener::bind("127.0.0.1:0").await?, authority.acceptor()?);
        let url = format!("https://{}", listener.local_addr()?);
        let called = Arc::new(AtomicBool::new(false));
        let flag = called.clone();
        let review = async move |body: Bytes| {
            flag.store(true, Ordering::Relaxed);
            let review = answer(&serde_json::from_slice(&body).unwrap_or_default(), mutate);
            ([(CONTENT_TYPE, "application/json")], review.to_string())
        };
        let server = axum::serve(listener, Router::new().route("/", post(review)));
        let server = AbortOnDropHandle::new(tokio::spawn(async { _ = server.await }));

        let rule = |operation: &str, plural: &str| json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": [operation], "resources": [plural]});
        let webhook = json!({
            "name": "lab.example.test", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "failurePolicy": "Ignore", "timeoutSeconds": 30,
            "clientConfig": {"url": url, "caBundle": BASE64_STANDARD.encode(authority.certificate())},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": env.namespace()}},
            "rules": [rule("UPDATE", plural), rule("CREATE", "configmaps")],
        });
        let configurations = env.cluster().objects("admissionregistration.k8s.io/v1/mutatingwebhookconfigurations");
        let name = format!("{}-{plural}", env.namespace());
        let (version, kind) = ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
        configurations
            .apply(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "webhooks": [webhook]}))
            .await?;
        until("the webhook to be called", async || {
            env.kubectl(&["create", "configmap", "probe", "--dry-run=server"], "").await?;
            called.load(Ordering::Relaxed).then_some(()).context("it has not been")
        })
        .await?;
        Ok(Self { _server: server })
    }
}

fn answer(review: &Value, mutate: fn(&mut Value)) -> Value {
    let request = &review["request"];
    let mut object = request["object"].clone();
    if request["operation"] == "UPDATE" {
        mutate(&mut object);
    }
    let patch = BASE64_STANDARD.encode(json_patch::diff(&request["object"], &object).to_string());
    let response = json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
    json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response})
}

struct Tls(TcpListener, TlsAcceptor);

impl Listener for Tls {
    type Addr = SocketAddr;
    type Io = TlsStream<TcpStream>;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (socket, peer) = Listener::accept(&mut self.0).await;
            if let Ok(stream) = self.1.accept(socket).await {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
