//! A stand-in for the scheduler and the kubelet of one node. It runs no container: it reports pods as a real kubelet
//! would, and can run a scenario's future in place of each pod's containers.

use std::{
    collections::HashMap,
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{FutureExt, StreamExt, future::BoxFuture};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::{Objects, objects::has_code};

/// The name of the one node.
pub const NODE: &str = "lab-node";

/// What becomes of a pod. A pod that was Ready once stays Ready.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Behaviour {
    /// It is Ready at once, and goes at once when it is deleted.
    Ready,
    /// It becomes Ready this long after it started.
    Slow(Duration),
    /// It runs but does not become Ready.
    Stuck,
    /// It is Ready at once, and stays Terminating when it is deleted.
    Lingering,
}

/// A pod's work after its start-up. It is dropped when the pod goes.
pub type Running = BoxFuture<'static, ()>;

type Policy = Arc<dyn Fn(&Pod) -> Behaviour + Send + Sync>;
type Program = Arc<dyn Fn(Pod, Ipv4Addr) -> BoxFuture<'static, Result<Running>> + Send + Sync>;

#[derive(Default)]
struct Rules {
    policies: HashMap<String, Policy>,
    programs: HashMap<String, Program>,
}

/// The stand-in. Dropping it stops it.
pub struct Kubelet {
    rules: watch::Sender<Rules>,
    _task: AbortOnDropHandle<()>,
}

impl Kubelet {
    pub(crate) async fn start(client: Client) -> Result<Self> {
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}});
        Objects::new(client.clone(), None, "v1/nodes").apply(&node).await?;
        let rules = watch::Sender::default();
        let node = Arc::new(Node { client, rules: rules.subscribe(), calls: Semaphore::new(8) });
        Ok(Self { rules, _task: AbortOnDropHandle::new(tokio::spawn(node.follow())) })
    }

    /// Decides the behaviour of the pods of a namespace from now on, those that are already waiting included.
    pub fn behave(&self, namespace: &str, policy: impl Fn(&Pod) -> Behaviour + Send + Sync + 'static) {
        self.rules.send_modify(|rules| _ = rules.policies.insert(namespace.to_owned(), Arc::new(policy)));
    }

    /// Gives each new pod of a namespace a program. `start` gets the pod and its own loopback address. It must succeed
    /// before the pod runs, and is tried again if it fails.
    pub fn run<F>(&self, namespace: &str, start: impl Fn(Pod, Ipv4Addr) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Running>> + Send + 'static,
    {
        let program: Program = Arc::new(move |pod, address| start(pod, address).boxed());
        self.rules.send_modify(|rules| _ = rules.programs.insert(namespace.to_owned(), program));
    }
}

struct Node {
    client: Client,
    rules: watch::Receiver<Rules>,
    calls: Semaphore,
}

