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

/// What the chains need to know of one controller.
#[allow(async_fn_in_trait, reason = "scenarios stay on one thread")]
pub trait Ground {
    /// Where the object of this kind and name lives.
    fn collection(&self, kind: &str, name: &str) -> Objects;

    /// Creates the object, and all that it needs.
    async fn create(&self, name: &str, object: &Value) -> Result<()>;

    /// All that the controller has made of the object, without what is random. An error while it is not done.
    async fn observe(&self, kind: &str, name: &str) -> Result<Value>;

    /// What the controller has to say against the object.
    async fn complaints(&self, kind: &str, name: &str) -> Result<String> {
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

/// Walks all the chains. The fresh objects are made while the others are broken, so these must not hold them up.
pub async fn walk(ground: &impl Ground, chains: &[Chain]) -> Result<()> {
    let named = |prefix: &str| -> Vec<Link<'_, _>> {
        (chains.iter().enumerate())
            .map(|(index, chain)| Link { ground, chain, name: format!("{prefix}-{}-{index:02}", chain.tag()) })
            .collect()
    };
    let (links, twins) = (named("chain"), named("fresh"));
    for link in &links {
        link.create(&link.chain.start()).await?;
    }
    edit(ground, &links).await?;
    for link in &links {
        link.spoil().await?;
    }
    for twin in &twins {
        twin.create(&twin.chain.end()).await?;
    }
    let fresh = states(ground, &twins).await?;
    for link in &links {
        link.apply(&link.chain.end()).await?;
    }
    ground.catch_up().await?;
    for (link, fresh) in links.iter().zip(&fresh) {
        link.becomes("after its repair, as a fresh start", fresh).await?;
    }
    Ok(())
}

/// Walks a chain of an object that exists already and has no equal. It is deleted and created anew for the fresh start.
pub async fn walk_alone(ground: &impl Ground, chain: &Chain, name: &str) -> Result<()> {
    let link = Link { ground, chain, name: name.to_owned() };
    link.apply(&chain.start()).await?;
    edit(ground, std::slice::from_ref(&link)).await?;
    link.spoil().await?;
    link.apply(&chain.end()).await?;
    let repaired = link.state("after its repair", |_| Ok(())).await?;
    ground.collection(chain.kind(), name).delete(name).await?;
    link.create(&chain.end()).await?;
    link.becomes("on a fresh start, as after its repair", &repaired).await
}

/// Sets, changes and removes.
async fn edit<G: Ground>(ground: &G, links: &[Link<'_, G>]) -> Result<()> {
    let start = states(ground, links).await?;
    let mut before = start.clone();
    for (step, least_effect, manifest) in
        [("set", Effect::Once, Chain::set as fn(&Chain) -> Value), ("changed", Effect::Twice, Chain::changed)]
    {
        for link in links {
            link.apply(&manifest(link.chain)).await?;
        }
        ground.catch_up().await?;
        for (link, before) in links.iter().zip(&mut before) {
            let has_effect = |state: &Value| {
                ensure!(link.chain.effect < least_effect || state != before, "it is still {state}");
                Ok(())
            };
            *before = link.state(&format!("once {step}"), has_effect).await?;
        }
    }
    for link in links {
        link.apply(&link.chain.removed()).await?;
    }
    ground.catch_up().await?;
    for (link, start) in links.iter().zip(&start).filter(|(link, _)| !link.chain.one_way) {
        link.becomes("once removed, as at its start", start).await?;
    }
    Ok(())
}

async fn states<G: Ground>(ground: &G, links: &[Link<'_, G>]) -> Result<Vec<Value>> {
    ground.catch_up().await?;
    let mut states = Vec::new();
    for link in links {
        states.push(link.state("at its start", |_| Ok(())).await?);
    }
    Ok(states)
}

/// A chain, and the object that walks it.
struct Link<'a, G> {
    ground: &'a G,
    chain: &'a Chain,
    name: String,
}

impl<G: Ground> Link<'_, G> {
    fn own(&self, manifest: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&manifest.to_string().replace('$', &self.name))?)
    }

    async fn create(&self, manifest: &Value) -> Result<()> {
        self.ground.create(&self.name, &self.own(manifest)?).await.with_context(|| self.chain.to_string())
    }

    async fn apply(&self, manifest: &Value) -> Result<()> {
        self.ground.collection(self.chain.kind(), &self.name).apply(&self.own(manifest)?).await.map(drop)
    }

    /// Waits for a state that passes `check`.
    async fn state(&self, when: &str, check: impl Fn(&Value) -> Result<()>) -> Result<Value> {
        until(&format!("{} ({}) {when}", self.name, self.chain), async || {
            let state = self.ground.observe(self.chain.kind(), &self.name).await?;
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

    /// Tries each bad value in turn. The apiserver or the controller must name its fault.
    async fn spoil(&self) -> Result<()> {
        for (manifest, complaint) in self.chain.spoilt() {
            let what = format!("the complaint {complaint:?} of {} ({})", self.name, self.chain);
            if let Err(refusal) = self.apply(&manifest).await {
                ensure!(format!("{refusal:#}").contains(complaint), "{what} is not in: {refusal:#}");
                continue;
            }
            until(&what, async || match self.ground.complaints(self.chain.kind(), &self.name).await? {
                said if said.contains(complaint) => Ok(()),
                said => bail!("there is only {said}"),
            })
            .await?;
        }
        Ok(())
    }
}
