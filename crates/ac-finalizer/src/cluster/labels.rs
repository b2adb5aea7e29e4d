//! Labels in one allocation, and selectors over them.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

/// `key=value` pairs, each ended by a comma. Neither character can occur in a label.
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
}

/// A label selector whose operators have been checked.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Selector(Vec<Requirement>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Requirement {
    key: String,
    /// Empty stands for any value.
    values: Vec<String>,
    negated: bool,
}

impl Selector {
    pub fn parse(selector: &LabelSelector) -> Result<Self, String> {
        let mut requirements: Vec<Requirement> = (selector.match_labels.iter().flatten())
            .map(|(key, value)| Requirement { key: key.clone(), values: vec![value.clone()], negated: false })
            .collect();
        for expression in selector.match_expressions.iter().flatten() {
            let values = expression.values.clone().unwrap_or_default();
            let negated = match (expression.operator.as_str(), values.is_empty()) {
                ("In", false) | ("Exists", true) => false,
                ("NotIn", false) | ("DoesNotExist", true) => true,
                (operator, _) => {
                    return Err(format!(
                        "the operator {operator:?} on {:?} must be In or NotIn with values, or Exists or \
                         DoesNotExist without",
                        expression.key
                    ));
                }
            };
            requirements.push(Requirement { key: expression.key.clone(), values, negated });
        }
        Ok(Self(requirements))
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, values, negated }| {
            let allowed = |value: &str| values.is_empty() || values.iter().any(|allowed| allowed == value);
            labels.get(key).is_some_and(allowed) != *negated
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn check(operator: &str, key: &str, values: &[&str]) -> Result<bool, String> {
        let labels = Labels::new(Some(&from_value(json!({"service-tier": "x", "service": "heat"})).unwrap()));
        let selector = json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        Ok(Selector::parse(&from_value(selector).unwrap())?.matches(&labels))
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
