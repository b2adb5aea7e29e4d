//! The writes of one reconcile. A failure stops no other write, and a refusal is not asked for again until
//! its retry is due.

use std::{collections::BTreeMap, fmt::Debug};

use handover_common::{
    conditions::{Because, Condition},
    finalizer::{self, Edit},
};
use handover_runtime::{
    calls::{is_lost_race, is_refusal, status_code, store_status},
    output::causes,
    process::{EventType, Manager, lost_lease},
};
use kube::{Api, Resource, ResourceExt, api::ObjectMeta, core::NamespaceResourceScope};
use serde::de::DeserializeOwned;

use super::Error;
use crate::api::{FINALIZER, Finding, Reason, Reported};

/// A kind that is known at compile time, and lives in a namespace.
pub trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned
{
}
impl<K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned> Namespaced
    for K
{
}

/// The writes that have failed, each by its object's UID and generation, and by what it was to do.
#[derive(Default)]
pub struct Refusals(BTreeMap<WriteId, FailedWrite>);

struct FailedWrite {
    why: Finding,
    /// Whether the next try has to wait for the retry.
    waits: bool,
    /// Whether this or an earlier try was refused.
    was_refused: bool,
}

type WriteId = (Option<String>, Option<i64>, String);

pub struct Writer<'a> {
    manager: &'a Manager,
    earlier: Refusals,
    /// Those of this reconcile. What is no longer asked for is thereby forgotten.
    refusals: &'a mut Refusals,
    is_retry: bool,
    error: Option<Error>,
}

/// How a reconcile has ended.
pub struct Ending {
    /// Whether something is left that no event will bring up again.
    pub is_unfinished: bool,
    /// Its first failure.
    pub error: Option<Error>,
}

impl<'a> Writer<'a> {
    pub fn new(manager: &'a Manager, refusals: &'a mut Refusals, is_retry: bool) -> Self {
        Self { manager, earlier: std::mem::take(refusals), refusals, is_retry, error: None }
    }

    /// Notes a failure, such as that of a read.
    pub fn note(&mut self, error: impl Into<Error>) {
        self.error.get_or_insert(error.into());
    }

    pub fn finish(self) -> Ending {
        Ending { is_unfinished: self.error.is_some() || !self.refusals.0.is_empty(), error: self.error }
    }

    /// Gives `object` our finalizer.
    pub async fn add_finalizer<K: Namespaced>(&mut self, object: &mut K) -> Result<(), Finding> {
        let changed = self.edit_finalizer(object, true, "it cannot be given its finalizer").await?;
        changed.into_iter().for_each(|changed| *object = changed);
        Ok(())
    }

    /// Removes our finalizer.
    pub async fn remove_finalizer<K: Namespaced>(&mut self, object: &K) -> Result<(), Finding> {
        self.edit_finalizer(object, false, "its finalizer cannot be removed").await.map(drop)
    }

    async fn edit_finalizer<K: Namespaced>(
        &mut self,
        object: &K,
        present: bool,
        what: &str,
    ) -> Result<Option<K>, Finding> {
        if finalizer::has(object.meta(), FINALIZER) == present {
            return Ok(None);
        }
        let (api, edit) = (self.api::<K>(object), Edit::default());
        let edit = if present { edit.with(FINALIZER) } else { edit.without(FINALIZER) };
        self.edit(&api, object.meta(), edit, what).await
    }

    /// Changes the finalizers or annotations of an object of any kind. `what` says what a failure means.
    pub async fn edit<K: Resource + Clone + Debug + DeserializeOwned>(
        &mut self,
        api: &Api<K>,
        seen: &ObjectMeta,
        edit: Edit,
        what: &str,
    ) -> Result<Option<K>, Finding> {
        let write = async { Ok(edit.apply(api, seen, crate::NAME).await?) };
        let id = (seen.uid.clone(), seen.generation, what.to_owned());
        self.attempt(id, Reason::FinalizerRefused, what, write).await
    }

    /// Stores `status`, which is summed up by the condition `main`. Returns whether that changed the object.
    pub async fn store<K: Namespaced + Reported>(&mut self, object: &K, status: K::Status, main: &Condition) -> bool {
        if object.status() == Some(&status) {
            return false;
        }
        let api = self.api::<K>(object);
        let write = async {
            match store_status(&api, object, status.clone(), crate::NAME).await {
                Err(kube::Error::Api(refusal)) if refusal.is_not_found() => Ok(false),
                Ok(Some(stored)) if stored.status() != Some(&status) => Err(Error::NotKept),
                stored => Ok(stored?.is_some()),
            }
        };
        // Another reason is another write: an earlier refusal must not leave a Ready in place that is no longer true.
        let id = (object.uid(), object.meta().generation, main.reason.clone());
        let was_refused = self.earlier.0.get(&id).is_some_and(|earlier| earlier.was_refused);
        let result = self.attempt(id, Reason::StatusRefused, "its status cannot be stored", write).await;
        if let Some(why) = result.as_ref().err().filter(|why| why.reason == Reason::StatusRefused && !was_refused) {
            let Condition { type_, status, reason, .. } = main;
            let note = format!("{}. It would say {type_}={status}, with the reason {reason}", why.message);
            self.manager.event(object.object_ref(&()), EventType::Warning, &why.reason.word(), &note).await;
        }
        result.unwrap_or(false)
    }

    async fn attempt<T>(
        &mut self,
        id: WriteId,
        refused: Reason,
        what: &str,
        write: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Finding> {
        let earlier = match self.earlier.0.remove(&id) {
            Some(failed) if failed.waits && !self.is_retry => return Err(self.remember(id, failed)),
            earlier => earlier,
        };
        let error = match write.await {
            Ok(result) => return Ok(result),
            Err(error) => error,
        };
        let reason = match status_code(&error) {
            _ if lost_lease(&error) => Reason::LeaseLost,
            _ if is_refusal(&error) || matches!(error, Error::NotKept) => refused,
            // The object has changed or gone, and its event brings the next reconcile.
            code if code == Some(404) || is_lost_race(&error) => Reason::Publishing,
            // The client sends no like call until the apiserver's pause is over, so this one needs no wait of ours.
            _ => Reason::WriteFailed.unless_throttled(&error),
        };
        let failed = FailedWrite {
            why: reason.because(format!("{what}: {}", causes(&error))),
            // A webhook that is down gives a 500, and would be asked again at every event too.
            waits: reason == refused || (reason == Reason::WriteFailed && earlier.is_some()),
            was_refused: reason == refused || earlier.is_some_and(|earlier| earlier.was_refused),
        };
        self.note(error);
        Err(self.remember(id, failed))
    }

    fn remember(&mut self, id: WriteId, failed: FailedWrite) -> Finding {
        let why = failed.why.clone();
        self.refusals.0.insert(id, failed);
        why
    }

    fn api<K: Namespaced>(&self, object: &K) -> Api<K> {
        Api::namespaced(self.manager.client(), &object.namespace().unwrap_or_default())
    }
}
