//! Stands in for `apply`, the cluster and Keystone, so that a test can follow the real plan to its end.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use handover_common::conditions::Because;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;
use serde_json::{from_value, json};

use super::{
    plan,
    step::{Action, Amendment, Deletion, Plan, Step},
};
use crate::{
    api::{AuthSecretRef, Credential, Cutoff, GuardReason, ISSUED, Intent, IssuerReason, Stamp, stamp},
    cluster::{Failure, NamespaceView, SecretInfo, Workloads},
    issuer::{
        copies::FoundCopy,
        error::Result,
        login::Login,
        snapshot::{Evidence, Read, Snapshot, Task, UsageSource},
        usage::Usage,
    },
    keystone::{Issued, Session},
    render::{CLOUDS_KEY, ID_KEY, SECRET_KEY},
};

/// What is outside the snapshot.
#[derive(Default)]
pub struct Simulation {
    pub secrets: BTreeMap<String, Secret>,
    pub cached_secrets: Vec<Arc<SecretInfo>>,
    /// By the name of their Secret, the IDs that this process has revoked.
    pub revoked: BTreeMap<String, Vec<String>>,
    pub keystone: Vec<Issued>,
    /// How far Keystone's clock is behind ours.
    pub keystone_lag: SignedDuration,
    pub user_limit: Option<usize>,
    /// The IDs of the credentials that cannot log in.
    pub broken: Vec<&'static str>,
    /// By ID, who has a credential: as the caches say, and as a live source does.
    pub cached: BTreeMap<String, Usage>,
    pub live: Vec<(UsageSource, String, Usage)>,
    pub copies: usize,
    pub is_uninstalling: bool,
    pub is_overtaken: bool,
    /// The workloads of the namespace cannot be read.
    pub is_unreadable: bool,
    pub user_at_limit: Option<String>,
    /// The first step whose description begins so fails for this reason.
    pub failure: Option<(&'static str, IssuerReason)>,
    /// How long each live read of usage takes.
    pub read_time: SignedDuration,
    /// A description of each write, and of each request for live usage.
    pub trace: Vec<String>,
}

pub const USER: &str = "u";
pub const URL: &str = "https://k.example/v3";

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn login() -> Arc<Login> {
    static LOGIN: LazyLock<Arc<Login>> = LazyLock::new(|| {
        let auth = json!({"auth_url": URL, "user_id": USER, "password": "p", "project_id": "p"});
        let clouds = ByteString(json!({"clouds": {"a": {"auth": auth}}}).to_string().into());
        let secret = Secret { data: Some([(CLOUDS_KEY.to_owned(), clouds)].into()), ..Secret::default() };
        Arc::new(Login::parse(Some(secret), AuthSecretRef { name: "login".to_owned(), cloud: None }).unwrap())
    });
    LOGIN.clone()
}

/// A Secret as the resource `cloud` writes it with this credential.
pub fn issued_secret(name: &str, id: &str) -> Secret {
    let data = [(ID_KEY, id), (SECRET_KEY, "secret")].map(|(key, text)| (key.to_owned(), ByteString(text.into())));
    let mut secret = Secret { data: Some(data.into()), ..Secret::default() };
    let keys = [ID_KEY, SECRET_KEY].map(str::to_owned);
    let digest = stamp::digest(&secret, &keys);
    let stamp = json!({
        "version": 1, "owner": "cloud", "name": name, "id": id, "expiresAt": at(900), "replaced": false,
        "keys": keys, "digest": digest,
    });
    secret.labels_mut().insert(ISSUED.to_owned(), "true".to_owned());
    secret.annotations_mut().insert(ISSUED.to_owned(), stamp.to_string());
    secret
}

impl Simulation {
    /// Runs one reconcile, which begins at `now`.
    pub fn reconcile(&mut self, snapshot: &mut Snapshot, mut now: Timestamp) -> Result<()> {
        for _ in 0..2000 {
            let Action { task, step, then } = match plan(snapshot, now) {
                Plan::Next(action) => *action,
                Plan::Finished(result) => return result,
            };
            if matches!(step, Step::Read(Read::LiveUsage(..))) {
                now += self.read_time;
            }
            let description = describe(&step);
            let failure = self.failure.take_if(|(start, _)| description.starts_with(*start));
            self.trace.extend(Some(description).filter(|it| !it.is_empty()));
            let result = match failure {
                Some((_, reason)) => Err(reason.because("it failed").into()),
                None => {
                    self.take(snapshot, &task, step, now);
                    Ok(())
                }
            };
            snapshot.resource.status = Some(snapshot.status.clone());
            snapshot.note_step(task, result, then);
        }
        panic!("the plan does not end: {:?}", self.trace.last());
    }

