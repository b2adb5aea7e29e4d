//! The one etcd call that we make: `Range`, over gRPC. There is no code here that could write.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
use prost::Message;
use reqwest::{Certificate, Client, Identity};

use super::backup::KeyValue;
use crate::files::decode_pem;

const ENDPOINTS: &str = "ETCDCTL_ENDPOINTS";
const PAGE_SIZE: i64 = 200;
/// A gRPC message follows a compression flag and a length.
const FRAME_HEADER: usize = 5;

/// How to reach etcd, in etcdctl's words.
#[derive(Debug, clap::Args)]
pub struct EtcdArgs {
    /// The client URLs of etcd's members. The first that answers is read.
    #[arg(long, env = ENDPOINTS, value_delimiter = ',', value_name = "URL", required_unless_present = "snapshot")]
    endpoints: Vec<String>,
    /// The authority that signed etcd's certificate.
    #[arg(long, env = "ETCDCTL_CACERT", value_name = "FILE")]
    cacert: Option<PathBuf>,
    /// A client certificate.
    #[arg(long, env = "ETCDCTL_CERT", value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// The client certificate's private key.
    #[arg(long, env = "ETCDCTL_KEY", value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

#[derive(Clone, Message)]
struct RangeRequest {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    range_end: Vec<u8>,
    #[prost(int64, tag = "3")]
    limit: i64,
    #[prost(int64, tag = "4")]
    revision: i64,
}

#[derive(Message)]
struct RangeResponse {
    #[prost(message, optional, tag = "1")]
    header: Option<Header>,
    #[prost(message, repeated, tag = "2")]
    entries: Vec<KeyValue>,
    #[prost(bool, tag = "3")]
    more: bool,
}

#[derive(Message)]
struct Header {
    #[prost(uint64, tag = "1")]
    cluster_id: u64,
    #[prost(int64, tag = "3")]
    revision: i64,
}

impl EtcdArgs {
    /// Whether endpoints were named for this command, and not only in an environment that is set up for etcdctl.
    pub(crate) fn is_on_command_line(&self) -> bool {
        self.endpoints.join(",") != std::env::var(ENDPOINTS).unwrap_or_default()
    }

    /// Shows `see` every key in `folder`, which ends in a slash, and its value, all at one revision, which it returns.
    pub(crate) async fn scan(
        &self,
        folder: &str,
        mut see: impl FnMut(&[u8], &[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<i64> {
        let parse =
            |url: &String| url.parse().with_context(|| format!("write the endpoint {url} as https://HOST:PORT"));
        let endpoints: Vec<reqwest::Url> = self.endpoints.iter().map(parse).collect::<anyhow::Result<_>>()?;
        let client = self.client()?;
        // `0` is the character after `/`.
        let (key, range_end) = (folder.into(), format!("{}0", folder.trim_end_matches('/')).into_bytes());
        let mut request = RangeRequest { key, range_end, limit: PAGE_SIZE, revision: 0 };
        let (mut endpoints, mut cluster) = (endpoints.as_slice(), None);
        while let [endpoint, others @ ..] = endpoints {
            let page = match range(&client, endpoint, &request).await {
                Ok(page) => page,
                Err(_) if !others.is_empty() => {
                    endpoints = others;
                    continue;
                }
                Err(error) => return Err(error.context(format!("cannot read etcd at {endpoint}"))),
            };
            let header = page.header.context("etcd's answer has no revision")?;
            let is_same = *cluster.get_or_insert(header.cluster_id) == header.cluster_id;
            ensure!(is_same, "{endpoint} belongs to another etcd cluster than the one that was read so far");
            if request.revision == 0 {
                request.revision = header.revision;
            }
            page.entries.iter().try_for_each(|entry| see(&entry.key, &entry.value))?;
            if !page.more {
                break;
            }
            let last = page.entries.last().filter(|last| last.key >= request.key);
            let last = last.with_context(|| format!("{endpoint} says that it has more values, and sends none"))?;
            request.key = [last.key.as_slice(), &[0]].concat();
        }
        Ok(request.revision)
    }

    fn client(&self) -> anyhow::Result<Client> {
        let read = |path| fs_err::read(path).map(|bytes| decode_pem(&bytes).into_owned());
        let mut client = Client::builder().http2_prior_knowledge().timeout(Duration::from_secs(60));
        if let Some(path) = &self.cacert {
            client = client.tls_certs_only(Certificate::from_pem_bundle(&read(path)?).context("in --cacert")?);
        }
        if let Some((cert, key)) = self.cert.as_ref().zip(self.key.as_ref()) {
            let pem = [read(cert)?, read(key)?].join(&b'\n');
            client = client.identity(Identity::from_pem(&pem).context("in --cert or --key")?);
        }
        client.build().context("cannot set up TLS for etcd")
    }
}

async fn range(client: &Client, endpoint: &reqwest::Url, request: &RangeRequest) -> anyhow::Result<RangeResponse> {
    let message = request.encode_to_vec();
    let frame = [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat();
    let url = endpoint.join("/etcdserverpb.KV/Range").context("write it as https://HOST:PORT")?;
    let call = client.post(url).header("content-type", "application/grpc").header("te", "trailers").body(frame);
    let response = call.send().await?.error_for_status()?;
    if let Some(why) = response.headers().get("grpc-message").filter(|why| !why.is_empty()) {
        bail!("{}", String::from_utf8_lossy(why.as_bytes()));
    }
    let body = response.bytes().await?;
    let (header, message) = body.split_first_chunk::<FRAME_HEADER>().context("the answer is empty")?;
    let [0, length @ ..] = *header else { bail!("the answer is not plain gRPC") };
    ensure!(usize::try_from(u32::from_be_bytes(length)) == Ok(message.len()), "the answer was cut short");
    Ok(RangeResponse::decode(message)?)
}
