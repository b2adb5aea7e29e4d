//! The HTTP client under the SDK.

use std::{sync::Arc, time::Duration};

use azure_core::{
    Error, Result,
    cloud::CustomConfiguration,
    error::ErrorKind,
    http::{AsyncRawResponse, ClientOptions, HttpClient, Request, RetryOptions, Transport},
};
use handover_runtime::bounded;
use reqwest::Url;

/// Keys, tokens and wrapped values each take a few KiB.
const LARGEST_ANSWER: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("the answer has over {} MiB", LARGEST_ANSWER >> 20)]
pub(super) struct TooLarge;

/// Whom a request is for.
#[derive(Debug, Clone, Copy)]
pub(super) enum Target {
    Vault,
    SignIn,
}

/// Connections, and the way that they take.
#[derive(Debug, Clone)]
pub(super) struct Http {
    client: reqwest::Client,
    proxy: Option<Url>,
}

impl Http {
    /// Through the `proxy` of proxy mode, or else as `HTTPS_PROXY` says.
    pub(super) fn new(proxy: Option<Url>) -> reqwest::Result<Self> {
        let builder = if proxy.is_some() { builder().no_proxy() } else { builder() };
        Ok(Self { client: builder.build()?, proxy })
    }

    /// Through no proxy of either kind.
    pub(super) fn direct() -> reqwest::Result<Self> {
        Ok(Self { client: builder().no_proxy().build()?, proxy: None })
    }

    /// The SDK would retry for a minute, far beyond an apiserver's deadline, so retrying is left to us.
    pub(super) fn options(&self, target: Target, authority: &str) -> ClientOptions {
        let mut cloud = CustomConfiguration::default();
        cloud.authority_host = authority.to_owned();
        ClientOptions {
            retry: RetryOptions::none(),
            transport: Some(Transport::new(Arc::new(Sender(self.clone(), target)))),
            cloud: Some(Arc::new(cloud.into())),
            ..ClientOptions::default()
        }
    }
}

fn builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(5))
        // One HTTP/2 connection that died silently would hold up every call.
        .http1_only()
        .tcp_keepalive(Duration::from_secs(30))
}

#[derive(Debug)]
struct Sender(Http, Target);

#[async_trait::async_trait]
impl HttpClient for Sender {
    async fn execute_request(&self, request: &Request) -> Result<AsyncRawResponse> {
        let Self(Http { client, proxy }, target) = self;
        let proxied = proxy.as_ref().map(|proxy| by_way_of(proxy, *target, request));
        let (status, headers, body) = client.execute_request(proxied.as_ref().unwrap_or(request)).await?.deconstruct();
        // The SDK would read an answer of any size into memory.
        let bytes =
            bounded::collect(body, LARGEST_ANSWER).await?.ok_or_else(|| Error::new(ErrorKind::Other, TooLarge))?;
        Ok(AsyncRawResponse::from_bytes(status, headers, bytes))
    }
}

/// Only the request changes. A key keeps its URL, and so its id.
fn by_way_of(proxy: &Url, target: Target, request: &Request) -> Request {
    let (direct, mut url, mut proxied) = (request.url(), proxy.clone(), request.clone());
    let (name, path) = match target {
        Target::Vault => ("KeyVault", format!("/{}{}", direct.authority(), direct.path())),
        Target::SignIn => ("AzureActiveDirectory", direct.path().to_owned()),
    };
    url.set_path(&path);
    url.set_query(direct.query());
    *proxied.url_mut() = url;
    proxied.insert_header("x-azure-proxy-target", name);
    proxied
}
