//! Profiles, definitions and the chart. All are cluster-scoped, so each scenario has a cluster of its own.

use anyhow::{Result, ensure};
use handover_lab::{
    Scenario, TestEnv, chart,
    need::{Need, shared_data},
    scenarios, until, workspace,
};
use serde_json::{Value, json};

use crate::{
    NAME,
    fixture::{
        Fixture, GUARD, ensure_mentions, expect_condition, expect_event, expect_gone, expect_metric, is_protected,
        nothing_in_use_is_exposed,
    },
    service::{Heat, crd, heat_crd, owners_crd, profiles, report, ship_profile},
};

pub fn scenarios() -> Vec<Scenario> {
    let mut all = scenarios![nothing_in_use_is_exposed =>
        profiles_come_and_go_and_break_without_a_restart_or_a_release,
        guards_that_are_not_served_are_not_taken_for_deleted,
        the_chart_installs_and_guards_every_kind_that_it_ships,
    ];
    let real = scenarios![nothing_in_use_is_exposed => the_real_definitions_of_heat_and_keystone_work];
    all.extend(real.into_iter().map(|scenario| scenario.needs(Need::SHARED_DATA)));
    let alone = all.into_iter().map(Scenario::alone);
    alone.chain(scenarios![nothing_in_use_is_exposed => a_held_credential_that_nears_its_end_is_warned_of]).collect()
}

async fn profiles_come_and_go_and_break_without_a_restart_or_a_release(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    fixture.launch().start().await?;
    fixture.guard(json!({"profiles": ["heat"]})).await?;
    fixture.guard_is("ProfileNotFound").await?;
    let profile = ship_profile(env, "heat").await?;
    fixture.guard_is("KindNotServed").await?;
    env.cluster().install_crd(&heat_crd()).await?;
    let heat = Heat::guarded(&fixture).await?;

    let breakages = [
        (json!({"secretPaths": ["spec..auth"]}), "InvalidProfile", "spec..auth"),
        (json!({"secretPaths": ["spec.auth.typo"]}), "ProfileChanged", "no longer reads spec.auth.application"),
        (json!({"secretPaths": ["spec.auth"]}), "InvalidProfile", "is not a string"),
        (json!({"version": "v9"}), "InvalidProfile", "not as v9"),
        (json!({"kind": "Heet"}), "KindNotServed", "no longer reads Heat"),
        (json!({"pods": {"matchExpressions": [{"key": "a", "operator": "Like"}]}}), "InvalidProfile", "Like"),
    ];
    for (change, reason, why) in breakages {
        env.say(format!("The profile is broken by {change}."));
        profiles(env).patch("heat", &json!({"spec": change})).await?;
        fixture.guard_is(reason).await?;
        fixture.blocked("heat", why).await?;
        profiles(env).delete("heat").await?;
        fixture.blocked("heat", "there is no ConsumerProfile heat").await?;
        profiles(env).apply(&profile).await?;
        fixture.guard_is("Guarding").await?;
    }

    env.say("A kind that is no longer served may still have objects.");
    let mut unserved = heat_crd();
    unserved["spec"]["versions"][0]["served"] = json!(false);
    let definitions = env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    definitions.apply(&unserved).await?;
    fixture.blocked("heat", "exists but is not served").await?;
    definitions.apply(&heat_crd()).await?;
    fixture.guard_is("Guarding").await?;

    env.say("A slip in the guard's list is no change of mind.");
    fixture.guard(json!({"profiles": ["haet"]})).await?;
    fixture.blocked("heat", "there is no ConsumerProfile haet").await?;
    fixture.released_by(&["a"], fixture.guard(json!({"pods": {"secretSelector": {}}}))).await?;
    heat.names("b").await?;
    fixture.guard(json!({"profiles": ["heat"]})).await?;
    fixture.held("b", &["Heat/heat"]).await?;
    fixture.released_by(&["b"], definitions.delete("heats.heat.openstack.org")).await
}

async fn guards_that_are_not_served_are_not_taken_for_deleted(env: &TestEnv) -> Result<()> {
    let (fixture, name) = (Fixture::of(env), "credentialguards.credentials.handover.dev");
    let controller = fixture.launch().start().await?;
    env.cluster().install_crd(&heat_crd()).await?;
    ship_profile(env, "heat").await?;
    let heat = Heat::guarded(&fixture).await?;
    heat.names("b").await?;
    fixture.held("b", &["Heat/heat"]).await?;

    let definitions = env.cluster().objects("apiextensions.k8s.io/v1/customresourcedefinitions");
    let mut versions = definitions.get(name).await?["spec"]["versions"].take();
    versions[0]["served"] = json!(false);
    definitions.patch(name, &json!({"spec": {"versions": versions}})).await?;
    expect_gone(&fixture.guards(), GUARD).await?;
    env.say("The rotation ends, so the controller reads the guards live before it releases the old Secret.");
    heat.deploy().await?;
    let complaint = format!("{name} exists but is not served");
    until("the controller to say why it waits", async || ensure_mentions(&controller.process().log(), &complaint))
        .await?;

    fixture.released_by(&["a"], definitions.delete(name)).await?;
    fixture.listed("the CRD of its guard was deleted").await?;
    fixture.released_by(&["b"], heat.objects.delete("heat")).await
}

