//! Runs unchanged Burn models on [`Packed`], through burn-remote.
//!
//! A `Device` cannot name a backend outside Burn, but it can name a server that runs one. Each op
//! then costs some microseconds more.
//!
//! ```
//! use burn::prelude::*;
//! use burn::module::Quantizer;
//! use burn::tensor::quantization::{Calibration, QuantScheme};
//! use burn_quant::remote::{Server, random_token};
//!
//! let server = Server::start(&random_token()?)?;
//! let device = server.device()?;
//! let layer = nn::LinearConfig::new(64, 32).init(&device);
//! let layer = layer.quantize_weights(&mut Quantizer::new(Calibration::MinMax, QuantScheme::default()));
//! assert_eq!(layer.forward(Tensor::<2>::ones([1, 64], &device)).into_data().num_elements(), 32);
//! # Ok::<(), burn_quant::Error>(())
//! ```

use std::fmt::{self, Display};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::thread::{self, JoinHandle};

use burn::backend::Flex;
use burn::backend::ir::BackendIr;
use burn::remote::RemoteHost;
use burn::tensor::Device;
use burn_remote::server::{BackendServer, TokenAuthorizer, WebSocketTransport};
use tokio::sync::oneshot;

use crate::{Error, Packed, Result};

fn failed<E: Display>(task: impl Display) -> impl FnOnce(E) -> Error {
    move |cause| Error::Remote(format!("cannot {task}: {cause}"))
}

/// 128 random bits as text, fit for [`Server::start`].
///
/// # Errors
///
/// If the system has no randomness to give.
pub fn random_token() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(failed("make a token"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// A WebSocket server for clients that present its token. Dropping it ends their sessions.
///
/// Its traffic is not encrypted, so beyond loopback it belongs on a trusted network or in a tunnel.
pub struct Server {
    address: SocketAddr,
    token: String,
    /// Dropping this stops the server.
    _running: oneshot::Sender<()>,
    thread: JoinHandle<Result<()>>,
}

impl Server {
    /// Serves `Packed<Flex>` on a free loopback port.
    ///
    /// # Errors
    ///
    /// As [`Server::start_on`].
    pub fn start(token: &str) -> Result<Self> {
        Self::start_on::<Packed<Flex>>((Ipv4Addr::LOCALHOST, 0).into(), token, Default::default())
    }

    /// Serves a device of any backend at `address`.
    ///
    /// # Errors
    ///
    /// If the token is empty or the address cannot be bound.
    pub fn start_on<B: BackendIr>(
        address: SocketAddr,
        token: &str,
        device: B::Device,
    ) -> Result<Self> {
        let authorizer = TokenAuthorizer::new(token).map_err(failed("start the server"))?;
        let listener =
            TcpListener::bind(address).map_err(failed(format!("listen on {address}")))?;
        let address = listener.local_addr().map_err(failed("read the server's address"))?;
        let server = BackendServer::<B>::new([device]).with_authorizer(authorizer);
        let serving = server.serve_async(WebSocketTransport::from_listener(listener));

        let (running, stopped) = oneshot::channel();
        let serve = move || {
            let runtime =
                tokio::runtime::Runtime::new().map_err(failed("start the server's threads"))?;
            runtime.block_on(async {
                tokio::select! {
                    served = serving => served.map_err(failed("serve")),
                    _ = stopped => Ok(()),
                }
            })
        };
        let thread = thread::Builder::new().name("burn-quant-server".into()).spawn(serve);
        let thread = thread.map_err(failed("start the server's thread"))?;
        Ok(Self { address, token: token.to_owned(), _running: running, thread })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A device of this process on the server.
    ///
    /// # Errors
    ///
    /// If the server has stopped.
    pub fn device(&self) -> Result<Device> {
        let mut address = self.address;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        connect(&format!("ws://{address}"), &self.token)
    }

    /// Serves until the process ends.
    ///
    /// # Errors
    ///
    /// If the server fails.
    pub fn wait(self) -> Result<()> {
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}

/// A device on the server at a `ws://host:port` address.
///
/// # Errors
///
/// If the server cannot be reached or refuses the token.
pub fn connect(url: &str, token: &str) -> Result<Device> {
    let host = RemoteHost::websocket(url).with_credential(token);
    Device::remote_options(&host).init().map_err(failed(format!("connect to {url}")))
}
