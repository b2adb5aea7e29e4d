//! Finds commands that could reach the wrong namespace, or another operator's resources.

use regex_lite::Regex;

/// Flags, each with its value. One with `=` has it already.
const FLAGS: &str = r"(?: -\S+=\S*| -[^= ]+(?: [^- ]\S*)?)*";
const VERBS: &str = "annotate|apply|create|delete|describe|edit|events|exec|get|label|logs|patch|port-forward|replace\
    |rollout|scale|set|wait";
/// The other commands that work in a namespace.
const OTHERS: &str = "helm (?:get|history|install|rollback|status|template|uninstall|upgrade)\
    |cert-rotation (?:status|check [^- ]+)|ac-finalizer (?:holds|release)|pcr-store (?:import|check-revert)";
/// What shows that a command needs no namespace: a cluster-scoped kind, or manifests, which can name their own.
const NEEDS_NONE: &str = "(?i)[ =](?:namespaces?|nodes?|crds?|customresourcedefinitions?|etcdencryptions?\
    |keyringreports?|consumerprofiles?|clusterroles?|clusterrolebindings?|--raw|--kustomize|--local|--filename)\
    (?:$|[ /.,=])";
/// Kinds whose name another operator has too.
const AMBIGUOUS: &str = r"(?i)[ ,=](?:applicationcredential|approvedimage|attestationkey|trustee|machine)s?(?:$|[ ,/])";

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).unwrap()
}

/// Whether inline code is a command with something to act on.
pub fn has_operand(span: &str) -> bool {
    regex(r"^\S+ \S+ (?:.* )?[^- ]").is_match(span) && !regex(r"^(?:kubectl rollout|helm get) \S+$").is_match(span)
}

pub fn faults(script: &str) -> Vec<String> {
    let script = regex(r" *\\\n *").replace_all(script, " ").into_owned();
    // Helm fills these in.
    let script = regex(r"\{\{.*?\}\}").replace_all(&script, "VALUE").into_owned();
    let start = r"(?m)(?:^\s*|[|;&(] *|(?:do|then|until|if) )";
    let commands = regex(&format!(r"{start}((?:kubectl{FLAGS} (?:{VERBS})|{OTHERS})\b[^|;&\n]*)"));
    let (resources, mut faults) = (regex(&format!(r"^kubectl{FLAGS} (?:{VERBS}){FLAGS}( [^- ]\S*)")), Vec::new());
    for found in commands.captures_iter(&script) {
        let command = &found[1];
        if !regex(&format!(r" (?:-n|--namespace|-A|--all-namespaces)\b|{NEEDS_NONE}")).is_match(command) {
            faults.push(format!("names no namespace: {command}"));
        }
        let is_ambiguous = resources.captures(command).is_some_and(|found| regex(AMBIGUOUS).is_match(&found[1]));
        if is_ambiguous || regex(&format!("--for{AMBIGUOUS}")).is_match(command) {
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
        "kubectl logs -f a",
        "kubectl port-forward service/a 80",
        "helm uninstall a",
        "ac-finalizer release a",
        "kubectl delete --namespace a \\\n  secrets,approvedimages --all",
        "kubectl --namespace {{ .Release.Namespace }} get approvedimages",
        "kubectl wait --namespace a --for=condition=Ready trustees/main --timeout=5m",
        "kubectl events --namespace a --for trustee/main",
    ] {
        assert_eq!(faults(unsafe_).len(), 1, "{unsafe_}");
    }
}
