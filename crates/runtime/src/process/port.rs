//! Opening a port for probes and metrics, which a kubelet may ask over either IP version.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};

const BACKLOG: u32 = 1024;

/// Listens on `address`. `[::]` means every address of both IP versions, or of IPv4 on a host without IPv6.
pub async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        everywhere(TcpSocket::new_v6(), address.port()).await
    } else {
        TcpListener::bind(address).await
    }
}

async fn everywhere(ipv6: io::Result<TcpSocket>, port: u16) -> io::Result<TcpListener> {
    let Ok(socket) = ipv6 else { return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await };
    // The host's default, net.ipv6.bindv6only, may say otherwise.
    SockRef::from(&socket).set_only_v6(false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, port).into())?;
    socket.listen(BACKLOG)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn every_address_means_both_ip_versions() {
        let listener = listen("[::]:0".parse().unwrap()).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.unwrap();
        let host_has_ipv6 = TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).await.is_ok();
        assert_eq!(TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.is_ok(), host_has_ipv6);
        let clash = listen((Ipv6Addr::UNSPECIFIED, port).into()).await.unwrap_err();
        assert_eq!(clash.kind(), io::ErrorKind::AddrInUse);
    }

    #[tokio::test]
    async fn a_host_without_ipv6_is_served_over_ipv4() {
        let listener = everywhere(Err(io::ErrorKind::Unsupported.into()), 0).await.unwrap();
        TcpStream::connect((Ipv4Addr::LOCALHOST, listener.local_addr().unwrap().port())).await.unwrap();
    }
}
