//! The keys of an issued Secret. Nothing here names a project as a scope: clients would send it, and be refused.

use std::{collections::BTreeMap, io};

use handover_runtime::text;
use minijinja::{Environment, ErrorKind, UndefinedBehavior, Value, syntax::SyntaxConfig};
use secrecy::{ExposeSecret, SecretString};
use serde::de::IgnoredAny;

use crate::clouds::Cloud;

pub const ID_KEY: &str = "AC_ID";
pub const SECRET_KEY: &str = "AC_SECRET";
pub const CA_KEY: &str = "cacert";
pub const CLOUDS_KEY: &str = "clouds.yaml";
pub const SECURE_KEY: &str = "secure.yaml";
const AUTH_TYPE: &str = "v3applicationcredential";
/// A template must not be able to stall or exhaust the process that serves everyone.
const TEMPLATE_FUEL: u64 = 20_000;
const LARGEST_KEY: usize = 256 << 10;
/// minijinja compiles `a + b + c`, and a run of `elif`s, by recursion, and has no limit of its own on either.
const LONGEST_TAG: usize = 2 << 10;
const MOST_BRANCHES: usize = 100;
const MOST_TEMPLATES: usize = 256;
/// The apiserver's limit. It must be known to hold before a credential is made that could then not be published.
const LARGEST_SECRET: usize = 1 << 20;

pub type Data = BTreeMap<String, Vec<u8>>;

/// What goes into the keys.
pub struct Content<'a> {
    pub cloud: &'a Cloud,
    pub ca: Option<&'a [u8]>,
    pub id: &'a str,
    pub secret: &'a SecretString,
}

/// Which keys are wanted: the fields of the same names in `spec.target`.
#[derive(Default)]
pub struct Options {
    pub env: bool,
    pub templates: BTreeMap<String, String>,
    pub cloud: Option<String>,
    pub ca_file: Option<String>,
}

/// Fails, with the reason, if the options ask for what cannot be written.
pub fn render(target: &Options, content: &Content) -> Result<Data, String> {
    let Content { cloud, ca, id, secret } = *content;
    let (secret, name) = (secret.expose_secret(), target.cloud.as_deref().unwrap_or(&cloud.name));
    let (region, interface, ca_file) = (cloud.region.as_deref(), cloud.interface.as_deref(), target.ca_file.as_deref());
    let auth =
        [("auth_url", &*cloud.auth_url), ("application_credential_id", id), ("application_credential_secret", secret)];
    let optional = [("region_name", region), ("interface", interface), ("cacert", ca_file)];
    let settings: Vec<_> = [("auth_type", AUTH_TYPE), ("identity_api_version", "3")]
        .into_iter()
        .chain(optional.iter().filter_map(|(key, value)| Some((*key, (*value)?))))
        .collect();

    let mut clouds = format!("clouds:\n  {}:\n    auth:\n", Format::Yaml.quote(name));
    for (indent, pairs) in [("      ", &auth[..]), ("    ", &settings[..])] {
        clouds.extend(pairs.iter().map(|(key, value)| format!("{indent}{key}: {}\n", Format::Yaml.quote(value))));
    }
    let mut data = Data::from(
        [(ID_KEY, id), (SECRET_KEY, secret), (CLOUDS_KEY, &clouds)].map(|(key, text)| (key.into(), text.into())),
    );
    data.extend(ca.map(|ca| (CA_KEY.to_owned(), ca.to_vec())));
    if target.env {
        data.extend(
            auth.iter().chain(&settings).map(|(key, value)| (format!("OS_{}", key.to_uppercase()), (*value).into())),
        );
    }

    let unset = optional.map(|(key, value)| (key, value.unwrap_or_default()));
    let variables = auth.into_iter().chain(unset).chain(settings).chain([("cloud", name)]);
    let variables = Value::from(variables.map(|(key, value)| (key, value.to_owned())).collect::<BTreeMap<_, _>>());
    if target.templates.len() > MOST_TEMPLATES {
        return Err(format!("target.templates has over {MOST_TEMPLATES} entries"));
    }
    check_size(&data)?;
    for (key, template) in &target.templates {
        let invalid = |why: &str| format!("target.templates[{key:?}]: {why}");
        if key.is_empty() || key.starts_with("..") || key == "." || !key.chars().all(is_key_character) {
            return Err(invalid("a key has only letters, digits, dots, dashes and underscores"));
        }
        if data.contains_key(key) {
            return Err(invalid("that key is already written"));
        }
        data.insert(key.clone(), fill(Format::of(key), template, &variables).map_err(|why| invalid(&why))?);
        check_size(&data)?;
    }
    Ok(data)
}

