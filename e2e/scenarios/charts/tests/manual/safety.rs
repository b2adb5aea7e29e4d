//! Finds commands that could reach the wrong namespace, or another operator's resources.

use regex_lite::Regex;

/// The commands that work in a namespace.
const NAMESPACED: &str = "(?:kubectl(?: -\\S+(?: [^- ]\\S*)?)* \
    (?:annotate|apply|create|delete|describe|edit|events|exec|get|label|logs|patch|replace|rollout|scale|set|wait)\
    |helm (?:get|history|install|rollback|status|template|uninstall|upgrade)\
    |cert-rotation (?:status|check [^- ]+)|ac-finalizer (?:holds|release)|pcr-store (?:import|check-revert))";
/// What shows that a command needs no namespace: a cluster-scoped kind, or manifests that name their own.
const NEEDS_NONE: &str = "(?i)[ =](?:namespaces?|nodes?|crds?|customresourcedefinitions?|etcdencryptions?|keyringreports?\
    |consumerprofiles?|clusterroles?|clusterrolebindings?|--raw|--kustomize|--local)(?:$|[ /.,])|(?:--filename|-f)[ =][^-]";
/// Kinds whose name another operator has too.
const AMBIGUOUS: &str = r"(?i)[ ,](?:applicationcredential|approvedimage|attestationkey|trustee|machine)s?(?:$|[ ,/])";

fn matches(pattern: &str, text: &str) -> bool {
    Regex::new(pattern).unwrap().is_match(text)
}

/// Whether inline code is a command with something to act on.
pub fn has_operand(span: &str) -> bool {
    matches(r"^\S+ \S+ (?:.* )?[^- ]", span) && !matches(r"^(?:kubectl rollout|helm get) \S+$", span)
}

pub fn faults(script: &str) -> Vec<String> {
    let (script, mut faults) = (script.replace("\\\n", " "), Vec::new());
    let command =
        Regex::new(&format!(r"(?m)(?:^\s*|[|;&(] *|(?:do|then|until|if) )({NAMESPACED}\b[^|;&\n]*)")).unwrap();
    for found in command.captures_iter(&script) {
        let command = &found[1];
        let reads_manifests = matches("(?:--filename|-f)[ =]-", command);
        if !matches(" (?:-n|--namespace|-A|--all-namespaces)\\b", command)
            && !matches(NEEDS_NONE, command)
            && !reads_manifests
        {
            faults.push(format!("names no namespace: {command}"));
        }
        let resources = Regex::new(r"^kubectl(?: -\S+(?: [^- ]\S*)?)* \S+(?: -\S+(?: [^- ]\S*)?)*( \S+)").unwrap();
        let resources = resources.captures(command).map(|found| found[1].to_owned()).unwrap_or_default();
        if matches(AMBIGUOUS, &resources) || matches(&format!("--for{AMBIGUOUS}"), command) {
            faults.push(format!("does not name its resource in full: {command}"));
        }
    }
    faults
}

#[test]
fn an_unsafe_command_is_found() {
    for safe in [
        "kubectl get trustees.attestation.handover.dev trustee \\\n  --namespace a",
        "kubectl describe etcdencryption cluster",
        "kubectl get pods -A | kubectl replace --filename -",
        "cert-rotation check --cert tls.crt",
    ] {
        assert_eq!(faults(safe), [""; 0], "{safe}");
    }
    for unsafe_ in [
        "kubectl delete secret a",
        "kubectl get pods -A | kubectl delete pod b",
        "a=$(kubectl --context b get secret c)",
        "helm uninstall a",
        "ac-finalizer release a",
        "kubectl delete --namespace a secrets,approvedimages --all",
        "kubectl events --namespace a --for trustee/main",
    ] {
        assert_eq!(faults(unsafe_).len(), 1, "{unsafe_}");
    }
}