    fn take(&mut self, snapshot: &mut Snapshot, task: &Task, step: Step, now: Timestamp) {
        match step {
            Step::Read(read) => self.answer(snapshot, task, read, now),
            Step::Amend(amendment) => amendment.apply_to(&mut snapshot.status),
            Step::NoteBlockers(blockers) => snapshot.note_blockers(blockers),
            Step::LogIn(login) => {
                let (endpoint, time) = (login.endpoint.clone(), now - self.keystone_lag);
                let session = Session { endpoint, token: "token".into(), user_id: USER.to_owned(), time };
                snapshot.progress(task).session = Some(Arc::new(session));
            }
            Step::HoldLogin(_) => snapshot.progress(task).is_login_held = true,
            Step::StoreIntent { spec_hash, .. } => {
                let intent = json!({
                    "name": "new", "reason": "", "secretName": "t", "authSecretRef": {"name": "login"}, "authUrl": URL,
                    "userId": USER, "owner": snapshot.owner().unwrap().id, "specHash": spec_hash,
                });
                snapshot.status.pending = from_value(intent).unwrap();
            }
            Step::Stage(name) => _ = snapshot.progress(task).secrets.insert(name, Some(issued_secret("", ""))),
            Step::Create { .. } if self.user_limit == Some(self.keystone.len()) => {
                snapshot.progress(task).created = Some(Err(IssuerReason::LimitReached.because("it is full").into()));
            }
            Step::Create { name, expires_at, .. } => {
                let issued =
                    Issued { id: name.clone(), name, description: snapshot.owner().unwrap().description(), expires_at };
                self.keystone.push(issued.clone());
                snapshot.progress(task).created = Some(Ok(issued));
            }
            Step::Publish { intent, issued, .. } => {
                let secret = issued_secret(&intent.name, &issued.id);
                self.secrets.insert(intent.secret_name, secret.clone());
                snapshot.progress(task).written = Some(secret);
            }
            Step::Record(credential) => snapshot.status.promote(credential),
            Step::Revoke { credential, deletion, .. } => {
                self.delete(deletion.as_ref());
                snapshot.status.remove(&credential.id);
            }
            Step::LeaveInKeystone { credential, .. } => snapshot.status.remove(&credential.id),
            Step::DeleteForQuota(deletion) => {
                self.delete(Some(&deletion));
                Amendment::DeletedForQuota(deletion.owned.id().to_owned()).apply_to(&mut snapshot.status);
                snapshot.progress(task).created = None;
            }
            Step::DeleteFailedPending(deletion) => self.delete(Some(&deletion)),
            Step::CancelPending(deletion) => {
                self.delete(deletion.as_ref());
                snapshot.status.pending = None;
            }
            Step::Supersede(credential) => {
                snapshot.status.previous.push(credential);
                snapshot.status.pending = None;
            }
            Step::Forget(_) => snapshot.status.pending = None,
            _ => {}
        }
    }

    fn delete(&mut self, deletion: Option<&Deletion>) {
        self.keystone.retain(|issued| deletion.is_none_or(|deletion| deletion.owned.id() != issued.id));
    }