pub fn check_size(data: &Data) -> Result<(), String> {
    if data.values().map(Vec::len).sum::<usize>() > LARGEST_SECRET {
        return Err(format!("the target would have over {} MiB", LARGEST_SECRET >> 20));
    }
    Ok(())
}

fn is_key_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

fn fill(format: Format, template: &str, variables: &Value) -> Result<Vec<u8>, String> {
    // An error's details can quote a value, so only its kind and line are passed on.
    let describe = |error: minijinja::Error| format!("{} on line {}", error.kind(), error.line().unwrap_or(1));
    check_depth(template)?;
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().map_err(describe)?);
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_fuel(Some(TEMPLATE_FUEL));
    environment.set_formatter(move |output, _, value| {
        let text = value.to_string();
        Ok(output.write_str(&if value.is_safe() { text } else { format.quote(&text) })?)
    });
    let mut output = io::Cursor::new(vec![0; LARGEST_KEY].into_boxed_slice());
    let source = text::decode(template.as_bytes()).map_err(|error| error.to_string())?;
    let template = environment.template_from_str(&source).map_err(describe)?;
    template.render_captured_to(variables.clone(), &mut output).map_err(|error| match error.kind() {
        ErrorKind::WriteFailure => format!("the result has over {} KiB", LARGEST_KEY >> 10),
        _ => describe(error),
    })?;
    let text = output.get_ref()[..output.position().try_into().unwrap_or(LARGEST_KEY)].to_vec();
    if format == Format::Yaml && serde_saphyr::from_slice::<IgnoredAny>(&text).is_err() {
        return Err("the result is malformed; values are quoted for you, so put no quotes around them".to_owned());
    }
    Ok(text)
}

/// Refuses what would overflow the stack. Whatever looks like a tag is measured, so a comment cannot hide one.
fn check_depth(template: &str) -> Result<(), String> {
    if template.len() > LARGEST_KEY {
        return Err(format!("it has over {} KiB", LARGEST_KEY >> 10));
    }
    if template.matches("elif").count() > MOST_BRANCHES {
        return Err(format!("it has over {MOST_BRANCHES} elifs"));
    }
    let bytes = template.as_bytes();
    let mut tags = (0..bytes.len()).filter_map(|at| match &bytes[at..] {
        [b'{', b'{', inside @ ..] => Some((inside, b"}}")),
        [b'{', b'%', inside @ ..] => Some((inside, b"%}")),
        _ => None,
    });
    if tags.any(|(inside, end)| inside.len() > LONGEST_TAG && !is_closed(&inside[..LONGEST_TAG], end)) {
        return Err(format!("a tag has over {} KiB", LONGEST_TAG >> 10));
    }
    Ok(())
}

/// Whether `end` occurs outside every string and bracket.
fn is_closed(mut code: &[u8], end: &[u8]) -> bool {
    let (mut quote, mut depth) = (None, 0_isize);
    while let [byte, rest @ ..] = code {
        let is_escape = quote.is_some() && *byte == b'\\';
        match (quote, byte) {
            (Some(open), _) => quote = (open != byte).then_some(open),
            (None, _) if depth == 0 && code.starts_with(end) => return true,
            (None, b'"' | b'\'') => quote = Some(byte),
            (None, b'(' | b'[' | b'{') => depth += 1,
            (None, b')' | b']' | b'}') => depth -= 1,
            (None, _) => {}
        }
        code = rest.get(usize::from(is_escape)..).unwrap_or_default();
    }
    false
}

/// How a value is written so that its reader gets the same text back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// Also JSON.
    Yaml,
    /// As the cloud controller and Cinder CSI read it, which is git's syntax.
    Ini,
    Shell,
    Plain,
}

impl Format {
    pub fn of(key: &str) -> Self {
        match key.rsplit('.').next().unwrap_or(key).to_ascii_lowercase().as_str() {
            "yaml" | "yml" | "json" => Self::Yaml,
            "conf" | "ini" | "cfg" | "config" | "cloud-config" => Self::Ini,
            "sh" | "env" | "rc" | "openrc" => Self::Shell,
            _ => Self::Plain,
        }
    }

