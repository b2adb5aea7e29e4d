//! A layer's bytes, as a blocking thread reads them from a registry.

use std::{
    io::{self, Read},
    time::{Duration, Instant},
};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

/// Few layers are read at once, so a registry that trickles must not keep its permit.
const LEAST_BYTES_PER_SECOND: u64 = 16 << 10;
const GRACE: Duration = Duration::from_secs(60);

pub struct Download {
    response: reqwest::Response,
    runtime: Handle,
    stop: CancellationToken,
    chunk: io::Cursor<bytes::Bytes>,
    received: u64,
    /// Only the time spent waiting counts: our own slowness is not the registry's.
    waited: Duration,
}

impl Download {
    /// To be called on the runtime that drives `response`. Once `stop` is cancelled, reads fail.
    pub fn new(response: reqwest::Response, stop: CancellationToken) -> Self {
        let runtime = Handle::current();
        Self { response, runtime, stop, chunk: io::Cursor::default(), received: 0, waited: Duration::ZERO }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let began = Instant::now();
            let next = self.runtime.block_on(self.stop.run_until_cancelled(self.response.chunk()));
            let next = next.ok_or_else(|| io::Error::other("stopped"))?;
            let Some(chunk) = next.map_err(|error| io::Error::other(error.without_url()))? else { return Ok(0) };
            self.received += chunk.len() as u64;
            self.waited += began.elapsed();
            if self.waited > GRACE + Duration::from_secs(self.received / LEAST_BYTES_PER_SECOND) {
                return Err(io::Error::other(format!("it arrives at under {LEAST_BYTES_PER_SECOND} bytes a second")));
            }
            self.chunk = io::Cursor::new(chunk);
        }
        self.chunk.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read_after(waited: Duration, length: usize) -> io::Result<u64> {
        let response = http::Response::new(vec![0; length]).into();
        let mut download = Download { waited, ..Download::new(response, CancellationToken::new()) };
        tokio::task::spawn_blocking(move || io::copy(&mut download, &mut io::sink())).await.unwrap()
    }

    #[tokio::test]
    async fn a_long_wait_is_borne_only_if_enough_has_arrived() {
        assert_eq!(read_after(Duration::ZERO, 1).await.unwrap(), 1);
        assert_eq!(read_after(GRACE * 2, 16 << 20).await.unwrap(), 16 << 20);
        let trickle = read_after(GRACE * 2, 64 << 10).await.unwrap_err();
        assert_eq!(trickle.to_string(), "it arrives at under 16384 bytes a second");
    }
}
