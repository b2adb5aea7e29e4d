//! Gathers a snapshot, and reads what the plan asks for.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use handover_common::{conditions::Because, finalizer};
use handover_runtime::clock;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt};
use tokio::time::sleep;

use super::{
    Snapshot,
    copy_search::CopySearch,
    evidence::{Evidence, UsageSource},
    task::{Neighbour, Read, Task},
};
use crate::{
    api::{ApplicationCredential, Credential, Cutoff, ISSUER_FINALIZER, IssuerReason, Stamp},
    cluster::{NamespaceView, SecretInfo, live},
    issuer::{context::Clients, error::Result, login::Login, target, usage::Usage},
    keystone::Owner,
    render::Content,
    worker::off_thread,
};

/// A pod's creation time is in whole seconds.
const POD_TIME_STEP: Duration = Duration::from_secs(1);

/// Each entry of the ledger has up to two cutoffs, and the status must stay small however many pods start at once.
const MOST_TIED_PODS: usize = 20;

/// `None` if the resource is gone, or is going and has no finalizer of ours.
pub async fn gather(clients: &Clients<'_>) -> kube::Result<Option<Snapshot>> {
    let is_ours = |found: &ApplicationCredential| {
        found.metadata.deletion_timestamp.is_none() || finalizer::has(&found.metadata, ISSUER_FINALIZER)
    };
    let Some(resource) = clients.resources.get_opt(&clients.key.name).await?.filter(is_ours) else { return Ok(None) };
    let owner = namespace_uid(clients, &resource).await.map(|uid| Owner::new(&resource, &uid));
    Ok(Some(clients.context.dispatcher.remember(clients.key, |memory| Snapshot {
        is_test_due: memory.tested.is_none_or(|at| at.elapsed() >= clients.context.test_interval),
        locations: memory.last_seen.locations.clone(),
        ..Snapshot::new(resource, owner)
    })))
}

/// Adds the answer to the snapshot.
pub async fn answer(clients: &mut Clients<'_>, snapshot: &mut Snapshot, task: &Task, read: Read) -> Result<()> {
    let Clients { context, key, kube, resources, secrets, keystone, .. } = &*clients;
    let progress = snapshot.tasks.entry(task.clone()).or_default();
    match read {
        Read::Secret(name) => _ = progress.secrets.insert(name.clone(), secrets.get_opt(&name).await?),
        Read::Stamp(name) => progress.stamp = Some(secrets.get_opt(&name).await?.as_ref().and_then(Stamp::of)),
        Read::Login(reference) => progress.login = Some(Arc::new(Login::read(secrets, &reference).await?)),
        Read::StoredPending => {
            progress.stored_pending = Some(resources.get_opt(&key.name).await?.and_then(|it| it.status?.pending));
        }
        Read::Neighbours => progress.neighbours = Some(live::list(resources, |it| Some(neighbour(it))).await?),
        Read::Terminating => progress.terminating = Some(live::is_terminating(kube, &key.namespace).await?),
        Read::Uninstalling => {
            progress.uninstalling = Some(live::is_being_removed::<ApplicationCredential>(kube).await?);
        }
        Read::UserAtLimit => {
            progress.user_at_limit = Some(context.dispatcher.remember(key, |memory| memory.user_at_limit.take()));
        }
        Read::Users => progress.users = Some(live::users(kube, &key.namespace).await?),
        Read::CachedSecrets => progress.cached_secrets = Some(context.index.secrets(&key.namespace)),
        Read::Revoked => progress.revoked = Some(revoked_by_secret(clients)),
        Read::Cutoff(written) => progress.cutoff = Some(cutoff(clients, written).await),
        Read::Composed { existing, login, id, secret } => {
            let (spec, owner) = (snapshot.resource.spec.target.clone(), key.name.clone());
            let composed = off_thread(move || {
                let content =
                    Content { cloud: &login.cloud, ca: login.endpoint.ca.as_deref(), id: &id, secret: &secret };
                target::compose(existing.as_ref(), &owner, spec, &content)
            });
            progress.composed = Some(Arc::new(composed.await?));
        }
        Read::Pending(session, intent) => {
            progress.pending = Some(keystone.find(&session, &intent.user_id, &intent.name).await?);
        }
        Read::Published(session, Credential { id, origin, .. }) => {
            progress.published.insert(id.clone(), keystone.get(&session, &origin.user_id, &id).await?);
        }
        Read::Test(endpoint, id, secret) => {
            let works = keystone.test(&endpoint, &id, &secret).await?;
            if works && snapshot.status.current.as_ref().is_some_and(|current| current.id == id) {
                clients.note_test();
            }
            progress.tests.insert(id, works);
        }
        Read::Caches => snapshot.cached = Some(clients.views.home()),
        Read::CachedUsage => {
            snapshot.locations = CopySearch::new(clients, snapshot)?.refresh(&snapshot.locations).await;
            let usage = |it: &Credential| (it.id.clone(), clients.views.usage(it, snapshot.locations.get(&it.id)));
            snapshot.evidence = Some(Evidence::from_caches(snapshot.to_revoke().map(usage).collect()));
        }
        Read::LiveUsage(source, candidates) => live_usage(clients, snapshot, source, candidates).await?,
        Read::OwnSecret(credential) => {
            let secret = secrets.get_opt(&credential.origin.secret_name).await?;
            if let Some(Evidence { usage, home: Some(home), .. }) = &mut snapshot.evidence {
                let info = secret.as_ref().map(|secret| SecretInfo::new(&secret.metadata));
                usage.entry(credential.id.clone()).or_default().add(Usage::of(&credential, info.as_ref(), home));
            }
            progress.secrets.insert(credential.origin.secret_name, secret);
        }
    }
    Ok(())
}

