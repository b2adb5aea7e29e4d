//! The rules of the plan, case by case.

use std::time::Instant;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::{
    contents::{Reads, Unread},
    delivered::{Delivered, Enforcing, Test},
    delivery::Step,
    finalizers::{Decision, Plan},
    nodes::NodeRemovals,
    planner::Planner,
    writes::PolicyKind,
    *,
};
use crate::{
    api::{FINALIZER, Finding, RESTORE_WINDOW},
    boot::event::{Digest, Event, Pcr},
    publisher::snapshot::{Lost, Snapshot, Target},
    trustee::{
        client::{Answer, Claims, Stored},
        record::{Owner, RECORD, Record},
        selftest::{Observation, TestResults},
    },
    upstream::{UpstreamMachine, UpstreamNodes},
};
use handover_common::conditions::{Conditions, STALLED};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

/// One that is created at [`NOW`].
fn trustee(spec: Value) -> Trustee {
    serde_json::from_value(json!({"metadata": {"name": "main", "creationTimestamp": NOW}, "spec": spec})).unwrap()
}

fn external(take_over: bool) -> Trustee {
    trustee(json!({"external": {"url": "http://kbs", "adminKeySecretRef": {"name": "key"}, "takeOver": take_over}}))
}

/// A namespace with a default platform, and the image `os`.
fn namespace() -> Approved {
    let pcr = Pcr::from_events(4, &[Event::new(4, "Uki", "", Digest::of("os"))]);
    let mut image = ApprovedImage::new("os", Default::default());
    image.status.get_or_insert_default().first =
        Prediction { pcrs: vec![pcr], platform: Some("default".into()), ..Prediction::default() };
    Approved { images: vec![image], platforms: ["default".to_owned()].into(), ..Approved::default() }
}

fn failed() -> Finding {
    Reason::ListFailed.because("")
}

fn delete(approved: &mut Approved) {
    approved.images[0].metadata.deletion_timestamp = Some(Time(NOW));
}

/// A delivery that has proven everything.
fn proof() -> Delivered {
    let (enforcing, known_images) = (Enforcing::True(Reason::TestPassed.because("")), Some(BTreeSet::new()));
    Delivered {
        pcrs: Ok(()),
        keys: Ok(()),
        enforcing,
        known_images,
        ..Delivered::nothing(Desired::default(), failed())
    }
}

fn snapshot(approved: Approved) -> Snapshot {
    Snapshot {
        approved,
        trustees: Vec::new(),
        target: Ok(Some(Target { trustee: external(false), owner: Err(failed()) })),
        has_trustees: true,
        has_images: true,
        has_keys: true,
        keys_without_finalizer: Vec::new(),
        nodes: Ok(UpstreamNodes::default()),
        lacks_upstream: false,
        is_terminating: false,
        crds: None,
        removal: None,
    }
}

type Edit<T> = fn(&mut T);

#[test]
fn an_images_values_are_withdrawn_only_when_the_user_is_known_to_want_that() {
    let (resource, later) = (trustee(json!({})), NOW + RESTORE_WINDOW);
    let earlier =
        Inherited { values: desired(&namespace(), &resource, &Inherited::default(), later).values, is_recorded: true };
    let cases: [(&str, Edit<Approved>, Timestamp, bool); 11] = [
        ("it is approved", |_| {}, later, true),
        ("it is being deleted", delete, later, false),
        ("it has gone", |it| it.images.clear(), later, false),
        ("its platform has gone", |it| it.platforms.clear(), later, false),
        ("the images cannot be listed", |it| (it.images, it.images_unknown) = (vec![], Some(failed())), later, true),
        ("it went with its CRD", |it| (it.images, it.lost) = (vec![], Lost { images: true, ..it.lost }), later, true),
        ("its platform went with its CRD", |it| (it.platforms, it.lost.platforms) = ([].into(), true), later, true),
        ("a restore may still bring it", |it| it.images.clear(), NOW, true),
        ("it has lost its status", |it| it.images[0].status = None, later, true),
        (
            "it has lost its status, and is then refused",
            |it| {
                let status = it.images[0].status.insert(Default::default());
                Conditions::new(&mut status.conditions, None, NOW).set(STALLED, true, "Refused", "");
            },
            later,
            false,
        ),
        (
            "its successor is not computed yet",
            |it| {
                delete(it);
                it.images.push(ApprovedImage::new("renamed", Default::default()));
            },
            later,
            true,
        ),
    ];
    for (case, edit, now, stays) in cases {
        let mut approved = namespace();
        edit(&mut approved);
        let expected = if stays { earlier.values[TUPLES].as_str() } else { "[]" };
        assert_eq!(desired(&approved, &resource, &earlier, now).values[TUPLES], expected, "{case}");
    }
}