    fn quote(self, text: &str) -> String {
        let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@+".contains(c));
        match self {
            Self::Yaml => serde_json::Value::from(text).to_string(),
            Self::Ini if !is_plain => {
                format!(
                    "\"{}\"",
                    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\t', r"\t")
                )
            }
            Self::Shell if !is_plain => format!("'{}'", text.replace('\'', r"'\''")),
            Self::Ini | Self::Shell | Self::Plain => text.to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const REGION: &str = "no; #1 \"a\\b\" it's $HOME";

    fn rendered(options: &Options) -> Result<BTreeMap<String, String>, String> {
        let auth = json!({"auth_url": "https://k.example", "username": "u", "password": "p", "project_id": "scope"});
        let login = json!({"clouds": {"1": {"auth": auth, "region_name": REGION}}}).to_string();
        let cloud = Cloud::parse(login.as_bytes(), None, None).unwrap();
        let content = Content { cloud: &cloud, ca: None, id: "0012e4", secret: &"1234".into() };
        let data = render(options, &content)?;
        Ok(data.into_iter().map(|(key, bytes)| (key, String::from_utf8(bytes).unwrap())).collect())
    }

    fn template(key: &str, text: &str) -> Result<String, String> {
        Ok(rendered(&Options { templates: [(key.into(), text.into())].into(), ..Options::default() })?[key].clone())
    }

    #[test]
    fn clouds_yaml_keeps_text_as_text_and_has_no_scope() {
        let data = rendered(&Options::default()).unwrap();
        assert_eq!(data.keys().collect::<Vec<_>>(), ["AC_ID", "AC_SECRET", "clouds.yaml"]);
        let auth = json!({
            "auth_url": "https://k.example/v3",
            "application_credential_id": "0012e4",
            "application_credential_secret": "1234",
        });
        let cloud = json!({"auth": auth, "auth_type": AUTH_TYPE, "identity_api_version": "3", "region_name": REGION});
        assert_eq!(serde_saphyr::from_str::<Value>(&data["clouds.yaml"]).unwrap(), json!({"clouds": {"1": cloud}}));
    }

    #[test]
    fn environment_variables_are_verbatim() {
        let data = rendered(&Options { env: true, ..Options::default() }).unwrap();
        assert_eq!(data["OS_REGION_NAME"], REGION);
        assert_eq!(data["OS_APPLICATION_CREDENTIAL_ID"], "0012e4");
        assert!(!data.keys().any(|key| key.contains("PROJECT")));
    }

    #[test]
    fn a_template_quotes_for_the_format_of_its_key() {
        let conf = template("cloud.conf", "id={{ application_credential_id }}\nregion={{ region_name }}\n").unwrap();
        assert_eq!(conf, "id=0012e4\nregion=\"no; #1 \\\"a\\\\b\\\" it's $HOME\"\n");
        assert_eq!(template("a.json", "[{{ application_credential_secret }}]").unwrap(), r#"["1234"]"#);
        assert_eq!(template("a.conf", "{{ region_name | safe }}{% if cacert %}x{% endif %}").unwrap(), REGION);

        let script = template("openrc.sh", "printf %s {{ region_name }}").unwrap();
        assert_eq!(script, r#"printf %s 'no; #1 "a\b" it'\''s $HOME'"#);
        assert_eq!(template("a.conf", "\u{feff}[Global]").unwrap(), "[Global]");
    }

    #[test]
    fn a_long_tag_is_refused_however_it_is_written_and_long_text_is_not() {
        let sum = "+a".repeat(50_000);
        for start in ["{{ 1", "{% set b = 1", r"{{ '\'}}'", "{{ {1: {2: 3}}", "{# {{ ' #}{{ '}}'"] {
            let error = template("a.conf", &format!("{start}{sum} }}}}")).unwrap_err();
            assert!(error.contains("a tag has over 2 KiB"), "{start}: {error}");
        }
        assert_eq!(template("a.conf", &format!("{{{{ cloud }}}}{sum}")).unwrap(), format!("1{sum}"));
    }

    #[test]
    fn a_bad_template_is_refused_without_its_values() {
        let cases = [
            ("a.conf", "\n{{ project_id }}", "undefined value on line 2"),
            ("a.conf", "{{ oops", "syntax error"),
            ("a.conf", "{{ application_credential_secret + 1 }}", "invalid operation"),
            ("a.conf", "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
            ("a.conf", "{{ 'x' * 300000 }}", "over 256 KiB"),
            ("a.yaml", "id: \"{{ application_credential_id }}\"", "no quotes"),
            ("AC_ID", "x", "already written"),
            ("a/b", "x", "only letters"),
        ];
        for (key, text, expected) in cases {
            let error = template(key, text).unwrap_err();
            assert!(error.contains(expected) && !error.contains("1234"), "{text}: {error}");
        }
    }
}
