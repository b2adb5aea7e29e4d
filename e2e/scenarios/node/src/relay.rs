//! Lets pods reach a plain HTTP server on our loopback, and can leave a controller waiting for its answer.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

pub struct Relay {
    /// Where pods reach the server.
    pub address: SocketAddr,
    intercept: Arc<watch::Sender<Intercept>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Intercept {
    /// The prefix of the requests whose answers are withheld.
    request: Option<&'static str>,
    matched: bool,
}

impl Relay {
    pub async fn start(host: Ipv4Addr, server: SocketAddr) -> Result<Self> {
        let (listener, intercept) = (TcpListener::bind((host, 0)).await?, Arc::<watch::Sender<Intercept>>::default());
        let (address, shared) = (listener.local_addr()?, intercept.clone());
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(pass(client, server, shared.clone()));
            }
        });
        Ok(Self { address, intercept, _task: AbortOnDropHandle::new(task) })
    }

    /// Runs `cause`, and waits until the server has answered a request that begins with `request`. That answer is
    /// withheld, as are further ones until `meanwhile` ends.
    pub async fn withhold<T>(
        &self,
        request: &'static str,
        cause: impl Future<Output = Result<()>>,
        meanwhile: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.intercept.send_replace(Intercept { request: Some(request), matched: false });
        cause.await?;
        handover_lab::until(request, async || self.intercept.borrow().matched.then_some(()).context("none came"))
            .await?;
        let result = meanwhile.await;
        self.intercept.send_replace(Intercept::default());
        result
    }
}

async fn pass(mut client: TcpStream, server: SocketAddr, intercept: Arc<watch::Sender<Intercept>>) -> Result<()> {
    let mut server = TcpStream::connect(server).await?;
    let (mut asked, mut answered, mut is_withheld) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
    loop {
        tokio::select! {
            length = client.read(&mut asked) => {
                let bytes @ [_, ..] = &asked[..length?] else { return Ok(()) };
                is_withheld |= intercept.borrow().request.is_some_and(|request| bytes.starts_with(request.as_bytes()));
                server.write_all(bytes).await?;
            }
            length = server.read(&mut answered) => {
                let bytes @ [_, ..] = &answered[..length?] else { return Ok(()) };
                if is_withheld {
                    intercept.send_modify(|intercept| intercept.matched = true);
                    return Ok(tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop)?);
                }
                client.write_all(bytes).await?;
            }
        }
    }
}
