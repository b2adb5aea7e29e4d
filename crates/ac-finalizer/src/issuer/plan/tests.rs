//! Each case changes a resource at rest, and names the steps that the plan must then take and how it must end.

use std::{collections::BTreeMap, sync::Arc};

use handover_runtime::CLAIM;
use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use serde_json::{Value, from_value, json};

use super::{
    MOST_KEPT_FOR_PODS, renewal,
    simulation::{Simulation, URL, USER, at, issued_secret, login},
};
use crate::{
    api::{
        ApplicationCredential, ApplicationCredentialSpec, ApplicationCredentialStatus, Basis, Credential, Cutoff,
        DEFAULT_FINALIZER, HOLDS_ANNOTATION, Hold, Holder, IssuerReason, RENEW_ANNOTATION, Schedule, record,
    },
    cluster::SecretInfo,
    issuer::{
        snapshot::{Snapshot, UsageSource},
        usage::Usage,
    },
    keystone::{Issued, Owner},
};

/// A resource that has the current credential `b`, of the time from 200 to 500, and the superseded `a`, from 0 to 300.
struct Case {
    spec: Value,
    metadata: ObjectMeta,
    status: ApplicationCredentialStatus,
    outside: Simulation,
    is_test_due: bool,
    now: i64,
}

/// What it is about, the change, the steps, and the reason of the failure.
type Expectation = (&'static str, fn(&mut Case), &'static str, Option<IssuerReason>);

fn spec(more: &Value) -> ApplicationCredentialSpec {
    let mut spec = json!({"authSecretRef": {"name": "login"}, "target": {"name": "t"}, "lifetime": "300s"});
    spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    from_value(spec).unwrap()
}

fn hash(more: &Value) -> String {
    let spec = spec(more);
    renewal::spec_hash(&spec, Schedule::parse(&spec).unwrap(), &login().cloud.identity(), None)
}

fn credential(id: &str, issued: i64, expires: i64) -> Credential {
    from_value(json!({
        "id": id, "name": id, "reason": "First", "secretName": "t", "authSecretRef": {"name": "login"}, "authUrl": URL,
        "userId": USER, "owner": "uid/cloud", "specHash": hash(&json!({})),
        "issuedAt": at(issued), "expiresAt": at(expires),
    }))
    .unwrap()
}

fn in_keystone(id: &str, owner: &str, expires: i64) -> Issued {
    let description = format!("Managed by ac-finalizer for ApplicationCredential ns/cloud; owner {owner}");
    Issued { id: id.to_owned(), name: id.to_owned(), description, expires_at: at(expires) }
}

fn used() -> Usage {
    Usage { users: ["Pod/a".to_owned()].into(), ..Usage::default() }
}

fn copied() -> Usage {
    Usage { users_of_copies: used().users, ..Usage::default() }
}

fn doubted() -> Usage {
    Usage { doubts: ["cannot read pods".to_owned()].into(), ..Usage::default() }
}

impl Case {
    fn new() -> Self {
        let old = Credential { overwritten: Some(Cutoff::new(None, at(200), [])), ..credential("a", 0, 300) };
        Self {
            spec: json!({"revoke": "WhenUnused"}),
            metadata: from_value(json!({"namespace": "ns", "name": "cloud"})).unwrap(),
            status: ApplicationCredentialStatus {
                current: Some(credential("b", 200, 500)),
                previous: vec![old],
                ..Default::default()
            },
            outside: Simulation {
                secrets: [("t".to_owned(), issued_secret("b", "b"))].into(),
                keystone: vec![in_keystone("a", "uid/cloud", 300), in_keystone("b", "uid/cloud", 500)],
                ..Simulation::default()
            },
            is_test_due: false,
            now: 250,
        }
    }

    /// Returns the steps, the reason of the failure, and the ledger afterwards.
    fn run(mut self) -> (String, Option<IssuerReason>, ApplicationCredentialStatus) {
        let resource =
            ApplicationCredential { metadata: self.metadata, spec: spec(&self.spec), status: Some(self.status) };
        let owner = Ok(Owner::new(&resource, "uid"));
        let mut snapshot = Snapshot { is_test_due: self.is_test_due, ..Snapshot::new(resource, owner) };
        let failure = self.outside.reconcile(&mut snapshot, at(self.now)).err().map(|error| error.reason());
        let steps = self.outside.trace.join(", ").replace("read Unwatched, read Home, read CopySearch", "read all");
        (steps.replace("stage, create, publish, record", "issue"), failure, snapshot.status)
    }

