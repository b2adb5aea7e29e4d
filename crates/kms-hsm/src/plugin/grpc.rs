//! The three gRPC services on the socket: KMS v2, KMS v1, and the report for the agent.

use std::{sync::Arc, time::Duration};

use prometheus::{HistogramVec, Registry};
use tokio::time::Instant;
use tonic::{Request, Response, Status, service::Routes};
use tracing::{debug, warn};
use zeroize::Zeroizing;

use super::{error::CallError, service::Service, v1::KmsV1};
use crate::{
    VERSION, metrics,
    proto::{
        report::{
            ReportRequest, ReportResponse,
            reporter_server::{Reporter, ReporterServer},
        },
        v1, v2,
    },
};

const DEADLINE_IF_NONE: Duration = Duration::from_secs(20);
const LONGEST_DEADLINE: Duration = Duration::from_secs(120);
/// An apiserver sends at most 1 KiB of ciphertext and 32 KiB of annotations.
const MESSAGE_LIMIT: usize = 128 * 1024;

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
struct Handlers {
    service: Arc<Service>,
    v1: Arc<KmsV1>,
    seconds: HistogramVec,
}

pub(super) fn routes(service: Arc<Service>, v1: KmsV1, registry: &Registry) -> anyhow::Result<Routes> {
    let handlers = Handlers { service, v1: Arc::new(v1), seconds: metrics::REQUEST_SECONDS.register(registry)? };
    let v2 = v2::key_management_service_server::KeyManagementServiceServer::new(handlers.clone());
    let v1 = v1::key_management_service_server::KeyManagementServiceServer::new(handlers.clone());
    Ok(Routes::new(v2.max_decoding_message_size(MESSAGE_LIMIT))
        .add_service(v1.max_decoding_message_size(MESSAGE_LIMIT))
        .add_service(ReporterServer::new(handlers).max_decoding_message_size(MESSAGE_LIMIT)))
}

impl Handlers {
    async fn observe<T>(
        &self,
        operation: &str,
        uid: &str,
        call: impl Future<Output = Result<T, CallError>>,
    ) -> Reply<T> {
        let began = Instant::now();
        let result = call.await;
        let code = result.as_ref().map_or_else(|error| error.code, |_| tonic::Code::Ok);
        self.seconds.with_label_values(&[operation, &format!("{code:?}")]).observe(began.elapsed().as_secs_f64());
        match &result {
            Ok(_) => debug!(operation, uid, "served"),
            Err(error) => warn!(operation, uid, reason = error.reason, error = error.detail, "failed"),
        }
        Ok(Response::new(result?))
    }
}

/// The message, and when to give up: a little before the caller does, so that it hears the cause.
fn open<T>(request: Request<T>) -> (T, Instant) {
    let header = request.metadata().get("grpc-timeout").and_then(|value| value.to_str().ok());
    let allowed = header.and_then(parse_timeout).unwrap_or(DEADLINE_IF_NONE).min(LONGEST_DEADLINE);
    (request.into_inner(), Instant::now() + allowed.mul_f64(0.9))
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

#[tonic::async_trait]
impl v2::key_management_service_server::KeyManagementService for Handlers {
    async fn status(&self, request: Request<v2::StatusRequest>) -> Reply<v2::StatusResponse> {
        self.observe("status", "", self.service.poll(open(request).1)).await
    }

    async fn encrypt(&self, request: Request<v2::EncryptRequest>) -> Reply<v2::EncryptResponse> {
        let (v2::EncryptRequest { plaintext, uid }, deadline) = open(request);
        self.observe("encrypt", &uid, self.service.encrypt(&Zeroizing::new(plaintext), deadline)).await
    }

    async fn decrypt(&self, request: Request<v2::DecryptRequest>) -> Reply<v2::DecryptResponse> {
        let (v2::DecryptRequest { ciphertext, uid, key_id, annotations }, deadline) = open(request);
        let reply = self.observe("decrypt", &uid, self.service.decrypt(&ciphertext, &key_id, &annotations, deadline));
        Ok(reply.await?.map(|plaintext| v2::DecryptResponse { plaintext: plaintext.to_vec() }))
    }
}

#[tonic::async_trait]
impl v1::key_management_service_server::KeyManagementService for Handlers {
    async fn version(&self, _: Request<v1::VersionRequest>) -> Reply<v1::VersionResponse> {
        Ok(Response::new(v1::VersionResponse {
            version: "v1beta1".to_owned(),
            runtime_name: "Microsoft AzureKMS".to_owned(),
            runtime_version: VERSION.to_owned(),
        }))
    }

    async fn encrypt(&self, request: Request<v1::EncryptRequest>) -> Reply<v1::EncryptResponse> {
        let (request, deadline) = open(request);
        let plaintext = Zeroizing::new(request.plain);
        let reply = self.observe("encrypt_v1", "", self.v1.encrypt(&plaintext, deadline)).await?;
        Ok(reply.map(|cipher| v1::EncryptResponse { cipher }))
    }

    async fn decrypt(&self, request: Request<v1::DecryptRequest>) -> Reply<v1::DecryptResponse> {
        let (request, deadline) = open(request);
        let reply = self.observe("decrypt_v1", "", self.v1.decrypt(&request.cipher, deadline)).await?;
        Ok(reply.map(|plaintext| v1::DecryptResponse { plain: plaintext.to_vec() }))
    }
}

#[tonic::async_trait]
impl Reporter for Handlers {
    async fn report(&self, request: Request<ReportRequest>) -> Reply<ReportResponse> {
        let (request, deadline) = open(request);
        let keys = request.keys.iter().filter_map(|url| url.parse().ok()).collect();
        let report = self.service.report(keys, request.follow_versions, deadline).await;
        let json = serde_json::to_string(&report).map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(ReportResponse { json }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_as_grpc_writes_them() {
        assert_eq!(parse_timeout("2999876u"), Some(Duration::from_micros(2_999_876)));
        assert_eq!(parse_timeout("35S"), Some(Duration::from_secs(35)));
        for bad in ["", "S", "3", "-3S", "3é"] {
            assert_eq!(parse_timeout(bad), None, "{bad}");
        }
    }
}
