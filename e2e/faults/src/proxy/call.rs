//! Classifies a request, and gives it a label that is the same in every run.

use http::{Method, Uri};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallClass {
    Read,
    Watch,
    /// Anything but a GET or a test attestation, so a login too.
    Write,
    /// A request for the Lease of a controller's leader election.
    Election,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Call {
    pub class: CallClass,
    /// Such as `list:pods`, `put:trustees/status` or `get:/v2/os/blobs/ID`.
    pub label: String,
}

impl Call {
    pub fn to_apiserver(method: &Method, uri: &Uri) -> Self {
        let segments: Vec<&str> = uri.path().split('/').skip(1).collect();
        let rest = match segments.as_slice() {
            ["api", _, rest @ ..] | ["apis", _, _, rest @ ..] => rest,
            _ => &[],
        };
        let rest = match rest {
            ["namespaces", _, rest @ ..] if !rest.is_empty() => rest,
            rest => rest,
        };
        let watches = uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        let call = |class, verb: &str, what: &str| Self { class, label: format!("{verb}:{what}") };
        let (verb, class) = (method.as_str().to_lowercase(), CallClass::of(method));
        match rest {
            [] => Self::to_other(method, uri),
            [resource] if watches => call(CallClass::Watch, "watch", resource),
            [resource] if class == CallClass::Read => call(class, "list", resource),
            // These Leases decide which release serves a namespace. They are not for leader election.
            ["leases", name] if name.ends_with(".handover.dev") => call(class, &verb, "leases"),
            ["leases", ..] => call(CallClass::Election, &verb, "leases"),
            [resource, _, part] => call(class, &verb, &format!("{resource}/{part}")),
            [resource, ..] => call(class, &verb, resource),
        }
    }

    /// Whether it is a call to the apiserver about objects of a kind. Other labels have a path.
    pub fn concerns_objects(&self) -> bool {
        !self.label.contains(":/")
    }

    /// Whether it patches an object, and not a subresource.
    pub fn is_patch(&self) -> bool {
        self.label.starts_with("patch:") && !self.label.contains('/')
    }

    pub fn is_login(&self) -> bool {
        self.label.ends_with("/auth/tokens")
    }

    pub fn to_other(method: &Method, uri: &Uri) -> Self {
        let is_id = |segment: &str| segment.len() >= 32;
        let path: Vec<&str> =
            uri.path().split('/').map(|segment| if is_id(segment) { "ID" } else { segment }).collect();
        // Trustee keeps nothing of an attestation but a session, and pcr-store makes them at rest.
        let attests = ["/kbs/v0/auth", "/kbs/v0/attest"].contains(&uri.path());
        let class = if attests { CallClass::Read } else { CallClass::of(method) };
        Self { class, label: format!("{}:{}", method.as_str().to_lowercase(), path.join("/")) }
    }
}

impl CallClass {
    fn of(method: &Method) -> Self {
        if [Method::GET, Method::HEAD].contains(method) { Self::Read } else { Self::Write }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_has_no_name_in_it() {
        for (request, class, label) in [
            ("GET /api/v1/namespaces/a/pods?limit=1", CallClass::Read, "list:pods"),
            ("GET /api/v1/namespaces/a/pods?&watch=true", CallClass::Watch, "watch:pods"),
            ("GET /api/v1/namespaces/a", CallClass::Read, "get:namespaces"),
            ("GET /apis/apps/v1", CallClass::Read, "get:/apis/apps/v1"),
            ("PUT /apis/g/v1/namespaces/a/trustees/main/status", CallClass::Write, "put:trustees/status"),
            ("PUT /apis/coordination.k8s.io/v1/namespaces/a/leases/ours", CallClass::Election, "put:leases"),
            ("PATCH /apis/g/v1/namespaces/a/leases/cert-rotation.handover.dev", CallClass::Write, "patch:leases"),
            ("GET /apis/coordination.k8s.io/v1/namespaces/kube-system/leases", CallClass::Read, "list:leases"),
            ("POST /kbs/v0/attest", CallClass::Read, "post:/kbs/v0/attest"),
            ("DELETE /v3/users/0123456789abcdef0123456789abcdef", CallClass::Write, "delete:/v3/users/ID"),
        ] {
            let (method, uri) = request.split_once(' ').unwrap();
            let call = Call::to_apiserver(&method.parse().unwrap(), &uri.parse().unwrap());
            assert_eq!(call, Call { class, label: label.to_owned() });
        }
    }
}
