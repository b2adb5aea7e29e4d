//! Reads an image, and the platforms that it is predicted for.

use handover_runtime::cache::Key;
use kube::{Api, Client, ResourceExt};

use crate::api::{ApprovedImage, BootPlatform, DEFAULT_PLATFORM};

pub struct Snapshot<'a> {
    pub image: &'a ApprovedImage,
    pub platforms: kube::Result<Platforms>,
}

/// The name of each of an image's `platformRefs`, or else of the default platform if there is one, and what was found.
pub type Platforms = Vec<(String, Option<BootPlatform>)>;

/// The image, unless it has gone or is being deleted. The publisher deals with a deletion.
pub async fn image(client: Client, key: &Key) -> kube::Result<Option<ApprovedImage>> {
    let found = Api::<ApprovedImage>::namespaced(client, &key.namespace).get_opt(&key.name).await?;
    Ok(found.filter(|image| image.metadata.deletion_timestamp.is_none()))
}

impl<'a> Snapshot<'a> {
    pub async fn gather(client: Client, image: &'a ApprovedImage) -> Self {
        Self { image, platforms: platforms(client, image).await }
    }
}

async fn platforms(client: Client, image: &ApprovedImage) -> kube::Result<Platforms> {
    let api = Api::<BootPlatform>::namespaced(client, &image.namespace().unwrap_or_default());
    let mut platforms = Vec::new();
    for reference in &image.spec.platform_refs {
        platforms.push((reference.name.clone(), api.get_opt(&reference.name).await?));
    }
    if platforms.is_empty() {
        platforms.extend(api.get_opt(DEFAULT_PLATFORM).await?.map(|found| (DEFAULT_PLATFORM.to_owned(), Some(found))));
    }
    Ok(platforms)
}
