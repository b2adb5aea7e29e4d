//! The one etcd call that we make: `Range`, over gRPC. There is no code here that could write.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, bail};
use prost::Message;
use reqwest::{Certificate, Client, Identity};

const PAGE_SIZE: i64 = 200;
/// A gRPC message follows a compression flag and a length.
const FRAME_HEADER: usize = 5;

/// How to reach etcd, in etcdctl's words.
#[derive(Debug, clap::Args)]
pub struct EtcdArgs {
    /// The client URLs of etcd's members. The first that answers is read.
    #[arg(long, env = "ETCDCTL_ENDPOINTS", value_delimiter = ',', value_name = "URL", required = true)]
    endpoints: Vec<reqwest::Url>,
    /// The authority that signed etcd's certificate.
    #[arg(long, env = "ETCDCTL_CACERT", value_name = "FILE")]
    cacert: Option<PathBuf>,
    /// A client certificate.
    #[arg(long, env = "ETCDCTL_CERT", value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// Its private key.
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
    entries: Vec<Entry>,
    #[prost(bool, tag = "3")]
    more: bool,
}

#[derive(Message)]
struct Header {
    #[prost(int64, tag = "3")]
    revision: i64,
}

#[derive(Message)]
struct Entry {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "5")]
    value: Vec<u8>,
}

impl EtcdArgs {
    /// Shows `see` every key under `folder/` and its value, all at one revision, which it returns.
    pub(super) async fn scan(&self, folder: &str, mut see: impl FnMut(&[u8], &[u8])) -> anyhow::Result<i64> {
        let client = self.client()?;
        // `0` is the character after `/`.
        let (key, range_end) = (format!("{folder}/").into_bytes(), format!("{folder}0").into_bytes());
        let mut request = RangeRequest { key, range_end, limit: PAGE_SIZE, revision: 0 };
        let mut endpoints = self.endpoints.as_slice();
        while let [endpoint, others @ ..] = endpoints {
            let page = match range(&client, endpoint, &request).await {
                Ok(page) => page,
                Err(_) if !others.is_empty() => {
                    endpoints = others;
                    continue;
                }
                Err(error) => return Err(error.context(format!("cannot read etcd at {endpoint}"))),
            };
            if request.revision == 0 {
                request.revision = page.header.context("etcd's answer has no revision")?.revision;
            }
            page.entries.iter().for_each(|entry| see(&entry.key, &entry.value));
            match page.entries.last().filter(|_| page.more) {
                Some(last) => request.key = [last.key.as_slice(), &[0]].concat(),
                None => break,
            }
        }
        Ok(request.revision)
    }

    fn client(&self) -> anyhow::Result<Client> {
        let mut client = Client::builder().http2_prior_knowledge().timeout(Duration::from_secs(60));
        if let Some(path) = &self.cacert {
            client = client.tls_certs_only(Certificate::from_pem_bundle(&fs_err::read(path)?).context("in --cacert")?);
        }
        if let Some((cert, key)) = self.cert.as_ref().zip(self.key.as_ref()) {
            let pem = [fs_err::read(cert)?, fs_err::read(key)?].join(&b'\n');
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
    anyhow::ensure!(usize::try_from(u32::from_be_bytes(length)) == Ok(message.len()), "the answer was cut short");
    Ok(RangeResponse::decode(message)?)
}
