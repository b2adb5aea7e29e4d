//! Reads the few series that we need from an apiserver's `/metrics`.

use std::collections::BTreeMap;

use super::metrics::{ApiServerMetrics, Counts, KMS_PREFIX};

const START: &str = "process_start_time_seconds";
const BUILD: &str = "kubernetes_build_info";
const CONFIG: &str = "apiserver_encryption_config_controller_last_config_info";
const KEY_USES: &str = "apiserver_envelope_encryption_key_id_hash_total";
const KEY_LAST_USE: &str = "apiserver_envelope_encryption_key_id_hash_last_timestamp_seconds";
const KEY_STATUS: &str = "apiserver_envelope_encryption_key_id_hash_status_last_timestamp_seconds";
const TRANSFORMATIONS: &str = "apiserver_storage_transformation_operations_total";

/// Parses the text format. A line of ours that cannot be read is an error, since skipping it could hide a use.
pub(crate) fn parse(text: &str) -> Result<ApiServerMetrics, String> {
    let mut server = ApiServerMetrics::default();
    for line in text.lines() {
        let name = line.split(['{', ' ']).next().unwrap_or_default();
        if [START, BUILD, CONFIG, KEY_USES, KEY_LAST_USE, KEY_STATUS, TRANSFORMATIONS].contains(&name) {
            take(&mut server, name, &line[name.len()..]).ok_or_else(|| format!("cannot parse the metric {name}"))?;
        }
    }
    if server.started.is_empty() {
        return Err(format!("the metrics lack {START}, so a restart would go unseen"));
    }
    Ok(server)
}

fn take(server: &mut ApiServerMetrics, name: &str, rest: &str) -> Option<()> {
    let (labels, value) = rest.rsplit_once(' ')?;
    // The values of these series hold no quotes, so there is nothing to unescape.
    let labels: BTreeMap<&str, &str> = (labels.trim_matches(['{', '}']).split_terminator("\","))
        .map(|pair| pair.split_once("=\"").map(|(name, value)| (name, value.trim_end_matches('"'))))
        .collect::<Option<_>>()?;
    let label = |name| labels.get(name).map(|value| (*value).to_owned());
    let count = value.parse::<f64>().ok()? as i64;
    match name {
        START => server.started = value.to_owned(),
        BUILD => server.version = label("git_version"),
        CONFIG => server.config_hash = label("hash"),
        KEY_STATUS => {
            server.id_hash = label("apiserver_id_hash");
            server.providers.extend(label("provider_name"));
        }
        KEY_LAST_USE if label("transformation_type")? == "from_storage" => {
            let last = server.counters.last_reads.entry(label("key_id_hash")?).or_default();
            *last = count.max(*last);
        }
        KEY_LAST_USE => {}
        KEY_USES => add(counts(server, &labels)?.by_key.entry(label("key_id_hash")?).or_default(), count),
        _ if !labels.contains_key("resource") => server.counters.lacks_resources = true,
        _ => {
            let (resource, prefix) = (label("resource")?, label("transformer_prefix")?);
            // A failed write stores nothing. Local keys may share a prefix, and then fail as a matter of course.
            let may_need_a_key = prefix.starts_with(KMS_PREFIX) || prefix == "unknown";
            if labels.get("status").is_none_or(|status| *status == "OK") {
                add(counts(server, &labels)?.by_prefix.entry((resource, prefix)).or_default(), count);
            } else if may_need_a_key && label("transformation_type")? == "from_storage" {
                add(server.counters.failed_reads.entry((resource, prefix)).or_default(), count);
            }
        }
    }
    Some(())
}

fn add(total: &mut i64, count: i64) {
    *total = total.saturating_add(count);
}

fn counts<'a>(server: &'a mut ApiServerMetrics, labels: &BTreeMap<&str, &str>) -> Option<&'a mut Counts> {
    match *labels.get("transformation_type")? {
        "from_storage" => Some(&mut server.counters.reads),
        "to_storage" => Some(&mut server.counters.writes),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_of_an_apiserver_are_read() {
        let server = parse(&format!(
            r#"# HELP {KEY_USES} ignored
{KEY_USES}{{apiserver_id_hash="sha256:a",key_id_hash="sha256:k",provider_name="p",transformation_type="to_storage"}} 1.2e+06
{KEY_STATUS}{{apiserver_id_hash="sha256:a",key_id_hash="sha256:k",provider_name="p"}} 1.7e+09
{TRANSFORMATIONS}{{resource="secrets",status="OK",transformation_type="to_storage",transformer_prefix=""}} 2
{TRANSFORMATIONS}{{resource="secrets",status="Unavailable",transformation_type="to_storage",transformer_prefix="k8s:enc:kms:v2:p:"}} 5
{TRANSFORMATIONS}{{resource="a.b",status="FailedPrecondition",transformation_type="from_storage",transformer_prefix="k8s:enc:kms:v2:p:"}} 40
{TRANSFORMATIONS}{{resource="a.b",status="Unavailable",transformation_type="from_storage",transformer_prefix="k8s:enc:kms:v2:p:"}} 1
{TRANSFORMATIONS}{{resource="a.b",status="unknown-non-grpc",transformation_type="from_storage",transformer_prefix="k8s:enc:aescbc:v1:"}} 9
{KEY_LAST_USE}{{key_id_hash="sha256:k",provider_name="p",transformation_type="from_storage"}} 1.7000000015e+09
{KEY_LAST_USE}{{key_id_hash="sha256:k",provider_name="p",transformation_type="to_storage"}} 1.8e+09
{CONFIG}{{apiserver_id_hash="sha256:a",hash="sha256:c"}} 1
{BUILD}{{git_version="v1.34.3",platform="linux/amd64"}} 1
{START} 1.79818e+09
"#
        ))
        .unwrap();
        assert_eq!((server.id_hash.as_deref(), server.version.as_deref()), (Some("sha256:a"), Some("v1.34.3")));
        assert_eq!(server.counters.writes.by_key["sha256:k"], 1_200_000);
        assert_eq!(server.counters.writes.by_prefix, [(("secrets".to_owned(), String::new()), 2)].into());
        assert_eq!(server.counters.last_reads["sha256:k"], 1_700_000_001);
        assert_eq!(server.counters.failed_reads, [(("a.b".to_owned(), "k8s:enc:kms:v2:p:".to_owned()), 41)].into());
        assert!(server.providers.contains("p") && server.config_hash.as_deref() == Some("sha256:c"));
    }

    #[test]
    fn a_page_that_could_hide_a_use_or_a_restart_is_refused() {
        assert!(parse("<html>").is_err());
        assert!(parse(&format!("{START} 1\n{KEY_USES}{{key_id_hash=\"k\"}} 1")).is_err());
    }
}