    fn set(&mut self, field: &str, value: impl Into<Value>) -> &mut Self {
        self.spec[field] = value.into();
        self
    }

    fn annotate(&mut self, key: &str, value: &str) -> &mut Self {
        self.metadata.annotations.get_or_insert_default().insert(key.to_owned(), value.to_owned());
        self
    }

    fn at(&mut self, second: i64) -> &mut Self {
        self.now = second;
        self
    }

    fn cached(&mut self, usage: Usage) -> &mut Self {
        self.outside.cached.insert("a".to_owned(), usage);
        self
    }

    fn live(&mut self, source: UsageSource, usage: Usage) -> &mut Self {
        self.outside.copies = if source == UsageSource::Copy(1) { 2 } else { 0 };
        self.outside.live.push((source, "a".to_owned(), usage));
        self
    }

    fn fail(&mut self, step: &'static str, reason: IssuerReason) -> &mut Self {
        self.outside.failure = Some((step, reason));
        self
    }

    fn delete(&mut self) -> &mut Self {
        self.metadata.deletion_timestamp = Some(Time(at(0)));
        self
    }

    fn inherit(&mut self) -> &mut Self {
        self.status.previous[0].origin.owner = Some("other/cloud".to_owned());
        self.outside.keystone[0] = in_keystone("a", "other/cloud", 300);
        self
    }

    /// An earlier attempt has stored the intent for `p`, and has perhaps made it.
    fn pend(&mut self, is_made: bool) -> &mut Self {
        self.status.pending = Some(credential("p", 0, 0).origin);
        self.outside.keystone.extend(is_made.then(|| in_keystone("p", "uid/cloud", 550)));
        self
    }

    /// Puts `count` later credentials behind `a`, each of which a pod has.
    fn backlog(&mut self, count: usize) -> &mut Self {
        self.status.previous.extend(vec![credential("later", 0, 900); count]);
        self.outside.cached.insert("later".to_owned(), used());
        self
    }
}

fn check(prepare: fn(&mut Case), rows: &[Expectation]) {
    for (about, change, steps, failure) in rows {
        let mut case = Case::new();
        prepare(&mut case);
        change(&mut case);
        let (taken, failed, _) = case.run();
        assert_eq!((&*taken, failed), (*steps, *failure), "{about}");
    }
}

/// Nothing is revoked, whatever is issued.
fn all_in_use(case: &mut Case) {
    case.outside.cached.extend(["a", "b", "p"].map(|id| (id.to_owned(), used())));
}

#[test]
#[rustfmt::skip]
fn a_user_outweighs_every_policy_and_a_doubt_lasts_until_expiry() {
    use IssuerReason::Throttled;
    use UsageSource::{Copy, CopySearch, Home, Unwatched};
    check(|_| {}, &[
        ("unused", |_| {}, "read all, revoke a Unused", None),
        ("before the expiry", |c| _ = c.set("revoke", "AtExpiry").at(299), "", None),
        ("at the expiry", |c| _ = c.set("revoke", "AtExpiry").at(300), "read all, revoke a Expired", None),
        ("suspended", |c| _ = c.set("suspend", true), "", None),
        ("a cached user", |c| _ = c.cached(used()).at(399), "", None),
        ("a live user", |c| _ = c.live(Home, used()).at(399), "read Unwatched, read Home", None),
        ("an unwatched namespace", |c| _ = c.live(Unwatched, doubted()).at(299), "read Unwatched", None),
        ("a doubt", |c| _ = c.live(CopySearch, doubted()).at(299), "read all", None),
        ("an expired doubt", |c| _ = c.live(CopySearch, doubted()).at(300), "read all, revoke a Expired", None),
        ("a used copy", |c| _ = c.live(Copy(1), copied()).at(299), "read all, read Copy(0), read Copy(1)", None),
        (
            "an expired copy", |c| _ = c.live(Copy(1), copied()).at(300),
            "read all, read Copy(0), read Copy(1), revoke a Expired", None,
        ),
        (
            "a doubt about its own Secret",
            |c| _ = c.cached(Usage { lasting_doubts: doubted().doubts, ..Usage::default() }).at(399), "", None,
        ),
        ("a failed read", |c| _ = c.fail("read Home", Throttled), "read Unwatched, read Home", Some(Throttled)),
    ]);
}