impl Node {
    async fn follow(self: Arc<Self>) {
        let all = Api::<Pod>::all(self.client.clone());
        let mut events = watcher::watcher(all, watcher::Config::default()).default_backoff().boxed();
        let mut pods: HashMap<String, (watch::Sender<bool>, AbortOnDropHandle<()>)> = HashMap::new();
        // A range of 127.0.0.0/8 that other labs on this machine are unlikely to share.
        let mut next_address = Ipv4Addr::new(127, fastrand::u8(1..240), fastrand::u8(..), 0).to_bits();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Apply(mut pod) | Event::InitApply(mut pod)) => {
                    pod.metadata.managed_fields = None;
                    let is_deleted = pod.metadata.deletion_timestamp.is_some();
                    let (deleted, _) = pods.entry(pod.uid().unwrap_or_default()).or_insert_with(|| {
                        next_address += 1;
                        let (deleted, notice) = watch::channel(is_deleted);
                        let lifecycle = self.clone().run_pod(pod, Ipv4Addr::from_bits(next_address), notice);
                        (deleted, AbortOnDropHandle::new(tokio::spawn(lifecycle)))
                    });
                    deleted.send_replace(is_deleted);
                }
                Ok(Event::Delete(pod)) => _ = pods.remove(&pod.uid().unwrap_or_default()),
                _ => {}
            }
        }
    }

    async fn run_pod(self: Arc<Self>, pod: Pod, address: Ipv4Addr, mut deleted: watch::Receiver<bool>) {
        let pods = Objects::new(self.client.clone(), pod.metadata.namespace.as_deref(), "v1/pods");
        let mut work = None;
        let start = async {
            self.start(&pods, &pod, address, &mut work).await;
            std::future::pending::<()>().await;
        };
        tokio::select! {
            biased;
            _ = deleted.wait_for(|deleted| *deleted) => {}
            () = start => {}
        }
        let mut rules = self.rules.clone();
        let _ = rules.wait_for(|rules| behaviour(rules, &pod) != Behaviour::Lingering).await;
        drop(work);
        let (name, options) = (pod.name_any(), json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid()}}));
        self.retry_write(|| pods.delete_with(&name, &options)).await;
    }

    async fn start(&self, pods: &Objects, pod: &Pod, address: Ipv4Addr, work: &mut Option<AbortOnDropHandle<()>>) {
        let name = pod.name_any();
        if pod.spec.as_ref().is_none_or(|spec| spec.node_name.is_none()) {
            let path = format!("{name}/binding");
            let binding = json!({"metadata": {"name": name, "uid": pod.uid()}, "target": {"name": NODE}});
            self.retry_write(|| pods.post(&path, &binding)).await;
        }
        let program = self.rules.borrow().programs.get(&pod.namespace().unwrap_or_default()).cloned();
        while let Some(program) = program.as_ref().filter(|_| work.is_none()) {
            match program(pod.clone(), address).await {
                Ok(running) => *work = Some(AbortOnDropHandle::new(tokio::spawn(running))),
                Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
            }
        }
        let (path, began, since) = (format!("{name}/status"), Instant::now(), Timestamp::now());
        let (mut rules, mut reported) = (self.rules.clone(), None);
        while reported != Some(true) {
            let wait = match behaviour(&rules.borrow_and_update(), pod) {
                Behaviour::Ready | Behaviour::Lingering => Duration::ZERO,
                Behaviour::Slow(delay) => delay.saturating_sub(began.elapsed()),
                Behaviour::Stuck => Duration::from_secs(3600),
            };
            let ready = wait.is_zero();
            if reported.replace(ready) != Some(ready) {
                let status = status(pod, address, since, ready);
                self.retry_write(|| pods.patch(&path, &status)).await;
            }
            let _ = tokio::time::timeout(wait, rules.changed()).await;
        }
    }

    /// Repeats a write until it succeeds or its pod is gone.
    async fn retry_write<T, F: Future<Output = Result<T>>>(&self, write: impl Fn() -> F) {
        let _guard = self.calls.acquire().await;
        while write().await.is_err_and(|error| ![404, 409, 422].iter().any(|code| has_code(&error, *code))) {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

fn behaviour(rules: &Rules, pod: &Pod) -> Behaviour {
    rules.policies.get(&pod.namespace().unwrap_or_default()).map_or(Behaviour::Ready, |policy| policy(pod))
}

fn status(pod: &Pod, address: Ipv4Addr, since: Timestamp, ready: bool) -> Value {
    let seconds = |time: Timestamp| time.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    let containers: Vec<Value> = (pod.spec.iter().flat_map(|spec| &spec.containers))
        .map(|container| {
            json!({
                "name": container.name, "image": container.image, "imageID": "", "ready": ready, "restartCount": 0,
                "state": {"running": {"startedAt": seconds(since)}},
            })
        })
        .collect();
    let ready = if ready { "True" } else { "False" };
    json!({"metadata": {"uid": pod.uid()}, "status": {
        "phase": "Running", "startTime": seconds(since), "podIP": address, "podIPs": [{"ip": address}],
        "containerStatuses": containers,
        "conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": seconds(Timestamp::now())}],
    }})
}
