//! Takes the object out of a refusal that quotes it.
//!
//! An apiserver that cannot decode a patched object answers 422 with the whole of it, a Secret's data included. Errors
//! end up in logs, Events and statuses, so none may have that.

use kube::core::Status;

/// `body` is that of a 422. Any other refusal stays as it is.
pub(super) fn quoted_object(body: Vec<u8>) -> Vec<u8> {
    let Ok(status) = serde_json::from_slice::<Status>(&body) else { return body };
    if !status.details.iter().flat_map(|details| &details.causes).any(|cause| cause.field == "patch") {
        return body;
    }
    // Within the quoted object every quote is escaped, so what follows this is outside it.
    let why = status.message.rsplit_once("}\": ").map_or("it gives no cause", |(_, why)| why);
    let message = format!("the apiserver cannot decode the patched object: {why}");
    serde_json::to_vec(&Status { message, details: None, ..status }).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(field: &str, message: &str) -> Vec<u8> {
        let details = json!({"causes": [{"reason": "FieldValueInvalid", "field": field, "message": message}]});
        json!({"status": "Failure", "code": 422, "reason": "Invalid", "message": message, "details": details})
            .to_string()
            .into()
    }

    #[test]
    fn the_object_goes_and_the_cause_stays() {
        let object = format!("{:?}", r#"{"metadata":{"a":"}": "},"data":{"key":"hunter2"}}"#);
        for (message, why) in [(format!("patch: {object}: bad time"), "bad time"), (object, "it gives no cause")] {
            let redacted = String::from_utf8(quoted_object(refusal("patch", &message))).unwrap();
            assert!(!redacted.contains("hunter2"), "{redacted}");
            let status: Status = serde_json::from_str(&redacted).unwrap();
            assert!(status.code == 422 && status.message.ends_with(why), "{redacted}");
        }
    }

    #[test]
    fn other_refusals_stay() {
        for body in [refusal("spec.replicas", "must be positive"), b"no JSON".to_vec()] {
            assert_eq!(quoted_object(body.clone()), body);
        }
    }
}
