//! The secrets that a run has used, and the search for them in what our programs publish.

use std::collections::BTreeSet;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD, Engine};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher},
};

use crate::{TestEnv, registry::TOKEN_MARK};

/// Text that reveals a JSON web token (a service account's, or Trustee's), a Keystone token, a registry token, or a
/// private key.
const MARKERS: [&str; 4] = ["eyJhbGciOi", "gAAAAAB", TOKEN_MARK, "PRIVATE KEY-----"];
/// A value of a Secret is taken for secret if its key has one of these, and does not say that it is public.
const SECRET_KEYS: [&str; 6] = ["secret", "password", "token", "key", "yaml", "docker"];
/// A shorter value could turn up by chance.
const SHORTEST_VALUE: usize = 16;
/// Of a longer secret, the start is searched for.
const LONGEST_NEEDLE: usize = 66;

/// Secrets, each in every form in which a program might print it.
#[derive(Debug, Clone, Default)]
pub struct Secrets(BTreeSet<Vec<u8>>);

impl Secrets {
    /// Adds a secret: as it is, in hex, as Rust prints bytes, and in base64 wherever in a longer text it began.
    pub fn add(&mut self, secret: &[u8]) {
        let secret = &secret[..secret.len().min(LONGEST_NEEDLE)];
        let listed = format!("{secret:?}").trim_matches(['[', ']']).to_owned();
        self.0.extend([secret.to_vec(), hex::encode(secret).into(), listed.into()]);
        for groups in (0..3).filter_map(|skipped| secret.get(skipped..)).map(|rest| &rest[..rest.len() / 3 * 3]) {
            let encoded = [BASE64_STANDARD_NO_PAD.encode(groups), BASE64_URL_SAFE_NO_PAD.encode(groups)];
            self.0.extend(encoded.into_iter().filter(|text| text.len() >= 8).map(String::into_bytes));
        }
        self.0.remove(&Vec::new());
    }

    /// Fails if one of the texts holds a secret, and says which.
    pub fn ensure_absent(&self, texts: &[(&str, String)]) -> Result<()> {
        let needles = self.0.iter().map(Vec::as_slice).chain(MARKERS.map(str::as_bytes));
        let search = AhoCorasick::builder().kind(Some(AhoCorasickKind::NoncontiguousNFA)).build(needles);
        let search = search.map_err(|error| anyhow::anyhow!("{error}"))?;
        for (place, text) in texts {
            if let Some(found) = search.find(text) {
                let quote = &text.as_bytes()[found.start().saturating_sub(120)..found.end()];
                bail!("there is a secret in {place}, at the end of {:?}", String::from_utf8_lossy(quote));
            }
        }
        Ok(())
    }
}

/// Registers the secret values of every version of every Secret in the test's namespace, whoever wrote it. Never
/// returns.
pub(crate) async fn collect_secrets(env: &TestEnv) {
    let api = Api::<Secret>::namespaced(env.cluster().client(), env.namespace());
    let mut secrets = watcher(api, watcher::Config::default()).default_backoff().touched_objects().boxed();
    while let Some(secret) = secrets.next().await {
        for (key, value) in secret.ok().and_then(|secret| secret.data).unwrap_or_default() {
            secret_parts(&key, &value.0).for_each(|part| env.register_secret(part));
        }
    }
    std::future::pending::<()>().await;
}

/// The value if its key says that it is secret, and each line of a private key wherever that is.
fn secret_parts<'a>(key: &str, value: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let key = key.to_ascii_lowercase();
    let is_secret = SECRET_KEYS.iter().any(|part| key.contains(part)) && !key.contains("pub");
    let mut is_private = false;
    let lines = value.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).filter(move |line| {
        if line.starts_with(b"-----") {
            is_private = line.starts_with(b"-----BEGIN") && line.ends_with(b"PRIVATE KEY-----");
            return false;
        }
        is_private
    });
    is_secret.then_some(value).into_iter().chain(lines).filter(|part| part.len() >= SHORTEST_VALUE)
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;

    use super::*;

    const SECRET: &str = "correct horse battery ~~~ staple";

    #[test]
    fn a_secret_is_found_in_every_form() {
        let mut secrets = Secrets::default();
        secrets.add(SECRET.as_bytes());
        let search = |text: &str| secrets.ensure_absent(&[("a log", format!("before {text} after"))]);
        let mut forms = vec![SECRET.to_owned(), hex::encode(SECRET), format!("{:?}", SECRET.as_bytes())];
        for before in ["", "u", "u:"] {
            let pair = format!("{before}{SECRET}!");
            forms.extend([BASE64_STANDARD.encode(&pair), BASE64_URL_SAFE_NO_PAD.encode(&pair)]);
        }
        forms.push(BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"RS256"}"#));
        for form in forms {
            assert!(search(&form).is_err_and(|error| error.to_string().contains("in a log")), "{form}");
        }
        search("correct horse, and nothing else").unwrap();
    }

    #[test]
    fn only_what_is_secret_in_a_secret_is_registered() {
        let identity = crate::pki::Authority::new().unwrap().issue(&["a.test"]).unwrap();
        let parts = |key, value: &str| secret_parts(key, value.as_bytes()).count();
        assert_eq!(parts("AC_SECRET", SECRET), 1);
        let between_the_labels = identity.key.lines().count() - 2;
        assert_eq!(parts("bundle.pem", &(identity.certificate.clone() + &identity.key)), between_the_labels);
        assert_eq!(parts("AC_ID", SECRET) + parts("public_key", SECRET) + parts("tls.crt", &identity.certificate), 0);
    }
}