/// Each kind's service, its plural, and where its operator has the name, before `auth.applicationCredentialSecret`.
const SERVICES: [(&str, &str, &str, &[&str]); 22] = [
    ("telemetry", "Autoscaling", "autoscalings", &["aodh"]),
    ("barbican", "Barbican", "barbicans", &[""]),
    ("telemetry", "Ceilometer", "ceilometers", &[""]),
    ("cinder", "Cinder", "cinders", &[""]),
    ("telemetry", "CloudKitty", "cloudkitties", &[""]),
    ("cyborg", "Cyborg", "cyborgs", &[""]),
    ("designate", "Designate", "designates", &["designateAPI"]),
    ("designate", "DesignateAPI", "designateapis", &[""]),
    ("glance", "Glance", "glances", &["glanceAPIs.default", "glanceAPIs.edge"]),
    ("glance", "GlanceAPI", "glanceapis", &[""]),
    ("heat", "Heat", "heats", &[""]),
    ("instanceha", "InstanceHa", "instancehas", &[""]),
    ("ironic", "Ironic", "ironics", &["", "ironicInspector"]),
    ("manila", "Manila", "manilas", &[""]),
    ("neutron", "NeutronAPI", "neutronapis", &[""]),
    ("nova", "Nova", "nova", &[""]),
    (
        "octavia",
        "Octavia",
        "octavias",
        &["", "octaviaAPI", "octaviaWorker", "octaviaHousekeeping", "octaviaHealthManager"],
    ),
    ("octavia", "OctaviaAPI", "octaviaapis", &[""]),
    ("placement", "PlacementAPI", "placementapis", &[""]),
    ("swift", "Swift", "swifts", &["swiftProxy"]),
    ("swift", "SwiftProxy", "swiftproxies", &[""]),
    ("watcher", "Watcher", "watchers", &[""]),
];

async fn the_chart_installs_and_guards_every_kind_that_it_ships(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let (release, dir) = (env.namespace(), chart::dir(NAME).display().to_string());
    env.helm(&["install", release, &dir, "--wait"]).await?;
    let installed = profiles(env).list().await?;
    env.helm(&["upgrade", release, &dir, "--set=issuer.enabled=true"]).await?;
    let examples = workspace::root().join("deploy").join(NAME).join("examples").display().to_string();
    env.kubectl(&["apply", "--dry-run=server", "--validate=strict", "--filename", &examples], "").await?;
    let adopted = env.helm(&["get", "manifest", release]).await?.matches("\nkind: ConsumerProfile\n").count();
    ensure!(adopted == installed.len(), "the upgrade adopted {adopted} profiles");
    env.helm(&["uninstall", release]).await?;
    ensure!(profiles(env).list().await?.len() == adopted, "uninstalling deleted profiles");
    env.kubectl(&["delete", "consumerprofiles", "--all"], "").await?;
    let extra = json!({
        "mine": {"resource": "backups", "spec": {"group": "example.com", "kind": "Backup", "secretPaths": ["spec.a"]}},
    });
    chart::verify(env, NAME, &json!({"issuer": {"enabled": true}, "profiles": {"extra": extra}})).await?;

    fixture.launch().cluster_wide().start().await?;
    let names: Vec<&Value> = installed.iter().map(|profile| &profile["metadata"]["name"]).collect();
    for name in &names {
        ship_profile(env, name.as_str().unwrap_or_default()).await?;
    }
    fixture.guard(json!({"profiles": names})).await?;

    let of_services = SERVICES.map(|(service, kind, plural, places)| {
        let paths = places.iter().map(|place| format!("{place}.auth.applicationCredentialSecret")).collect();
        (format!("{service}.openstack.org"), "v1beta1", kind, plural, paths)
    });
    let capo = (
        "infrastructure.cluster.x-k8s.io".to_owned(),
        "v1beta2",
        "OpenStackCluster",
        "openstackclusters",
        vec!["identityRef.name".to_owned()],
    );
    let rotations = of_services.into_iter().chain([capo]).map(
        async |(group, version, kind, plural, paths): (_, _, _, _, Vec<String>)| {
            env.cluster().install_crd(&crd(&group, version, kind, plural)).await?;
            let objects = fixture.objects(&format!("{group}/{version}/{plural}"));
            let name_all = async |age: &str| -> Result<Vec<String>> {
                let mut object =
                    json!({"apiVersion": format!("{group}/{version}"), "kind": kind, "metadata": {"name": "x"}});
                let secrets: Vec<String> = (0..paths.len()).map(|index| format!("{plural}-{index}-{age}")).collect();
                for (path, secret) in paths.iter().zip(&secrets) {
                    fixture.issue(&[secret]).await?;
                    *path
                        .split('.')
                        .filter(|part| !part.is_empty())
                        .fold(&mut object["spec"], |at, part| &mut at[part]) = json!(secret);
                }
                until("the kind to be served", async || objects.apply(&object).await).await?;
                for secret in &secrets {
                    fixture.held(secret, &[&format!("{kind}/x")]).await?;
                }
                Ok(secrets)
            };
            let old = name_all("old").await?;
            name_all("new").await?;
            fixture.released_by(&old.iter().map(String::as_str).collect::<Vec<_>>(), report(&objects, "x", true)).await
        },
    );
    futures::future::try_join_all(rotations).await?;
    fixture.guard_is("Guarding").await.map(drop)
}

