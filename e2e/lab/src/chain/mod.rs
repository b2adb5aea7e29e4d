//! Spec chains: a field is set, changed, removed, broken and repaired, and its object ends as a fresh one would.
//!
//! Each [`Chain`] has an object of its own, and all take each step side by side under one controller. In a chain's
//! values, `$` stands for the name of its object.

mod coverage;
mod table;

use anyhow::{Context, Result, bail, ensure};
use handover_common::conditions;
use serde_json::Value;

use self::table::Effect;
pub use self::{
    coverage::ensure_complete,
    table::{Chain, Field},
};
use crate::{Objects, until};

/// How the chains create and observe the objects of one controller.
#[allow(async_fn_in_trait, reason = "scenarios stay on one thread")]
pub trait Driver {
    /// Where the object of this kind and name lives.
    fn collection(&self, kind: &str, name: &str) -> Objects;

    /// Creates the object, and all that it needs.
    async fn create(&self, name: &str, object: &Value) -> Result<()>;

    /// All that the controller has made of the object, without what is random. An error while it is not done.
    async fn observe(&self, kind: &str, name: &str) -> Result<Value>;

    /// The errors that the controller reports about the object. By default, its conditions.
    async fn reported_errors(&self, kind: &str, name: &str) -> Result<String> {
        Ok(Value::from(conditions_of(&self.collection(kind, name).get(name).await?)?).to_string())
    }

    /// Returns once the controller has seen every edit, for kinds whose status does not tell.
    async fn catch_up(&self) -> Result<()> {
        Ok(())
    }
}

/// An object's conditions as `Type=Status Reason: message`, provided that they are of its present generation.
pub fn conditions_of(object: &Value) -> Result<Vec<String>> {
    let list: Vec<conditions::Condition> =
        serde_json::from_value(object["status"]["conditions"].clone()).context("it has no conditions")?;
    conditions::check(&list, object["metadata"]["generation"].as_i64()).map_err(anyhow::Error::msg)?;
    Ok(list.iter().map(|c| format!("{}={} {}: {}", c.type_, c.status, c.reason, c.message)).collect())
}

/// Runs all the chains. The fresh objects are created while the others are invalid, which shows that an invalid object
/// blocks no other.
pub async fn run(driver: &impl Driver, chains: &[Chain]) -> Result<()> {
    let named = |prefix: &str| -> Vec<ChainObject<'_, _>> {
        (chains.iter().enumerate())
            .map(|(index, chain)| ChainObject { driver, chain, name: format!("{prefix}-{}-{index:02}", chain.tag()) })
            .collect()
    };
    let (objects, fresh_objects) = (named("chain"), named("fresh"));
    for object in &objects {
        object.create(&object.chain.start()).await?;
    }
    edit(driver, &objects).await?;
    for object in &objects {
        object.apply_invalid().await?;
    }
    for object in &fresh_objects {
        object.create(&object.chain.end()).await?;
    }
    let fresh = states(driver, &fresh_objects).await?;
    for object in &objects {
        object.apply(&object.chain.end()).await?;
    }
    driver.catch_up().await?;
    for (object, fresh) in objects.iter().zip(&fresh) {
        object.becomes("after its repair, as a fresh start", fresh).await?;
    }
    Ok(())
}

/// Runs a chain on a singleton that exists already. For the fresh start it is deleted and created again.
pub async fn run_singleton(driver: &impl Driver, chain: &Chain, name: &str) -> Result<()> {
    let object = ChainObject { driver, chain, name: name.to_owned() };
    object.apply(&chain.start()).await?;
    edit(driver, std::slice::from_ref(&object)).await?;
    object.apply_invalid().await?;
    object.apply(&chain.end()).await?;
    let repaired = object.state("after its repair", |_| Ok(())).await?;
    driver.collection(chain.kind(), name).delete(name).await?;
    object.create(&chain.end()).await?;
    object.becomes("on a fresh start, as after its repair", &repaired).await
}

/// Sets, changes and removes each chain's fields, and checks the effect of each step.
async fn edit<D: Driver>(driver: &D, objects: &[ChainObject<'_, D>]) -> Result<()> {
    let start = states(driver, objects).await?;
    let mut before = start.clone();
    for (step, least_effect, manifest) in
        [("set", Effect::Once, Chain::set as fn(&Chain) -> Value), ("changed", Effect::Twice, Chain::changed)]
    {
        for object in objects {
            object.apply(&manifest(object.chain)).await?;
        }
        driver.catch_up().await?;
        for (object, before) in objects.iter().zip(&mut before) {
            let has_effect = |state: &Value| {
                ensure!(object.chain.effect < least_effect || state != before, "it is still {state}");
                Ok(())
            };
            *before = object.state(&format!("once {step}"), has_effect).await?;
        }
    }
    for object in objects {
        object.apply(&object.chain.removed()).await?;
    }
    driver.catch_up().await?;
    for (object, start) in objects.iter().zip(&start).filter(|(object, _)| !object.chain.one_way) {
        object.becomes("once removed, as at its start", start).await?;
    }
    Ok(())
}

async fn states<D: Driver>(driver: &D, objects: &[ChainObject<'_, D>]) -> Result<Vec<Value>> {
    driver.catch_up().await?;
    let mut states = Vec::new();
    for object in objects {
        states.push(object.state("at its start", |_| Ok(())).await?);
    }
    Ok(states)
}

/// A chain, and the object that it edits.
struct ChainObject<'a, D> {
    driver: &'a D,
    chain: &'a Chain,
    name: String,
}

impl<D: Driver> ChainObject<'_, D> {
    fn with_name(&self, manifest: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&manifest.to_string().replace('$', &self.name))?)
    }

    async fn create(&self, manifest: &Value) -> Result<()> {
        self.driver.create(&self.name, &self.with_name(manifest)?).await.with_context(|| self.chain.to_string())
    }

    async fn apply(&self, manifest: &Value) -> Result<()> {
        self.driver.collection(self.chain.kind(), &self.name).apply(&self.with_name(manifest)?).await.map(drop)
    }

    /// Waits for a state that passes `check`.
    async fn state(&self, when: &str, check: impl Fn(&Value) -> Result<()>) -> Result<Value> {
        until(&format!("{} ({}) {when}", self.name, self.chain), async || {
            let state = self.driver.observe(self.chain.kind(), &self.name).await?;
            let state = serde_json::from_str(&state.to_string().replace(&self.name, "$"))?;
            check(&state).map(|()| state)
        })
        .await
    }

    async fn becomes(&self, when: &str, wanted: &Value) -> Result<()> {
        let is_equal = |state: &Value| {
            ensure!(state == wanted, "it is\n{state}\nand not\n{wanted}");
            Ok(())
        };
        self.state(when, is_equal).await.map(drop)
    }

    /// Applies each invalid value in turn. The apiserver or the controller must report the expected error.
    async fn apply_invalid(&self) -> Result<()> {
        for (manifest, expected) in self.chain.invalid_manifests() {
            let what = format!("the error {expected:?} of {} ({})", self.name, self.chain);
            if let Err(refusal) = self.apply(&manifest).await {
                ensure!(format!("{refusal:#}").contains(expected), "{what} is not in: {refusal:#}");
                continue;
            }
            until(&what, async || match self.driver.reported_errors(self.chain.kind(), &self.name).await? {
                reported if reported.contains(expected) => Ok(()),
                reported => bail!("there is only {reported}"),
            })
            .await?;
        }
        Ok(())
    }
}
