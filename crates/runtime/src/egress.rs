//! Which addresses may be called, of those that tenants name: a Trustee, a registry or a Keystone.

use std::{
    error::Error,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use reqwest::{
    ClientBuilder, RequestBuilder, Response,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect,
};
use url::{Host, Url};

use crate::output::chain;

/// Metadata services that are not link-local: Alibaba Cloud's, Azure's WireServer, and AWS's and GCP's over IPv6.
const METADATA: [IpAddr; 4] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

/// The rule. By default it allows every host but link-local and metadata addresses, which it never allows.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Egress {
    /// The only hosts that resources may name: NAME, *.DOMAIN or IP, each with an optional :PORT. Link-local and
    /// cloud metadata addresses are always refused [default: any].
    #[arg(long, env = "HANDOVER_ALLOWED_HOSTS", value_delimiter = ',', value_name = "HOST,HOST")]
    allowed_hosts: Vec<Pattern>,
}

/// A call that was not made.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    /// The host is, or resolves to, such an address.
    #[error("{0} is a link-local or metadata address, which is never called")]
    LinkLocal(String),
    /// The administrator has not listed it.
    #[error("{0} is not among the controller's --allowed-hosts (the chart's allowedHosts)")]
    NotListed(String),
}

/// Why a request has no reply.
#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// The rule refuses its address, or that of a redirect.
    #[error(transparent)]
    Refused(#[from] Refused),
    /// Anything else.
    #[error(transparent)]
    Http(reqwest::Error),
}

impl From<reqwest::Error> for SendError {
    fn from(error: reqwest::Error) -> Self {
        let refused = chain(&error).find_map(|cause| cause.downcast_ref::<Refused>()).cloned();
        refused.map_or(Self::Http(error), Self::Refused)
    }
}

impl Egress {
    /// Starts a client that judges what a name resolves to, and each redirect. Use it through [`Self::send`].
    pub fn client(&self) -> ClientBuilder {
        let rule = self.clone();
        let redirects = redirect::Policy::custom(move |attempt| match rule.check(attempt.url()) {
            Ok(()) => redirect::Policy::default().redirect(attempt),
            Err(refused) => attempt.error(refused),
        });
        reqwest::Client::builder().dns_resolver(Arc::new(Resolver)).redirect(redirects)
    }

    /// Sends a request of such a client, if its host is allowed.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, SendError> {
        let (client, request) = request.build_split();
        let request = request?;
        self.check(request.url())?;
        Ok(client.execute(request).await?)
    }

    /// Judges the host as it is written. An address is not resolved, so the client's resolver never sees it.
    pub fn check(&self, url: &Url) -> Result<(), Refused> {
        let (name, port) = (url.host_str().unwrap_or_default().trim_end_matches('.'), url.port_or_known_default());
        let mut listed = self.allowed_hosts.iter().filter(|pattern| !pattern.host.is_empty()).peekable();
        match url.host() {
            Some(Host::Ipv4(address)) if is_link_local(address.into()) => Err(Refused::LinkLocal(name.to_owned())),
            Some(Host::Ipv6(address)) if is_link_local(address.into()) => Err(Refused::LinkLocal(name.to_owned())),
            _ if listed.peek().is_none() || listed.any(|pattern| pattern.matches(name, port)) => Ok(()),
            _ => Err(Refused::NotListed(port.map_or_else(|| name.to_owned(), |port| format!("{name}:{port}")))),
        }
    }
}

/// Whether this is a link-local or metadata address, for a caller that connects by itself.
pub fn is_link_local(address: IpAddr) -> bool {
    METADATA.contains(&address)
        || match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => {
                // NAT64's well-known prefix carries an IPv4 address too.
                let is_translated = address.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0];
                let [.., a, b, c, d] = address.octets();
                let carried = address.to_ipv4().or(is_translated.then_some(Ipv4Addr::new(a, b, c, d)));
                address.is_unicast_link_local() || carried.is_some_and(|carried| is_link_local(carried.into()))
            }
        }
}

/// Judges the very addresses that are then connected to, so that a name cannot change between the two.
struct Resolver;

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            Ok::<Addrs, Box<dyn Error + Send + Sync>>(Box::new(callable(name.as_str(), found)?.into_iter()))
        })
    }
}

/// A host on the same link may have a link-local address beside its usual one.
fn callable(name: &str, found: impl Iterator<Item = SocketAddr>) -> Result<Vec<SocketAddr>, Refused> {
    let (refused, others): (Vec<_>, Vec<_>) = found.partition(|address| is_link_local(address.ip()));
    if others.is_empty() && !refused.is_empty() { Err(Refused::LinkLocal(name.to_owned())) } else { Ok(others) }
}

/// An entry of `--allowed-hosts`. An empty one, as from an empty variable, is none.
#[derive(Debug, Clone, Default)]
struct Pattern {
    /// As a URL's host is written. With a leading dot it stands for every name in that domain.
    host: String,
    port: Option<u16>,
}