#[test]
#[rustfmt::skip]
fn only_what_keystone_shows_to_be_ours_is_deleted_there() {
    check(|_| {}, &[
        ("inherited", |c| _ = c.inherit().at(399), "", None),
        ("claimed", |c| _ = c.inherit().annotate(CLAIM, "uid"), "read all, revoke a Unused", None),
        ("another's claim", |c| _ = c.inherit().annotate(CLAIM, "other"), "", None),
        ("a ledger that lies", |c| c.outside.keystone[0] = in_keystone("a", "x/y", 300), "read all, amend", None),
        ("made by hand", |c| c.outside.keystone[0].description.clear(), "read all, amend", None),
        ("already gone", |c| _ = c.outside.keystone.remove(0), "read all, remove a", None),
        (
            "our clock is ahead",
            |c| c.set("revoke", "AtExpiry").at(300).outside.keystone_lag = SignedDuration::from_secs(1),
            "read all, amend", None,
        ),
    ]);
}

#[test]
#[rustfmt::skip]
fn only_an_expired_credential_is_left_in_keystone_and_only_without_hope() {
    use IssuerReason::{Forbidden, KeystoneError, LoginRefused};
    check(|_| {}, &[
        ("valid", |c| _ = c.fail("revoke", Forbidden), "read all, revoke a Unused", Some(Forbidden)),
        ("expired", |c| _ = c.fail("revoke", Forbidden).at(300), "read all, revoke a Unused, leave a", None),
        ("outage", |c| _ = c.fail("revoke", KeystoneError).at(300), "read all, revoke a Unused", Some(KeystoneError)),
        ("the login", |c| _ = c.fail("revoke", LoginRefused).at(300), "read all, revoke a Unused", Some(LoginRefused)),
    ]);
}

#[test]
#[rustfmt::skip]
fn only_what_has_expired_and_is_in_no_secret_leaves_an_overfull_ledger() {
    check(|c| _ = c.cached(used()).live(UsageSource::Home, used()).at(300), &[
        ("surplus", |c| _ = c.backlog(MOST_KEPT_FOR_PODS), "read all, revoke a Expired", None),
        ("valid", |c| _ = c.backlog(MOST_KEPT_FOR_PODS).at(299), "", None),
        ("one fewer", |c| _ = c.backlog(MOST_KEPT_FOR_PODS - 1), "", None),
        ("in its Secret", |c| c.backlog(MOST_KEPT_FOR_PODS).status.previous[0].overwritten = None, "", None),
    ]);
}

#[test]
fn a_credential_that_expires_between_two_reads_is_not_revoked_on_the_rest_of_them() {
    let mut case = Case::new();
    case.live(UsageSource::Unwatched, doubted()).live(UsageSource::Home, used()).at(298);
    case.status.previous.push(credential("c", 0, 900));
    case.outside.keystone.push(in_keystone("c", "uid/cloud", 900));
    case.outside.read_time = SignedDuration::from_secs(1);
    assert_eq!(case.run().0, "read all, revoke c Unused");
}

#[test]
fn a_credential_says_what_it_waits_for() {
    let mut case = Case::new();
    case.live(UsageSource::Home, used());
    assert_eq!(case.run().2.previous[0].blocked_by.as_deref(), Some("Pod/a"));
}

#[test]
#[rustfmt::skip]
fn a_deleted_resource_stays_until_its_own_credentials_are_revoked() {
    use IssuerReason::{Forbidden, KeystoneError};
    check(|c| _ = c.delete(), &[
        ("unused", |_| {}, "read all, revoke a Deleted, revoke b Deleted, finish", None),
        ("suspended", |c| _ = c.set("suspend", true), "read all, revoke a Deleted, revoke b Deleted, finish", None),
        ("used", |c| _ = c.cached(used()), "read all, revoke b Deleted", None),
        ("a cached doubt", |c| _ = c.cached(doubted()), "read all, revoke a Deleted, revoke b Deleted, finish", None),
        ("inherited", |c| _ = c.inherit(), "read all, revoke b Deleted, finish", None),
        ("orphaned", |c| _ = c.set("deletionPolicy", "Orphan"), "disown, disown, finish", None),
        ("uninstalled", |c| c.outside.is_uninstalling = true, "warn, disown, disown, finish", None),
        ("pending", |c| _ = c.pend(true), "cancel_pending, read all, revoke a Deleted, revoke b Deleted, finish", None),
        ("an outage", |c| _ = c.fail("revoke", KeystoneError), "read all, revoke a Deleted", Some(KeystoneError)),
        (
            "a refusal", |c| _ = c.fail("revoke", Forbidden),
            "read all, revoke a Deleted, revoke b Deleted", Some(Forbidden),
        ),
    ]);
}

