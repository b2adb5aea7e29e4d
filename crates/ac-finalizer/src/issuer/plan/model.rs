//! Checks the decision to revoke against a model that knows who made each credential and what each pod has read.
//!
//! The model copies Secrets, restores resources, forges ledgers and hides namespaces. It stands in for the cluster and
//! Keystone only: every decision in it is the real plan's.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use handover_runtime::{CLAIM, cache::Key};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{from_value, json};

use super::simulation::{Simulation, at};
use crate::{
    api::{ApplicationCredential, ApplicationCredentialStatus, Credential, Cutoff},
    cluster::{NamespaceView, Pod, Workloads},
    issuer::{
        copies::{self, FoundCopy},
        error::Result,
        snapshot::{Snapshot, Task, UsageSource},
        usage::Usage,
    },
    keystone::{Issued, Owner},
};

const LIFETIME: i64 = 40;
/// A cluster and a namespace. The last has the name of the first, in a cluster that cannot be seen from the others.
const HOMES: [(u8, &str); 4] = [(0, "a"), (0, "b"), (0, "c"), (1, "a")];
const TARGET: &str = "target";
const COPY: &str = "copy";

#[derive(Debug, Clone)]
enum Event {
    Wait(i64),
    Renew(usize),
    Start(usize, &'static str),
    Stop(usize),
    /// Makes or updates a copy of the first resource's Secret.
    Copy(usize),
    Restore(usize),
    Claim(usize),
    /// Lists a credential as old and unused, with or without a lie about its owner.
    Forge(usize, usize, bool),
    Delete(usize),
    Hide(usize, bool),
}

fn event() -> impl Strategy<Value = Event> {
    let home = || 0..HOMES.len();
    prop_oneof![
        3 => prop_oneof![4 => Just(1), 1 => Just(LIFETIME)].prop_map(Event::Wait),
        4 => prop_oneof![Just(0), home()].prop_map(Event::Renew),
        5 => (home(), prop_oneof![Just(TARGET), Just(COPY)]).prop_map(|(home, secret)| Event::Start(home, secret)),
        1 => (0..4_usize).prop_map(Event::Stop),
        3 => (0..3_usize).prop_map(Event::Copy),
        2 => (1..HOMES.len()).prop_map(Event::Restore),
        1 => home().prop_map(Event::Claim),
        1 => (home(), 0..9_usize, any::<bool>()).prop_map(|(home, which, lies)| Event::Forge(home, which, lies)),
        1 => home().prop_map(Event::Delete),
        1 => (1..3_usize, any::<bool>()).prop_map(|(home, hidden)| Event::Hide(home, hidden)),
    ]
}

#[derive(Clone, Default)]
struct Instance {
    status: ApplicationCredentialStatus,
    claims: bool,
    deleting: bool,
}

#[derive(Default)]
struct IssuerModel {
    now: i64,
    /// What Keystone has, and the home of the resource that made it, if one did.
    keystone: Vec<(Issued, Option<usize>)>,
    made: usize,
    resources: BTreeMap<usize, Instance>,
    /// The ID and the name of each Secret's credential, and when it was written.
    secrets: BTreeMap<(usize, &'static str), (String, String, i64)>,
    /// With its home, and the credential that it read.
    pods: Vec<(usize, Arc<Pod>, String)>,
    hidden: BTreeSet<usize>,
}

fn resource(home: usize, claims: bool) -> ApplicationCredential {
    let metadata = json!({"namespace": HOMES[home].1, "name": "cloud"});
    let spec = json!({"authSecretRef": {"name": "login"}, "target": {"name": TARGET}, "revoke": "WhenUnused"});
    let mut resource: ApplicationCredential = from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    // A restore brings the claim of another namespace along.
    resource.annotations_mut().insert(CLAIM.to_owned(), format!("UID-{}", if claims { home } else { home + 1 }));
    resource
}

fn owner(home: usize, claims: bool) -> Owner {
    Owner::new(&resource(home, claims), &format!("uid-{home}"))
}

fn entry(issued: &Issued, owner: Option<&str>, now: i64) -> Credential {
    from_value(json!({
        "id": issued.id, "name": issued.name, "reason": "Due", "secretName": TARGET, "authSecretRef": {"name": "login"},
        "authUrl": "", "userId": "u", "owner": owner, "specHash": "", "issuedAt": at(now), "expiresAt": issued.expires_at,
    }))
    .unwrap()
}

impl IssuerModel {
    /// One resource, with a credential of this release or of the last, and a credential that a person made.
    fn new(is_upgraded: bool) -> Self {
        let mut model = Self { now: 100, resources: [(0, Instance::default())].into(), ..Self::default() };
        model.take(&Event::Renew(0));
        if is_upgraded {
            model.keystone[0].0.description = "Managed by ac-finalizer for ApplicationCredential a/cloud".to_owned();
            let status = &mut model.resources.get_mut(&0).unwrap().status;
            status.current.as_mut().unwrap().origin.owner = None;
            owner(0, false).assign(status);
        }
        let (id, name) = ("by-hand".to_owned(), owner(0, false).name("by-hand"));
        model.keystone.push((Issued { id, name, description: String::new(), expires_at: at(1) }, None));
        model
    }