#[test]
fn a_finalizer_leaves_on_proof_or_where_none_can_come() {
    use Reason::{AwaitingSuccessor, ListFailed, PolicyDiffers, TooLarge, WriteDropped, WriteFailed};
    fn dropped() -> Result<(), Finding> {
        Err(WriteDropped.because(""))
    }
    // What a deleted image, a deleted key and a deleted Machine wait for.
    type Deletion = (&'static str, fn(&mut Snapshot, &mut Delivered), [Option<Reason>; 3]);
    let cases: [Deletion; 11] = [
        ("all is proven", |_, _| {}, [None; 3]),
        ("the PCR values are not", |_, it| it.pcrs = dropped(), [Some(WriteDropped), None, None]),
        ("the keys are not", |_, it| it.keys = dropped(), [None, Some(WriteDropped), Some(WriteDropped)]),
        ("no key may go", |_, it| it.desired.keep_keys = Some(too_large(0)), [None, Some(TooLarge), Some(TooLarge)]),
        ("a list has failed", |it, _| it.approved.images_unknown = Some(failed()), [Some(ListFailed), None, None]),
        (
            "a successor has no values yet",
            |_, it| it.desired.successors = [("os".into(), "new".into())].into(),
            [Some(AwaitingSuccessor), None, None],
        ),
        (
            "an import could bring it back",
            |_, it| it.unrecorded = Some(WriteFailed.because("")),
            [Some(WriteFailed), None, None],
        ),
        (
            "enforcement is in doubt",
            |_, it| it.enforcing = Enforcing::Unknown(PolicyDiffers.because("")),
            [None, None, Some(PolicyDiffers)],
        ),
        ("another policy decides", |_, it| it.enforcing = Enforcing::False(PolicyDiffers.because("")), [None; 3]),
        (
            "there is no Trustee",
            |it, proof| (it.target, proof.pcrs, proof.keys) = (Ok(None), dropped(), dropped()),
            [None; 3],
        ),
        (
            "the namespace goes",
            |it, proof| (it.removal, proof.pcrs, proof.keys) = (Some(failed()), dropped(), dropped()),
            [None; 3],
        ),
    ];
    let meta = json!({"name": "node", "deletionTimestamp": NOW, "finalizers": [FINALIZER]});
    let deletions = || {
        let (mut snapshot, key) =
            (snapshot(namespace()), json!({"metadata": meta, "spec": {"publicKey": ""}, "status": {"akPublic": ""}}));
        delete(&mut snapshot.approved);
        snapshot.approved.keys.push(serde_json::from_value(key).unwrap());
        let machine = UpstreamMachine {
            is_removed: true,
            meta: serde_json::from_value(meta.clone()).unwrap(),
            ..Default::default()
        };
        snapshot.nodes = Ok(UpstreamNodes { machines: vec![machine], ..Default::default() });
        snapshot
    };
    let blocker = |decision: &Decision| match decision {
        Decision::Wait(why) => Some(why.reason),
        Decision::Remove => None,
        Decision::Keep => panic!("it is being deleted"),
    };
    for (case, edit, expected) in cases {
        let (mut snapshot, mut delivered) = (deletions(), proof());
        edit(&mut snapshot, &mut delivered);
        let Plan { images, keys, nodes: Some(NodeRemovals::Each(nodes)), .. } =
            finalizers::plan(&snapshot, Some(&delivered))
        else {
            panic!("{case}")
        };
        assert_eq!(
            [blocker(&images[0]), blocker(&keys[0]), nodes[0].1.as_ref().map(|it| it.reason)],
            expected,
            "{case}"
        );
    }

    let unlisted = Snapshot { target: Err(failed()), ..deletions() };
    let plan = finalizers::plan(&unlisted, None);
    assert!(plan.nodes.is_none() && [&plan.images[0], &plan.keys[0]].map(blocker) == [Some(ListFailed); 2]);
    assert_eq!(finalizers::plan(&snapshot(namespace()), Some(&proof())).images, [Decision::Keep]);
}

#[test]
fn a_managed_trustee_is_called_unless_it_is_someone_elses_or_was_never_deployed() {
    use prepare::Contact::{Blocked, Connect, Try};
    let [not_ours, no_image] = [Reason::NotOurs, Reason::UnusableImage].map(|reason| reason.because(""));
    for (case, deployment, lacks_secret, external_only, expected) in [
        ("it is deployed", None, false, false, Connect),
        ("its objects are someone else's", Some(&not_ours), false, false, Blocked(not_ours.clone())),
        ("we no longer deploy any", Some(&not_ours), false, true, Try(not_ours.clone())),
        ("there never was an image", Some(&no_image), true, false, Blocked(no_image.clone())),
        ("there is no longer an image", Some(&no_image), false, false, Connect),
    ] {
        let (managed, operator) = (trustee(json!({"managed": {}})), namespace().operator);
        assert_eq!(prepare::contact(&managed, &operator, deployment, lacks_secret, external_only), expected, "{case}");
    }
}

/// `values` is the claim by which our policy answers the test, if that policy is in force.
fn seen(values: Option<i64>, resource: Answer) -> Observation {
    let vector = [("configuration", 32), ("hardware", 97)].into_iter().chain(values.map(|it| ("sourced-data", it)));
    let other = Claims { is_affirming: false, vector: vector.map(|(name, it)| (name.to_owned(), it)).collect() };
    let results = TestResults { approved: None, other, resource, has_resource_revision: values.is_some() };
    Observation { takes_token: true, results: Ok(results) }
}

#[test]
fn a_value_is_read_only_when_the_test_cannot_show_it() {
    let (approved, managed) = (namespace(), trustee(json!({"managed": {}})));
    let rivals = Stored::Value(to_json(&Record::new(&Owner::new(&managed, "there", ""), [].into())));
    let (empty, foreign) = (
        |_: &str| Stored::Absent,
        |name: &str| match name {
            "tpm_pcr4" => Stored::Value(r#"["theirs"]"#.to_owned()),
            _ => Stored::Absent,
        },
    );
    // How many values are read, and then how many are written or why none is.
    type Case<'a> = (&'a str, Trustee, Option<i64>, &'a dyn Fn(&str) -> Stored, usize, Result<usize, Reason>);
    let cases: [Case; 6] = [
        ("the test proves all", managed.clone(), Some(2), &empty, 0, Ok(0)),
        ("ours is empty", managed.clone(), Some(32), &empty, 1, Ok(9)),
        ("the values are another resource's", managed, Some(32), &|_| rivals.clone(), 1, Err(Reason::ClaimRequired)),
        ("a first takeover finds nothing", external(true), None, &empty, 6, Ok(9)),
        ("a first takeover finds a list", external(true), None, &foreign, 6, Err(Reason::ImagesNotReady)),
        ("without takeOver that list is left", external(false), None, &foreign, 8, Ok(8)),
    ];
    for (case, trustee, claim, content, count, expected) in cases {
        let owner = Owner::new(&trustee, "here", "");
        let planner = Planner::new(&trustee, &owner, &approved, None, NOW + RESTORE_WINDOW);
        let test = Test { expectation: planner.expectation(&planner.presumed), seen: seen(claim, Answer::Denied) };
        assert!(delivery::unchanged(&planner, &test.seen, Instant::now()).is_none());
        let mut reads = Reads::default();
        let found = loop {
            match delivery::plan(&planner, &test, &reads) {
                Err(Unread(names)) => reads.0.extend(names.into_iter().map(|name| (name.clone(), content(&name)))),
                Ok(Step::Write(changes)) => break Ok(changes.writes.values.len()),
                Ok(Step::Stop(attempt)) => break Err(attempt.delivered.pcrs.unwrap_err().reason),
            }
        };
        assert_eq!((reads.0.len(), found), (count, expected), "{case}");
        assert!(count == 0 || reads.0.contains_key(RECORD), "{case}");
    }
}

#[test]
fn policies_go_in_the_order_that_serves_no_stranger_and_denies_no_node() {
    use PolicyKind::{Attestation, Resource};
    for (case, take_over, resource, has_values, expected) in [
        ("strangers are denied", true, Answer::Denied, true, Ok(vec![Attestation, Resource])),
        ("strangers are served", true, Answer::Allowed, true, Ok(vec![Resource, Attestation])),
        ("the values are missing", true, Answer::Denied, false, Err(failed())),
        ("they are, and strangers are served", true, Answer::Allowed, false, Ok(vec![Resource, Attestation])),
        ("takeOver is not set", false, Answer::Allowed, true, Ok(vec![])),
    ] {
        let failures = (!has_values).then(|| (TUPLES, failed())).into_iter().collect();
        assert_eq!(writes::policies(&external(take_over), &seen(None, resource), false, &failures), expected, "{case}");
    }
}