#[test]
#[rustfmt::skip]
fn each_cause_of_renewal_is_told_apart() {
    use IssuerReason::{InvalidSpec, TooManyCredentials};
    check(all_in_use, &[
        ("at rest", |c| _ = c.at(399), "", None),
        ("the first", |c| c.status = Default::default(), "intend First, issue", None),
        ("due", |c| _ = c.at(400), "intend Due, issue", None),
        ("suspended", |c| _ = c.at(400).set("suspend", true), "", None),
        ("edited", |c| _ = c.set("unrestricted", true), "intend SpecChanged, issue", None),
        ("requested", |c| _ = c.annotate(RENEW_ANNOTATION, "new"), "intend Requested, issue", None),
        ("handled", |c| c.annotate(RENEW_ANNOTATION, "old").status.last_handled_renew = Some("old".into()), "", None),
        ("no longer requested", |c| c.status.last_handled_renew = Some("old".into()), "", None),
        (
            "inherited", |c| c.status.current.as_mut().unwrap().origin.owner = Some("other/cloud".into()),
            "intend Inherited, issue", None,
        ),
        ("no Secret", |c| c.outside.secrets.clear(), "intend SecretChanged, issue", None),
        ("refused", |c| (c.is_test_due, c.outside.broken) = (true, vec!["b"]), "intend Refused, issue", None),
        ("tested", |c| c.is_test_due = true, "", None),
        ("a backlog", |c| c.backlog(99).outside.secrets.clear(), "", Some(TooManyCredentials)),
        (
            "due with a backlog", |c| c.backlog(99).at(400).status.previous[0].expires_at = Time(at(900)),
            "intend Due, issue", None,
        ),
        ("no schedule", |c| _ = c.set("lifetime", "1s"), "", Some(InvalidSpec)),
    ]);
}

#[test]
#[rustfmt::skip]
fn an_attempt_that_was_cut_short_is_finished_or_given_up_and_never_repeated() {
    use IssuerReason::{ApiserverError, Forbidden, KeystoneError, NewCredentialRefused};
    fn outdate(case: &mut Case) -> &mut Case {
        case.pend(true).status.pending.as_mut().unwrap().spec_hash.clear();
        case
    }
    check(all_in_use, &[
        ("only intended", |c| _ = c.pend(false), "issue", None),
        ("made", |c| _ = c.pend(true), "stage, publish, record", None),
        ("published", |c| _ = c.pend(true).outside.secrets.insert("t".into(), issued_secret("p", "p")), "record", None),
        ("overtaken", |c| c.pend(true).outside.is_overtaken = true, "stage, unstage", Some(ApiserverError)),
        ("broken", |c| c.pend(true).outside.broken = vec!["p"], "stage, delete_failed_pending", Some(NewCredentialRefused)),
        ("not ours", |c| c.pend(true).outside.keystone[2].description.clear(), "stage, forget", Some(KeystoneError)),
        ("restored", |c| c.pend(true).status.pending.as_mut().unwrap().owner = Some("x/y".into()), "forget", None),
        (
            "another user's", |c| c.pend(true).status.pending.as_mut().unwrap().user_id = "other".into(),
            "cancel_pending", Some(KeystoneError),
        ),
        ("outdated", |c| _ = outdate(c), "cancel_pending", None),
        ("its login is useless", |c| _ = outdate(c).fail("cancel_pending", Forbidden), "cancel_pending, forget", None),
        ("an outage", |c| _ = outdate(c).fail("cancel_pending", KeystoneError), "cancel_pending", Some(KeystoneError)),
        (
            "perhaps read", |c| (outdate(c).outside.is_unreadable, c.outside.secrets) = (true, BTreeMap::new()),
            "supersede, intend SecretChanged, issue", None,
        ),
    ]);
}