    fn take(&mut self, event: &Event) -> Option<()> {
        match *event {
            Event::Wait(seconds) => self.now += seconds,
            Event::Renew(home) => {
                let cutoff = Cutoff::new(Some(at(self.now)), at(self.now), &self.workloads(home).pods);
                let status = &mut self.resources.get_mut(&home).filter(|resource| !resource.deleting)?.status;
                self.made += 1;
                let (owner, id) = (owner(home, false), self.made.to_string());
                let (name, description, expires_at) = (owner.name(&id), owner.description(), at(self.now + LIFETIME));
                let issued = Issued { id, name, description, expires_at };
                status.previous.extend(status.current.replace(entry(&issued, Some(&owner.id), self.now)));
                status.previous.iter_mut().for_each(|old| _ = old.overwritten.get_or_insert(cutoff.clone()));
                self.secrets.insert((home, TARGET), (issued.id.clone(), issued.name.clone(), self.now));
                self.keystone.push((issued, Some(home)));
            }
            Event::Start(home, secret) => {
                let (id, ..) = self.secrets.get(&(home, secret))?;
                self.made += 1;
                let name: Box<str> = self.made.to_string().into();
                let pod = Pod {
                    uid: name.clone(),
                    name,
                    created: at(self.now),
                    restarted: None,
                    terminating: false,
                    labels: Default::default(),
                    owner: None,
                    secrets: [secret.into()].into(),
                };
                self.pods.push((home, Arc::new(pod), id.clone()));
            }
            Event::Stop(which) => _ = (which < self.pods.len()).then(|| self.pods.remove(which)),
            Event::Copy(home) => {
                let (id, name, _) = self.secrets.get(&(0, TARGET))?.clone();
                self.secrets.insert((home, COPY), (id, name, self.now));
            }
            Event::Restore(home) if !self.resources.contains_key(&home) => {
                let (id, name, _) = self.secrets.get(&(0, TARGET))?.clone();
                self.secrets.insert((home, TARGET), (id, name, self.now));
                self.resources
                    .insert(home, Instance { status: self.resources[&0].status.clone(), ..Instance::default() });
            }
            Event::Restore(_) => {}
            Event::Claim(home) => self.resources.get_mut(&home)?.claims = true,
            Event::Forge(home, which, lies) => {
                let (issued, issuer) = self.keystone.get(which)?;
                let status = &mut self.resources.get_mut(&home)?.status;
                // Only the ledger can say whose a credential of the last release is, within one namespace's name.
                let is_recorded = issued.description.contains("owner") || issuer.is_none() || HOMES[home].0 == 0;
                (is_recorded && status.published().all(|listed| listed.id != issued.id)).then_some(())?;
                let mut forged = entry(issued, lies.then_some(&*owner(home, false).id), 0);
                (forged.overwritten, forged.expires_at) = (Some(Cutoff::new(Some(at(0)), at(0), [])), Time(at(1)));
                status.previous.push(forged);
                owner(home, false).assign(status);
            }
            Event::Delete(home) => self.resources.get_mut(&home)?.deleting = true,
            Event::Hide(home, true) => _ = self.hidden.insert(home),
            Event::Hide(home, false) => _ = self.hidden.remove(&home),
        }
        Some(())
    }