/// Plays keystone-operator: a credential of two days, in a Secret that its resource owns, about to end.
pub async fn issue_expiring(fixture: &Fixture, secret: &str) -> Result<()> {
    let (version, kind) = ("keystone.openstack.org/v1beta1", "KeystoneApplicationCredential");
    let owners = fixture.objects(&format!("{version}/keystoneapplicationcredentials"));
    let spec = json!({
        "userName": "heat", "secret": "passwords", "passwordSelector": "Heat", "roles": ["service"],
        "expirationDays": 2, "gracePeriodDays": 1,
    });
    let owner = json!({"apiVersion": version, "kind": kind, "metadata": {"name": "ac-heat"}, "spec": spec});
    let uid = until("the kind to be served", async || owners.apply(&owner).await).await?["metadata"]["uid"].take();
    let end = (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1)).strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    owners.patch("ac-heat/status", &json!({"status": {"secretName": secret, "expiresAt": end}})).await?;
    let reference = json!({"apiVersion": version, "kind": kind, "name": "ac-heat", "uid": uid, "controller": true});
    fixture.secrets().patch(secret, &json!({"metadata": {"ownerReferences": [reference]}})).await.map(drop)
}

async fn warn_and_rotate(fixture: &Fixture, heat: &Heat) -> Result<()> {
    issue_expiring(fixture, "a").await?;
    heat.names("b").await?;
    let warning = expect_condition(&fixture.guards(), GUARD, "CredentialExpiring", "ExpiresSoon").await?;
    ensure_mentions(&warning, "Heat/heat holds Secret a")?;
    expect_event(&fixture.env, GUARD, "CredentialExpiring").await?;
    expect_metric(&fixture.env, "handover_ac_held_expiry_timestamp_seconds", &[], |at| at > 0.0).await?;
    fixture.held("b", &["Heat/heat"]).await?;
    fixture.released_by(&["a"], heat.deploy()).await?;
    fixture.proven("heat", "b").await?;
    let guard = fixture.guards().get(GUARD).await?;
    ensure!(!guard["status"].to_string().contains("CredentialExpiring"), "the warning outlived the hold");
    Ok(())
}

async fn a_held_credential_that_nears_its_end_is_warned_of(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    env.cluster().install_crd(&owners_crd()).await?;
    warn_and_rotate(&fixture, &Heat::on_a(&fixture).await?.1).await
}

async fn the_real_definitions_of_heat_and_keystone_work(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env);
    let data = shared_data("openstack")?;
    for file in ["heat.openstack.org_heats.yaml", "keystone.openstack.org_keystoneapplicationcredentials.yaml"] {
        env.kubectl(&["apply", "--server-side", "--filename=-"], &fs_err::read_to_string(data.join(file))?).await?;
    }
    fixture.launch().start().await?;
    ship_profile(env, "heat").await?;
    let heat = Heat::guarded(&fixture).await?;
    heat.objects.patch("heat/status", &json!({"status": {"applicationCredentialSecret": "a"}})).await?;
    warn_and_rotate(&fixture, &heat).await?;
    ensure!(!is_protected(&fixture.secrets().get("a").await?), "keystone-operator would not revoke the old credential");
    let remembered = heat.objects.get("heat").await?["status"]["applicationCredentialSecret"].take();
    ensure!(remembered == "a", "heat-operator's memory of the old Secret was overwritten with {remembered}");
    Ok(())
}
