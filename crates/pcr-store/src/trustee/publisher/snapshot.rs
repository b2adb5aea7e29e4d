//! Lists a namespace. A list that fails is unknown, and takes none of the others with it.

use handover_common::output::causes;
use kube::{Api, ResourceExt, api::ListParams, core::PartialObjectMeta};

use super::Publisher;
use crate::{
    api::{AttestationKey, BootPlatform, Trustee},
    status::{Reason, Verdict},
    trustee::wanted::Approved,
    writer::{Kind, Writer},
};

pub struct Snapshot {
    /// So far without upstream's keys.
    pub approved: Approved,
    pub trustees: Result<Vec<Trustee>, Verdict>,
    /// Whether the images were listed. `approved` has them then, even if their platforms were not.
    pub has_images: bool,
    /// The new keys that did not get their finalizer, which are not in `approved`.
    pub unheld_keys: Vec<(AttestationKey, Verdict)>,
}

impl Publisher {
    pub(super) async fn snapshot(&self, namespace: &str, writer: &mut Writer<'_>) -> Snapshot {
        let permit = self.lists.acquire().await;
        let (images, keys) = (self.list(namespace, writer).await, self.list(namespace, writer).await);
        let trustees = self.list(namespace, writer).await;
        let platforms = self.list::<PartialObjectMeta<BootPlatform>>(namespace, writer).await;
        drop(permit);

        let has_images = images.is_ok();
        let approved = Approved {
            images_unknown: images.as_ref().err().or(platforms.as_ref().err()).cloned(),
            images: images.unwrap_or_default(),
            platforms: platforms.iter().flatten().map(ResourceExt::name_any).collect(),
            keys_unknown: keys.as_ref().err().cloned(),
            ..Approved::default()
        };
        let mut snapshot = Snapshot { approved, trustees, has_images, unheld_keys: Vec::new() };
        for key in keys.unwrap_or_default() {
            snapshot.add(key, writer).await;
        }
        snapshot
    }

    /// One consistent read from storage.
    async fn list<K: Kind>(&self, namespace: &str, writer: &mut Writer<'_>) -> Result<Vec<K>, Verdict> {
        let listed = Api::<K>::namespaced(self.shell.client(), namespace).list(&ListParams::default()).await;
        listed.map(|list| list.items).map_err(|error| {
            let (kind, why) = (K::kind(&()), causes(&error));
            let reason = Reason::ListFailed.unless_throttled(&error);
            writer.note(error);
            reason.because(format!("the {kind}s cannot be listed, so what depends on them stays: {why:.500}"))
        })
    }
}

impl Snapshot {
    /// A new key that does not get its finalizer is left out, so that it cannot stop the rest from being published.
    async fn add(&mut self, mut key: AttestationKey, writer: &mut Writer<'_>) {
        if key.metadata.deletion_timestamp.is_none()
            && let Err(why) = writer.hold(&mut key).await
        {
            let message = format!("no key is removed while key {} waits: {}", key.name_any(), why.message);
            self.approved.keys_incomplete.get_or_insert(why.reason.because(message));
            if key.status.as_ref().is_none_or(|status| status.ak_public.is_none()) {
                return self.unheld_keys.push((key, why));
            }
        }
        self.approved.keys.push(key);
    }
}