#[test]
#[rustfmt::skip]
fn only_an_expired_credential_makes_room() {
    use IssuerReason::LimitReached;
    fn fill(case: &mut Case) -> &mut Case {
        case.pend(false).outside.user_limit = Some(2);
        case
    }
    check(all_in_use, &[
        ("valid", |c| _ = fill(c), "stage, create, ask for room", Some(LimitReached)),
        ("expired", |c| _ = fill(c).at(300), "stage, create, delete for quota a, create, publish, record", None),
        ("inherited", |c| _ = fill(c).at(300).inherit(), "stage, create, ask for room", Some(LimitReached)),
        ("for another", |c| c.at(300).outside.user_at_limit = Some(USER.into()), "delete for quota a", None),
        ("for another user", |c| c.at(300).outside.user_at_limit = Some("other".into()), "", None),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_login_is_released_once_no_credential_needs_it() {
    use IssuerReason::InvalidSpec;
    fn hold<'a>(case: &'a mut Case, secret: &str, resource: &str) -> &'a mut Case {
        let (holder, finalizer) = (Holder::new("ApplicationCredential", resource), DEFAULT_FINALIZER.to_owned());
        let hold = Hold { holder, guard: None, finalizer, since: at(0), basis: Basis::Login };
        let metadata = json!({"name": secret, "annotations": {HOLDS_ANNOTATION: record::text(&[&hold])}});
        case.outside.cached_secrets.push(Arc::new(SecretInfo::new(&from_value(metadata).unwrap())));
        case
    }
    check(all_in_use, &[
        ("in use", |c| _ = hold(c, "login", "cloud"), "", None),
        ("earlier", |c| _ = hold(c, "old", "cloud"), "release old", None),
        ("another's", |c| _ = hold(c, "old", "other"), "", None),
        (
            "still to revoke",
            |c| hold(c, "old", "cloud").status.previous[0].origin.auth_secret_ref.name = "old".into(), "", None,
        ),
        ("after a failure", |c| _ = hold(c, "old", "cloud").set("lifetime", "1s"), "", Some(InvalidSpec)),
        ("waiting to go", |c| _ = hold(c, "login", "cloud").delete(), "", None),
        (
            "orphaned", |c| _ = hold(c, "login", "cloud").delete().set("deletionPolicy", "Orphan"),
            "disown, disown, release login, finish", None,
        ),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_secret_that_came_back_is_deleted_only_if_it_has_nothing_but_a_revoked_credential() {
    fn bring_back(case: &mut Case) {
        all_in_use(case);
        case.outside.secrets.insert("back".to_owned(), issued_secret("x", "x"));
        case.outside.revoked.insert("back".to_owned(), vec!["x".to_owned()]);
    }
    fn put(case: &mut Case, key: &str) {
        let data = case.outside.secrets.get_mut("back").unwrap().data.get_or_insert_default();
        data.insert(key.to_owned(), k8s_openapi::ByteString("mine".into()));
    }
    check(bring_back, &[
        ("revoked", |_| {}, "remove returned", None),
        ("not revoked", |c| _ = c.outside.secrets.insert("back".into(), issued_secret("y", "y")), "", None),
        ("gone again", |c| _ = c.outside.secrets.remove("back"), "", None),
        ("edited", |c| put(c, "AC_SECRET"), "", None),
        ("with the user's key", |c| put(c, "other"), "", None),
        ("in the ledger", |c| c.status.previous[0].origin.secret_name = "back".into(), "", None),
        ("the target", |c| _ = c.set("suspend", true).set("target", json!({"name": "back"})), "", None),
    ]);
}

#[test]
fn a_failure_to_issue_stops_no_revocation() {
    let mut case = Case::new();
    case.at(400).fail("create", IssuerReason::KeystoneError);
    let (steps, failure, _) = case.run();
    assert_eq!(
        (&*steps, failure),
        ("intend Due, stage, create, read all, revoke a Unused", Some(IssuerReason::KeystoneError))
    );
}

#[test]
fn renewal_is_scheduled_from_the_expiry_that_keystone_gave() {
    let schedule = Schedule::parse(&spec(&json!({"renewBefore": "120s"}))).unwrap();
    assert_eq!(schedule.renew_at(&credential("a", 0, 300)), at(180));
    assert_eq!(schedule.renew_at(&credential("a", 0, 200)), at(80));
    assert_eq!(schedule.renew_at(&credential("a", 0, 60)), at(40));
    assert_eq!(schedule.warn_at(&credential("a", 0, 300)), at(240));
}

#[test]
fn a_schedule_that_cannot_work_is_refused() {
    for bad in [
        json!({"renewBefore": "5m"}),
        json!({"renewBefore": "0s"}),
        json!({"lifetime": "1s"}),
        json!({"lifetime": "999999d"}),
    ] {
        assert_eq!(Schedule::parse(&spec(&bad)).unwrap_err().reason, IssuerReason::InvalidSpec, "{bad}");
    }
}

#[test]
fn only_what_shapes_the_credential_changes_its_hash() {
    let hash = |more: Value| hash(&more);
    let plain = hash(json!({}));
    assert_eq!(plain, hash(json!({"lifetime": "5m", "renewBefore": "1m", "revoke": "WhenUnused", "suspend": true})));
    assert_eq!(hash(json!({"roles": ["a", "b"]})), hash(json!({"roles": ["b", "a"]})));
    for change in
        [json!({"roles": ["a"]}), json!({"unrestricted": true}), json!({"target": {"name": "t", "env": true}})]
    {
        assert_ne!(plain, hash(change));
    }
}
