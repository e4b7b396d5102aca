//! Offers a device to other processes.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use burn::tensor::Device;
use burn_remote::server::{BackendServer, TokenAuthorizer};
use burn_remote::{BURN_REMOTE_ALPN, IrohIdentity};
use iroh::SecretKey;
use iroh::protocol::Router;

use super::answer::{Served, answer};
use super::network::{SCHEME, endpoint, run};
use super::{client, failed};
use crate::device::{check_kernels, member_of, members_of};
use crate::ops::remote::OP;
use crate::{Error, Result};

/// Offers one device to clients that present its token. Dropping it ends their sessions.
///
/// A client's tensors are its own, and are freed when it leaves. A fault ends only its own session.
pub struct Server {
    router: Router,
    address: SocketAddr,
    token: String,
}

impl Server {
    /// Serves the CPU on a free loopback port.
    ///
    /// # Errors
    ///
    /// As [`Server::start_on`].
    pub fn start(token: &str) -> Result<Self> {
        Self::start_on((Ipv4Addr::LOCALHOST, 0).into(), token, &Device::flex())
    }

    /// Serves the CPU or a GPU at a UDP `address`. It makes a new key, so its [URL](Server::url) is new too.
    ///
    /// # Errors
    ///
    /// If the token is empty, the address cannot be bound, or this build has no kernels for the device.
    pub fn start_on(address: SocketAddr, token: &str, device: &Device) -> Result<Self> {
        Self::start_as(&IrohIdentity::random(), address, token, device)
    }

    /// As [`Server::start_on`] with the secret key in a file, which is made if it is not there. The URL then outlasts a restart.
    ///
    /// # Errors
    ///
    /// As [`Server::start_on`], or if the file cannot be read or made.
    pub fn start_with_key(
        address: SocketAddr,
        token: &str,
        device: &Device,
        key: impl AsRef<Path>,
    ) -> Result<Self> {
        let identity = IrohIdentity::load_or_create(&key);
        Self::start_as(
            &identity.map_err(|cause| Error::io(key.as_ref(), cause))?,
            address,
            token,
            device,
        )
    }

    fn start_as(
        identity: &IrohIdentity,
        address: SocketAddr,
        token: &str,
        device: &Device,
    ) -> Result<Self> {
        let authorizer = TokenAuthorizer::new(token).map_err(failed("start the server"))?;
        check_kernels(device)?;
        if members_of(device).is_some() {
            return Err(Error::Device("a server offers one device; start one for each".to_owned()));
        }
        let device = member_of(device).without_autodiff().as_dispatch().clone();
        let backend = BackendServer::<Served>::new([device]).with_authorizer(authorizer);
        let (backend, key) =
            (backend.with_custom_op(OP, answer), SecretKey::from_bytes(&identity.to_bytes()));
        let router = run(async move {
            let task = format!("listen on {address}");
            let builder = endpoint().secret_key(key).clear_ip_transports().bind_addr(address);
            let endpoint = builder.map_err(failed(&task))?.bind().await.map_err(failed(&task))?;
            let protocol = backend.into_protocol(&endpoint).map_err(failed("start the server"))?;
            Ok(Router::builder(endpoint).accept(BURN_REMOTE_ALPN, protocol).spawn())
        })?;
        let address = router.endpoint().bound_sockets()[0];
        Ok(Self { router, address, token: token.to_owned() })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What clients give to [`connect`](super::connect). It does not hold the token.
    ///
    /// A server that listens on all addresses goes by the name of its machine.
    pub fn url(&self) -> String {
        let name = sysinfo::System::host_name().filter(|_| self.address.ip().is_unspecified());
        let host =
            name.map_or(self.address.to_string(), |name| format!("{name}:{}", self.address.port()));
        format!("{SCHEME}{}@{host}", self.router.endpoint().id())
    }

    /// Its device, as a client in this process.
    ///
    /// # Errors
    ///
    /// If the server has stopped.
    pub fn device(&self) -> Result<Device> {
        let mut address = self.address;
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        client::open(self.router.endpoint().id(), vec![address], &self.token, &address.to_string())
    }

    /// Serves until the process ends.
    ///
    /// # Errors
    ///
    /// If the server fails.
    pub fn wait(self) -> Result<()> {
        let closed = self.router.endpoint().closed();
        run(async move {
            closed.await;
            Err(Error::Remote("the server's socket has closed".to_owned()))
        })
    }
}

impl Drop for Server {
    /// Clients are told, so none has to wait for its silence.
    fn drop(&mut self) {
        let router = self.router.clone();
        let _ = run(async move { router.shutdown().await.map_err(failed("stop the server")) });
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
