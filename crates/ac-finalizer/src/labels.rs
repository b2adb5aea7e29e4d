//! Labels in one allocation, and selectors over them.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector};

/// `key=value` pairs, each ended by a comma. Neither character can occur in a label.
///
/// Every cached pod, workload and Secret has one. Five usual labels take 132 bytes so, and 674 in the `BTreeMap`
/// that kube's `Selector` needs: 5 MiB more for 10,000 pods.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Labels(Box<str>);

impl Labels {
    pub fn new(labels: Option<&BTreeMap<String, String>>) -> Self {
        let pairs = labels.into_iter().flatten().flat_map(|(key, value)| [key, "=", value, ","]);
        Self(pairs.collect::<String>().into())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.split(',').filter_map(|pair| Some(pair.split_once('=')?.0))
    }

    /// Whether they meet every expression. kube's own `matches` takes only a `BTreeMap`.
    pub fn matches(&self, selector: &[Expression]) -> bool {
        selector.iter().all(|expression| match expression {
            Expression::Equal(key, value) => self.get(key) == Some(value),
            Expression::NotEqual(key, value) => self.get(key) != Some(value),
            Expression::In(key, values) => self.get(key).is_some_and(|value| values.contains(value)),
            Expression::NotIn(key, values) => self.get(key).is_none_or(|value| !values.contains(value)),
            Expression::Exists(key) => self.get(key).is_some(),
            Expression::DoesNotExist(key) => self.get(key).is_none(),
        })
    }
}

/// Refuses what Kubernetes does. kube alone accepts `In` with an empty list, and `Exists` with values.
pub fn parse_selector(selector: &LabelSelector) -> Result<Vec<Expression>, String> {
    for expression in selector.match_expressions.iter().flatten() {
        let (key, operator) = (&expression.key, expression.operator.as_str());
        let has_values = expression.values.as_ref().is_some_and(|values| !values.is_empty());
        if !matches!((operator, has_values), ("In" | "NotIn", true) | ("Exists" | "DoesNotExist", false)) {
            return Err(format!(
                "the operator {operator:?} on {key:?} must be In or NotIn with values, or Exists or \
                 DoesNotExist without"
            ));
        }
    }
    Selector::try_from(selector.clone()).map(Vec::from_iter).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn check(operator: &str, key: &str, values: &[&str]) -> Result<bool, String> {
        let labels = Labels::new(Some(&from_value(json!({"service-tier": "x", "service": "heat"})).unwrap()));
        let selector = json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        Ok(labels.matches(&parse_selector(&from_value(selector).unwrap())?))
    }

    #[test]
    fn operators_mean_what_they_do_in_kubernetes() {
        assert_eq!(check("In", "service", &["nova", "heat"]), Ok(true));
        assert_eq!(check("In", "service", &["x"]), Ok(false));
        assert_eq!(check("NotIn", "service", &["heat"]), Ok(false));
        assert_eq!(check("NotIn", "absent", &["heat"]), Ok(true));
        assert_eq!(check("Exists", "serv", &[]), Ok(false));
        assert_eq!(check("DoesNotExist", "service-tier", &[]), Ok(false));
    }

    #[test]
    fn a_malformed_expression_is_refused() {
        assert!(check("In", "service", &[]).is_err());
        assert!(check("Exists", "service", &["heat"]).is_err());
        assert!(check("Like", "service", &["heat"]).unwrap_err().contains("Like"));
    }
}