impl Pattern {
    fn matches(&self, name: &str, port: Option<u16>) -> bool {
        let is_named = if self.host.starts_with('.') { name.ends_with(&self.host) } else { name == self.host };
        is_named && (self.port.is_none() || self.port == port)
    }
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write NAME, *.DOMAIN or IP, with an optional :PORT, and no scheme or path";
        let text = text.trim();
        if text.is_empty() {
            return Ok(Self::default());
        }
        if let Ok(address) = text.parse::<Ipv6Addr>() {
            return Ok(Self { host: Host::<String>::Ipv6(address).to_string(), port: None });
        }
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().map_err(|_| FORM)?)),
            None => (text, None),
        };
        let (dot, host) = host.strip_prefix("*.").map_or(("", host), |domain| (".", domain));
        let host = Host::parse(host.trim_end_matches('.')).map_err(|_| FORM)?.to_string();
        if host.contains('*') || host.starts_with('.') {
            Err(FORM)
        } else {
            Ok(Self { host: dot.to_owned() + &host, port })
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::{Router, extract::Path, response::Redirect, routing::get};
    use tokio::net::TcpListener;

    use super::*;

    fn allowing(hosts: &str) -> Egress {
        Egress { allowed_hosts: hosts.split(',').map(|host| host.parse().unwrap()).collect() }
    }

    /// Nothing is sent to any of these: the rule is a pure function.
    #[test]
    fn a_link_local_address_is_refused_however_it_is_written_and_even_if_listed() {
        let spellings = "169.254.169.254 169.254.0.1. 2852039166 0xa9fea9fe 0251.0376.0251.0376 169.254.43518 \
            user@169.254.1.1:8080 [fe80::1] [FEBF::1] [::ffff:169.254.169.254] [::169.254.169.254] \
            [64:ff9b::a9fe:a9fe] [fd00:ec2::254] 100.100.100.200 [::ffff:168.63.129.16]";
        for host in spellings.split_whitespace() {
            for rule in [Egress::default(), allowing("169.254.169.254,fe80::1")] {
                let verdict = rule.check(&format!("http://{host}/v3").parse().unwrap());
                assert!(matches!(verdict, Err(Refused::LinkLocal(_))), "{host}: {verdict:?}");
            }
        }
        for host in ["keystone.example", "10.0.0.1", "127.0.0.1", "169.253.0.1", "[::1]", "[fd00::1]"] {
            assert_eq!(allowing("").check(&format!("http://{host}").parse().unwrap()), Ok(()));
        }
    }

    #[test]
    fn a_name_keeps_only_its_other_addresses() {
        let [link_local, other]: [SocketAddr; 2] = ["169.254.169.254:0", "10.0.0.1:0"].map(|it| it.parse().unwrap());
        assert_eq!(callable("a", [link_local, other].into_iter()), Ok(vec![other]));
        assert_eq!(callable("a", [link_local].into_iter()), Err(Refused::LinkLocal("a".to_owned())));
    }

    #[test]
    fn the_list_allows_what_it_names_and_no_more() {
        let rule = allowing(" Registry.TEST. ,*.cdn.example:443,10.0.0.1:5000,FD00:0::1,[fd00::2]:80,");
        let is_allowed = |url: &str| rule.check(&url.parse().unwrap()).is_ok();
        let allowed = "https://REGISTRY.test.:8443 https://a.b.cdn.example http://10.0.0.1:5000 https://[fd00::1] http://[fd00::2]";
        assert_eq!(allowed.split(' ').find(|url| !is_allowed(url)), None);
        let refused = "https://a.registry.test https://registry.test.example https://registry.test@other.example https://cdn.example \
            https://xcdn.example http://a.cdn.example http://10.0.0.1 https://[fd00::2]";
        assert_eq!(refused.split_whitespace().find(|url| is_allowed(url)), None);
        for bad in
            ["https://registry.test", "registry.test/org", "*", "a.*.example", ".example", "a b", "a:b", "10.0.0.0/8"]
        {
            assert!(bad.parse::<Pattern>().is_err(), "{bad}");
        }
    }

    #[tokio::test]
    async fn a_redirect_is_judged_like_the_first_address() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let redirect = async move |Path(host): Path<String>| Redirect::to(&format!("http://{host}:{port}/"));
        let routes = Router::new().route("/", get("ok")).route("/{host}", get(redirect));
        tokio::spawn(axum::serve(listener, routes).into_future());
        let rule = allowing("localhost");
        let client = rule.client().no_proxy().tls_certs_only([]).build().unwrap();
        let get = |host: &str, path: &str| rule.send(client.get(format!("http://{host}:{port}/{path}")));
        assert_eq!(get("localhost", "localhost").await.unwrap().text().await.unwrap(), "ok");
        for result in [get("127.0.0.1", "").await, get("localhost", "127.0.0.1").await] {
            assert!(matches!(result, Err(SendError::Refused(Refused::NotListed(_)))), "{result:?}");
        }
    }
}