    fn answer(&self, snapshot: &mut Snapshot, task: &Task, read: Read, now: Timestamp) {
        let progress = snapshot.tasks.entry(task.clone()).or_default();
        let find = |is_it: &dyn Fn(&Issued) -> bool| self.keystone.iter().find(|issued| is_it(issued)).cloned();
        let view = || NamespaceView {
            terminating: false,
            secrets: Vec::new(),
            workloads: if self.is_unreadable {
                Err(Failure::new(GuardReason::Forbidden, "no"))
            } else {
                Ok(Workloads::default())
            },
            profiles: Ok(BTreeMap::new()),
        };
        match read {
            Read::Secret(name) | Read::OwnSecret(Credential { origin: Intent { secret_name: name, .. }, .. }) => {
                progress.secrets.insert(name.clone(), self.secrets.get(&name).cloned());
            }
            Read::Stamp(name) => progress.stamp = Some(self.secrets.get(&name).and_then(Stamp::of)),
            Read::Login(_) => progress.login = Some(login()),
            Read::StoredPending => {
                progress.stored_pending = Some(snapshot.status.pending.clone().filter(|_| !self.is_overtaken));
            }
            Read::Neighbours => progress.neighbours = Some(Vec::new()),
            Read::Terminating => progress.terminating = Some(false),
            Read::Uninstalling => progress.uninstalling = Some(self.is_uninstalling),
            Read::UserAtLimit => progress.user_at_limit = Some(self.user_at_limit.clone()),
            Read::Users => progress.users = Some(view()),
            Read::CachedSecrets => progress.cached_secrets = Some(self.cached_secrets.clone()),
            Read::Revoked => progress.revoked = Some(self.revoked.clone()),
            Read::Cutoff(written) => progress.cutoff = Some(Cutoff::new(written, now, [])),
            Read::Composed { .. } => progress.composed = Some(Arc::default()),
            Read::Pending(_, intent) => progress.pending = Some(find(&|issued| issued.name == intent.name)),
            Read::Published(_, Credential { id, .. }) => {
                _ = progress.published.insert(id.clone(), find(&|it| it.id == id));
            }
            Read::Test(_, id, _) => _ = progress.tests.insert(id.clone(), !self.broken.contains(&&*id)),
            Read::Caches => snapshot.cached = Some(Arc::new(view())),
            Read::CachedUsage => {
                let usage = |it: &Credential| (it.id.clone(), self.cached.get(&it.id).cloned().unwrap_or_default());
                snapshot.evidence = Some(Evidence::from_caches(snapshot.to_revoke().map(usage).collect()));
            }
            Read::LiveUsage(source, candidates) => {
                let evidence = snapshot.evidence.as_mut().unwrap();
                evidence.copies =
                    vec![FoundCopy::Ledger { key: snapshot.key.clone(), credentials: Vec::new() }; self.copies];
                evidence.add(source, candidates, |credential| {
                    let found = self.live.iter().find(|(from, id, _)| *from == source && *id == credential.id);
                    found.map(|(.., usage)| usage.clone()).unwrap_or_default()
                });
            }
        }
    }
}

/// Empty for what every reconcile does.
fn describe(step: &Step) -> String {
    match step {
        Step::Read(Read::LiveUsage(source, _)) => format!("read {source:?}"),
        Step::StoreIntent { renewal, .. } => format!("intend {renewal:?}"),
        Step::Revoke { why, credential, deletion: Some(_), .. } => format!("revoke {} {why:?}", credential.id),
        Step::Revoke { credential, .. } => format!("remove {}", credential.id),
        Step::LeaveInKeystone { credential, .. } => format!("leave {}", credential.id),
        Step::DeleteForQuota(deletion) => format!("delete for quota {}", deletion.owned.id()),
        Step::ReleaseLogins(secrets) => {
            format!("release {}", Vec::from_iter(secrets.iter().map(|it| &*it.name)).join(" "))
        }
        step => match step {
            Step::Amend(_) => "amend",
            Step::Stage(_) => "stage",
            Step::Unstage(_) => "unstage",
            Step::Create { .. } => "create",
            Step::AskForRoom(_) => "ask for room",
            Step::Publish { .. } => "publish",
            Step::Record(_) => "record",
            Step::DeleteFailedPending(_) => "delete_failed_pending",
            Step::CancelPending(_) => "cancel_pending",
            Step::Supersede(_) => "supersede",
            Step::Forget(_) => "forget",
            Step::Warn(_) => "warn",
            Step::Disown(_) => "disown",
            Step::RemoveReturned(_) => "remove returned",
            Step::RemoveFinalizer => "finish",
            _ => "",
        }
        .to_owned(),
    }
}
