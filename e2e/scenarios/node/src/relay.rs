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
    trap: Arc<watch::Sender<Trap>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Trap {
    /// How the requests begin that get no answer.
    request: Option<&'static str>,
    sprung: bool,
}

impl Relay {
    pub async fn start(host: Ipv4Addr, server: SocketAddr) -> Result<Self> {
        let (listener, trap) = (TcpListener::bind((host, 0)).await?, Arc::<watch::Sender<Trap>>::default());
        let (address, shared) = (listener.local_addr()?, trap.clone());
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(pass(client, server, shared.clone()));
            }
        });
        Ok(Self { address, trap, _task: AbortOnDropHandle::new(task) })
    }

    /// Runs `cause`, and waits until the server has answered a request that begins with `request`. That answer is
    /// withheld, as are further ones until `meanwhile` ends.
    pub async fn withhold<T>(
        &self,
        request: &'static str,
        cause: impl Future<Output = Result<()>>,
        meanwhile: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.trap.send_replace(Trap { request: Some(request), sprung: false });
        cause.await?;
        handover_lab::until(request, async || self.trap.borrow().sprung.then_some(()).context("none came")).await?;
        let result = meanwhile.await;
        self.trap.send_replace(Trap::default());
        result
    }
}

async fn pass(mut client: TcpStream, server: SocketAddr, trap: Arc<watch::Sender<Trap>>) -> Result<()> {
    let mut server = TcpStream::connect(server).await?;
    let (mut asked, mut answered, mut is_trapped) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
    loop {
        tokio::select! {
            length = client.read(&mut asked) => {
                let bytes @ [_, ..] = &asked[..length?] else { return Ok(()) };
                is_trapped |= trap.borrow().request.is_some_and(|request| bytes.starts_with(request.as_bytes()));
                server.write_all(bytes).await?;
            }
            length = server.read(&mut answered) => {
                let bytes @ [_, ..] = &answered[..length?] else { return Ok(()) };
                if is_trapped {
                    trap.send_modify(|trap| trap.sprung = true);
                    return Ok(tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop)?);
                }
                client.write_all(bytes).await?;
            }
        }
    }
}