/// The IDs that this resource has revoked, for each of their Secrets that the cache shows as issued and not deleted.
pub fn revoked_by_secret(Clients { context, key, .. }: &Clients<'_>) -> BTreeMap<String, Vec<String>> {
    let mut revoked = context.dispatcher.revoked.by_secret(key);
    let cached = context.index.secrets(&key.namespace);
    let issued = cached.iter().filter(|secret| secret.is_issued() && secret.deleted.is_none());
    issued.filter_map(|secret| Some((secret.name.to_string(), revoked.remove(&*secret.name)?))).collect()
}

async fn live_usage(
    clients: &mut Clients<'_>,
    snapshot: &mut Snapshot,
    source: UsageSource,
    candidates: Vec<Credential>,
) -> Result<()> {
    match source {
        UsageSource::Unwatched => {
            snapshot.locations.retain(|id, _| candidates.iter().all(|candidate| candidate.id != *id));
            let doubts = CopySearch::new(clients, snapshot)?.unwatched_namespaces().await;
            snapshot.evidence.get_or_insert_default().add(source, candidates, |_| doubts.clone());
        }
        UsageSource::Home => {
            let (home, cached) = (live::users(&clients.kube, &clients.key.namespace).await?, clients.views.home());
            let evidence = snapshot.evidence.get_or_insert_default();
            let secret = |credential: &Credential| cached.secret(&credential.origin.secret_name).map(AsRef::as_ref);
            evidence.add(source, candidates, |credential| Usage::of(credential, secret(credential), &home));
            evidence.home = Some(Arc::new(home));
        }
        UsageSource::CopySearch => {
            let (copies, doubts) = CopySearch::new(clients, snapshot)?.find_all().await?;
            let evidence = snapshot.evidence.get_or_insert_default();
            evidence.add(source, candidates, |_| doubts.clone());
            evidence.copies = copies;
        }
        UsageSource::Copy(index) => {
            let evidence = snapshot.evidence.get_or_insert_default();
            let copy = evidence.copies[index].clone();
            let namespace = &copy.key().namespace;
            let (there, cached) = (users_in(clients, evidence, namespace).await?, clients.views.of(namespace));
            evidence.add(source, candidates, |credential| {
                let Some(location) = copy.location(credential, &snapshot.status) else { return Usage::default() };
                let usage = location.usage(cached.secret(&location.secret.name).map(AsRef::as_ref), &there);
                if usage.describe().is_some() {
                    snapshot.locations.insert(credential.id.clone(), location);
                }
                usage
            });
        }
    }
    Ok(())
}

/// Each namespace is read once, for all the copies in it.
async fn users_in(clients: &Clients<'_>, evidence: &mut Evidence, namespace: &Arc<str>) -> Result<Arc<NamespaceView>> {
    match (&evidence.home, &evidence.elsewhere) {
        (Some(home), _) if *namespace == clients.key.namespace => Ok(home.clone()),
        (_, Some((last, view))) if last == namespace => Ok(view.clone()),
        _ => {
            evidence.elsewhere = None;
            let view = Arc::new(live::users(&clients.kube, namespace).await?);
            Ok(evidence.elsewhere.insert((namespace.clone(), view)).1.clone())
        }
    }
}

fn neighbour(resource: ApplicationCredential) -> Neighbour {
    let (name, status) = (resource.name_any(), resource.status.unwrap_or_default());
    let logins = status.ledger().map(|origin| &origin.auth_secret_ref).chain([&resource.spec.auth_secret_ref]);
    let logins = logins.map(|login| login.name.clone()).collect();
    Neighbour { name, logins, target: status.current.map(|current| current.origin.secret_name) }
}

/// A resource cannot outlive its Namespace, so one read serves for as long as its own UID is the same.
async fn namespace_uid(clients: &Clients<'_>, resource: &ApplicationCredential) -> Result<String> {
    let (dispatcher, key) = (clients.context.dispatcher, clients.key);
    let known = dispatcher.remember(key, |memory| memory.namespace_uid.clone());
    if let Some((_, uid)) = known.filter(|(of, _)| *of == resource.metadata.uid) {
        return Ok(uid);
    }
    let namespace = Api::<Namespace>::all(clients.kube.clone()).get_metadata(&key.namespace).await?;
    let uid = namespace.uid().ok_or_else(|| IssuerReason::ApiserverError.because("the Namespace has no UID"))?;
    dispatcher.remember(key, |memory| memory.namespace_uid = Some((resource.uid(), uid.clone())));
    Ok(uid)
}

/// Divides the pods that can have read the Secret before it was `written` from those that cannot.
async fn cutoff(clients: &Clients<'_>, written: Option<Timestamp>) -> Cutoff {
    let now = clock::now();
    let listed = live::pods(&clients.kube, &clients.key.namespace).await;
    match listed.as_ref().map(|pods| Cutoff::new(written, now, pods)) {
        Ok(exact) if exact.tied_pods.len() <= MOST_TIED_PODS => exact,
        // With no list to break the tie, every pod of that second counts as earlier. So that second must be over
        // before we restart anything, or the new pods would keep the old credential for as long as they run.
        _ => {
            sleep(POD_TIME_STEP).await;
            let newest = listed.iter().flatten().map(|pod| pod.created).fold(now, Timestamp::max);
            Cutoff::new(written.unwrap_or(newest).checked_add(POD_TIME_STEP).ok(), now, [])
        }
    }
}