    fn workloads(&self, home: usize) -> Workloads {
        Workloads::new(self.pods.iter().filter(|pod| pod.0 == home).map(|pod| pod.1.clone()).collect(), Vec::new())
    }

    fn view(&self, home: usize) -> NamespaceView {
        NamespaceView {
            terminating: false,
            secrets: Vec::new(),
            workloads: Ok(self.workloads(home)),
            profiles: Ok(BTreeMap::new()),
        }
    }

    fn usage(&self, home: usize, credential: &Credential) -> Usage {
        let (ledger, mut usage) = (&self.resources[&home].status, Usage::of(credential, None, &self.view(home)));
        for (other, (_, namespace)) in HOMES.iter().enumerate().filter(|(_, it)| it.0 == HOMES[home].0) {
            if self.hidden.contains(&other) {
                usage.add(copies::unreadable(namespace, "forbidden"));
                continue;
            }
            let secrets = self.secrets.iter().filter(|(key, _)| key.0 == other && **key != (home, TARGET));
            let of_secrets = secrets.filter_map(|((_, secret), (id, name, written))| {
                let series = copies::series_of(id, name, &owner(home, false), ledger);
                FoundCopy::of_secret(Key::new(namespace, secret), id.clone(), series, at(*written), ledger)
            });
            let resource = self.resources.get(&other).filter(|_| other != home);
            let of_ledger =
                resource.and_then(|it| FoundCopy::of_ledger(Key::new(namespace, "cloud"), &it.status, ledger));
            for location in of_secrets.chain(of_ledger).filter_map(|copy| copy.location(credential, ledger)) {
                usage.add(location.usage(None, &self.view(other)));
            }
        }
        usage
    }

    /// Reconciles each resource, and judges every deletion by what really happened. The ledgers stay as they were.
    fn revoke_unused(&mut self) -> Result<(), TestCaseError> {
        for (home, Instance { status, claims, deleting }) in self.resources.clone() {
            let exists = |credential: &Credential| self.keystone.iter().any(|(issued, _)| issued.id == credential.id);
            if self.hidden.contains(&home) || !status.to_revoke(deleting).any(exists) {
                continue;
            }
            // The caches know of no user, so that everything rests on the live reads.
            let usage = |it: &Credential| (UsageSource::Home, it.id.clone(), self.usage(home, it));
            let mut outside = Simulation {
                live: status.to_revoke(deleting).map(usage).collect(),
                keystone: self.keystone.iter().map(|(issued, _)| issued.clone()).collect(),
                ..Simulation::default()
            };
            let mut resource = ApplicationCredential { status: Some(status), ..resource(home, claims) };
            resource.metadata.deletion_timestamp = deleting.then_some(Time(at(0)));
            let mut snapshot = Snapshot::new(resource, Ok(owner(home, claims)));
            // The model does the issuing itself.
            snapshot.note_step(Task::Issue, Ok(()), Some(Ok(())));
            outside.reconcile(&mut snapshot, at(self.now)).unwrap();
            let is_deleted = |(issued, _): &mut (Issued, _)| outside.keystone.iter().all(|left| left.id != issued.id);
            for (Issued { id, expires_at, .. }, issuer) in self.keystone.extract_if(.., is_deleted) {
                prop_assert!(issuer == Some(home) || (claims && issuer.is_some()), "{home} revoked {id} of {issuer:?}");
                let is_used = self.pods.iter().any(|(at, _, read)| HOMES[*at].0 == HOMES[home].0 && *read == id);
                prop_assert!(!is_used || expires_at <= at(self.now), "{home} revoked {id} under a pod");
            }
        }
        Ok(())
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn only_what_is_owned_and_unused_is_revoked_and_all_of_that_is(
        is_upgraded in any::<bool>(),
        events in prop::collection::vec(event(), 0..30),
    ) {
        let mut model = IssuerModel::new(is_upgraded);
        for event in &events {
            model.take(event);
            model.revoke_unused()?;
        }
        (model.pods, model.hidden) = Default::default();
        model.resources.values_mut().for_each(|resource| resource.deleting = true);
        model.revoke_unused()?;
        prop_assert_eq!(Vec::from_iter(model.keystone.iter().map(|(left, _)| &*left.id)), ["by-hand"]);
    }
}
