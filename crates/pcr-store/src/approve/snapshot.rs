//! Reads the platforms that an image is predicted for.

use kube::{Api, Client, ResourceExt};

use super::plan::{Failure, Platforms};
use crate::api::{ApprovedImage, BootPlatform, DEFAULT_PLATFORM};

pub async fn platforms(client: &Client, image: &ApprovedImage) -> kube::Result<Platforms> {
    let api = Api::<BootPlatform>::namespaced(client.clone(), &image.namespace().unwrap_or_default());
    let mut platforms = Vec::new();
    for reference in &image.spec.platform_refs {
        platforms.push((reference.name.clone(), api.get_opt(&reference.name).await?));
    }
    if platforms.is_empty() {
        platforms.extend(api.get_opt(DEFAULT_PLATFORM).await?.map(|found| (DEFAULT_PLATFORM.to_owned(), Some(found))));
    }
    Ok(platforms)
}

pub fn unreadable(error: &kube::Error) -> Failure {
    Failure::unread("its BootPlatforms", error)
}
