//! The SDK reads an answer of any size into memory, so its HTTP client is wrapped in a limit.

use azure_core::{
    Error, Result,
    error::ErrorKind,
    http::{AsyncRawResponse, HttpClient, Request},
};
use handover_common::bounded;

/// Keys, tokens and wrapped values each take a few KiB.
const LARGEST_ANSWER: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("the answer has over {} MiB", LARGEST_ANSWER >> 20)]
pub(super) struct TooLarge;

#[derive(Debug)]
pub(super) struct Bounded(pub reqwest::Client);

#[async_trait::async_trait]
impl HttpClient for Bounded {
    async fn execute_request(&self, request: &Request) -> Result<AsyncRawResponse> {
        let (status, headers, body) = self.0.execute_request(request).await?.deconstruct();
        let bytes =
            bounded::collect(body, LARGEST_ANSWER).await?.ok_or_else(|| Error::new(ErrorKind::Other, TooLarge))?;
        Ok(AsyncRawResponse::from_bytes(status, headers, bytes))
    }
}
