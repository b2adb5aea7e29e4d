//! A TCP load balancer: one address for all apiservers, as a cluster's Service gives.

use std::{
    collections::VecDeque,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use anyhow::Result;
use handover_runtime::lock;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

pub(crate) struct Balancer {
    pub address: SocketAddr,
    backends: Arc<Mutex<VecDeque<SocketAddr>>>,
    _task: AbortOnDropHandle<()>,
}

impl Balancer {
    pub(crate) async fn start() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (address, backends) = (listener.local_addr()?, Arc::<Mutex<VecDeque<SocketAddr>>>::default());
        let reconciles = backends.clone();
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let mut reconciles = lock(&reconciles);
                if let Some(backend) = reconciles.pop_front() {
                    reconciles.push_back(backend);
                    tokio::spawn(forward(client, backend));
                }
            }
        });
        Ok(Self { address, backends, _task: AbortOnDropHandle::new(task) })
    }

    /// Puts an apiserver into the rotation, or takes it out.
    pub(crate) fn set(&self, backend: SocketAddr, ready: bool) {
        let mut backends = lock(&self.backends);
        backends.retain(|other| *other != backend);
        backends.extend(ready.then_some(backend));
    }
}

async fn forward(mut client: TcpStream, backend: SocketAddr) -> Result<()> {
    let mut server = TcpStream::connect(backend).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await?;
    Ok(())
}
