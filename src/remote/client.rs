//! Opens a server's device.

use std::net::{SocketAddr, ToSocketAddrs};

use burn::backend::DispatchDevice;
use burn::remote::RemoteHost;
use burn::tensor::Device;
use burn_remote::IrohHost;
use iroh::{Endpoint, EndpointId};
use tokio::sync::OnceCell;

use super::failed;
use super::network::{PATIENCE, SCHEME, endpoint, run};
use crate::ops::remote::greet;
use crate::{Error, Result};

/// It accepts no connections.
static ENDPOINT: OnceCell<Endpoint> = OnceCell::const_new();

/// The device of the server at `url`, which [`Server::url`](super::Server::url) gives and `burn-quant serve` prints.
///
/// The URL holds the server's public key, so no other can stand in for it or learn the token.
///
/// # Errors
///
/// If the server does not answer within ten seconds, refuses the token, or is of another release.
pub fn connect(url: &str, token: &str) -> Result<Device> {
    let task = format!("connect to {url}");
    let parts = url.strip_prefix(SCHEME).and_then(|rest| rest.split_once('@'));
    let form = format!("a server's URL has the form {SCHEME}KEY@HOST:PORT");
    let (key, host) = parts.ok_or(form).map_err(failed(&task))?;
    let key: EndpointId = key.parse().map_err(failed(&task))?;
    let addresses = host.to_socket_addrs().map_err(failed(&task))?.collect();
    open(key, addresses, token, host).map_err(failed(task))
}

pub fn open(
    key: EndpointId,
    addresses: Vec<SocketAddr>,
    token: &str,
    host: &str,
) -> Result<Device> {
    let token = token.to_owned();
    let device = run(async move {
        let own = ENDPOINT.get_or_try_init(|| endpoint().bind()).await;
        let server =
            IrohHost::new(key).with_endpoint(own.map_err(failed("open a socket"))?.clone());
        let server = addresses.into_iter().fold(server, IrohHost::with_address);
        let opening =
            Device::remote_options(&RemoteHost::iroh(server).with_credential(token)).init_async();
        match tokio::time::timeout(PATIENCE, opening).await {
            Ok(opened) => opened.map_err(|cause| Error::Remote(cause.to_string())),
            Err(_) => Err(Error::Remote("no server with that key answers there".to_owned())),
        }
    })?;
    let DispatchDevice::Remote(server) = device.as_dispatch() else {
        unreachable!("the device is a server's")
    };
    greet(server, || format!("the server at {host}")).map(|()| device)
}
