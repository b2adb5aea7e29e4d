//! Checks the decision to revoke against a model that knows who made each credential and what each pod has read.
//!
//! The model copies Secrets, restores resources, forges ledgers and hides namespaces. It stands in for the cluster and
//! Keystone and for the order of a pass; every judgement in it is the issuer's own.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use handover_runtime::{CLAIM, cache::Key};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{from_value, json};

use super::{
    copies::{self, Copy},
    keystone::Issued,
    owner::{Owner, Title},
    plan::{self, Revocation, Terms},
    usage::Usage,
};
use crate::{
    api::{ApplicationCredential, ApplicationCredentialStatus, Credential, Cutoff, RevokePolicy},
    cluster::{Pod, Runtime, Snapshot},
};

const LIFETIME: i64 = 40;
/// A cluster and a namespace. The last has the name of the first, in a cluster that cannot be seen from the others.
const HOMES: [(u8, &str); 4] = [(0, "a"), (0, "b"), (0, "c"), (1, "a")];
const TARGET: &str = "target";
const COPY: &str = "copy";

#[derive(Debug, Clone)]
enum Step {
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

fn step() -> impl Strategy<Value = Step> {
    let home = || 0..HOMES.len();
    prop_oneof![
        3 => prop_oneof![4 => Just(1), 1 => Just(LIFETIME)].prop_map(Step::Wait),
        4 => prop_oneof![Just(0), home()].prop_map(Step::Renew),
        5 => (home(), prop_oneof![Just(TARGET), Just(COPY)]).prop_map(|(home, secret)| Step::Start(home, secret)),
        1 => (0..4_usize).prop_map(Step::Stop),
        3 => (0..3_usize).prop_map(Step::Copy),
        2 => (1..HOMES.len()).prop_map(Step::Restore),
        1 => home().prop_map(Step::Claim),
        1 => (home(), 0..9_usize, any::<bool>()).prop_map(|(home, which, lies)| Step::Forge(home, which, lies)),
        1 => home().prop_map(Step::Delete),
        1 => (1..3_usize, any::<bool>()).prop_map(|(home, hidden)| Step::Hide(home, hidden)),
    ]
}

#[derive(Clone, Default)]
struct Resource {
    status: ApplicationCredentialStatus,
    claims: bool,
    deleting: bool,
}

#[derive(Default)]
struct World {
    now: i64,
    /// What Keystone has, and the home of the resource that made it, if one did.
    keystone: Vec<(Issued, Option<usize>)>,
    made: usize,
    resources: BTreeMap<usize, Resource>,
    /// The ID and the name of each Secret's credential, and when it was written.
    secrets: BTreeMap<(usize, &'static str), (String, String, i64)>,
    /// With its home, and the credential that it read.
    pods: Vec<(usize, Arc<Pod>, String)>,
    hidden: BTreeSet<usize>,
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn owner(home: usize, claims: bool) -> Owner {
    let metadata = json!({"namespace": HOMES[home].1, "name": "cloud"});
    let spec = json!({"authSecretRef": {"name": "login"}, "target": {"name": TARGET}});
    let mut resource: ApplicationCredential = from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    // A restore brings the claim of another namespace along.
    resource.annotations_mut().insert(CLAIM.to_owned(), format!("UID-{}", if claims { home } else { home + 1 }));
    Owner::new(&resource, &format!("uid-{home}"))
}

fn entry(issued: &Issued, owner: Option<&str>, now: i64) -> Credential {
    from_value(json!({
        "id": issued.id, "name": issued.name, "reason": "Due", "secretName": TARGET, "authSecretRef": {"name": "login"},
        "authUrl": "", "userId": "u", "owner": owner, "specHash": "", "issuedAt": at(now), "expiresAt": issued.expires_at,
    }))
    .unwrap()
}

impl World {
    /// One resource, with a credential of this release or of the last, and a credential that a person made.
    fn new(is_upgraded: bool) -> Self {
        let mut world = Self { now: 100, resources: [(0, Resource::default())].into(), ..Self::default() };
        world.take(&Step::Renew(0));
        if is_upgraded {
            world.keystone[0].0.description = "Managed by ac-finalizer for ApplicationCredential a/cloud".to_owned();
            let status = &mut world.resources.get_mut(&0).unwrap().status;
            status.current.as_mut().unwrap().origin.owner = None;
            owner(0, false).assign(status);
        }
        let (id, name) = ("by-hand".to_owned(), owner(0, false).name("by-hand"));
        world.keystone.push((Issued { id, name, description: String::new(), expires_at: at(1) }, None));
        world
    }

    fn take(&mut self, step: &Step) -> Option<()> {
        match *step {
            Step::Wait(seconds) => self.now += seconds,
            Step::Renew(home) => {
                let cutoff = Cutoff::new(Some(at(self.now)), at(self.now), &self.runtime(home).pods);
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
            Step::Start(home, secret) => {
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
            Step::Stop(which) => _ = (which < self.pods.len()).then(|| self.pods.remove(which)),
            Step::Copy(home) => {
                let (id, name, _) = self.secrets.get(&(0, TARGET))?.clone();
                self.secrets.insert((home, COPY), (id, name, self.now));
            }
            Step::Restore(home) if !self.resources.contains_key(&home) => {
                let (id, name, _) = self.secrets.get(&(0, TARGET))?.clone();
                self.secrets.insert((home, TARGET), (id, name, self.now));
                self.resources
                    .insert(home, Resource { status: self.resources[&0].status.clone(), ..Resource::default() });
            }
            Step::Restore(_) => {}
            Step::Claim(home) => self.resources.get_mut(&home)?.claims = true,
            Step::Forge(home, which, lies) => {
                let (issued, maker) = self.keystone.get(which)?;
                let status = &mut self.resources.get_mut(&home)?.status;
                // Only the ledger can say whose a credential of the last release is, within one namespace's name.
                let is_recorded = issued.description.contains("owner") || maker.is_none() || HOMES[home].0 == 0;
                (is_recorded && status.published().all(|listed| listed.id != issued.id)).then_some(())?;
                let mut forged = entry(issued, lies.then_some(&*owner(home, false).id), 0);
                (forged.overwritten, forged.expires_at) = (Some(Cutoff::new(Some(at(0)), at(0), [])), Time(at(1)));
                status.previous.push(forged);
                owner(home, false).assign(status);
            }
            Step::Delete(home) => self.resources.get_mut(&home)?.deleting = true,
            Step::Hide(home, true) => _ = self.hidden.insert(home),
            Step::Hide(home, false) => _ = self.hidden.remove(&home),
        }
        Some(())
    }

    fn runtime(&self, home: usize) -> Runtime {
        Runtime::new(self.pods.iter().filter(|pod| pod.0 == home).map(|pod| pod.1.clone()).collect(), Vec::new())
    }

    fn snapshot(&self, home: usize) -> Snapshot {
        Snapshot {
            terminating: false,
            guards_undefined: false,
            guards: Vec::new(),
            secrets: Vec::new(),
            runtime: Ok(self.runtime(home)),
            profiles: Ok(BTreeMap::new()),
            presence: BTreeMap::new(),
        }
    }

    fn usage(&self, home: usize, credential: &Credential) -> Usage {
        let (ledger, mut usage) = (&self.resources[&home].status, Usage::of(credential, None, &self.snapshot(home)));
        for (other, (_, namespace)) in HOMES.iter().enumerate().filter(|(_, it)| it.0 == HOMES[home].0) {
            if self.hidden.contains(&other) {
                usage.add(copies::unseen(namespace, "forbidden"));
                continue;
            }
            let secrets = self.secrets.iter().filter(|(key, _)| key.0 == other && **key != (home, TARGET));
            let of_secrets = secrets.filter_map(|((_, secret), (id, name, written))| {
                let series = copies::series_of(id, name, &owner(home, false), ledger);
                Copy::of_secret(Key::new(namespace, secret), id.clone(), series, at(*written), ledger)
            });
            let resource = self.resources.get(&other).filter(|_| other != home);
            let of_ledger = resource.and_then(|it| Copy::of_ledger(Key::new(namespace, "cloud"), &it.status, ledger));
            for place in of_secrets.chain(of_ledger).filter_map(|copy| copy.place(credential, ledger)) {
                usage.add(place.usage(None, &self.snapshot(other)));
            }
        }
        usage
    }

    /// A pass over each resource, in which every revocation is judged by what really happened.
    fn retire(&mut self) -> Result<(), TestCaseError> {
        for (home, Resource { status, claims, deleting }) in self.resources.clone() {
            let owner = owner(home, claims);
            let terms = Terms { owner: &owner, status: &status, policy: RevokePolicy::WhenUnused, deleting };
            for credential in plan::retiring(&status, deleting).filter(|_| !self.hidden.contains(&home)) {
                let Ok(why) = terms.judge(credential, &self.usage(home, credential), at(self.now)) else { continue };
                let Some(index) = self.keystone.iter().position(|(it, _)| it.id == credential.id) else { continue };
                let (issued, maker) = &self.keystone[index];
                let has_expired = issued.expires_at <= at(self.now);
                let is_owned = matches!(owner.title(&credential.origin, issued), Title::Own(_));
                if !is_owned || (why == Revocation::Expired && !has_expired) {
                    continue;
                }
                let id = &issued.id;
                prop_assert!(*maker == Some(home) || (claims && maker.is_some()), "{home} revoked {id} of {maker:?}");
                let is_used = self.pods.iter().any(|(at, _, read)| HOMES[*at].0 == HOMES[home].0 && read == id);
                prop_assert!(!is_used || has_expired, "{home} revoked {id} under a pod");
                self.keystone.remove(index);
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
        steps in prop::collection::vec(step(), 0..30),
    ) {
        let mut world = World::new(is_upgraded);
        for step in &steps {
            world.take(step);
            world.retire()?;
        }
        (world.pods, world.hidden) = Default::default();
        world.resources.values_mut().for_each(|resource| resource.deleting = true);
        world.retire()?;
        prop_assert_eq!(Vec::from_iter(world.keystone.iter().map(|(left, _)| &*left.id)), ["by-hand"]);
    }
}
