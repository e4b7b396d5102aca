//! What both ends of a connection share.

use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use iroh::endpoint::{Builder, PortmapperConfig, QuicTransportConfig, presets};
use iroh::{Endpoint, RelayMode};
use tokio::runtime::Runtime;

use super::failed;
use crate::Result;

/// A peer that has been silent for so long is gone. One that is only busy still answers.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// What a URL starts with. The server's public key follows, then `@`, then its host and port.
pub const SCHEME: &str = "iroh://";

static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(Runtime::new);

/// Waits for a task on this module's threads, so that the caller may be in a runtime of its own.
pub fn run<T: Send + 'static>(task: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let runtime = RUNTIME.as_ref().map_err(failed("start the network's threads"))?;
    runtime.spawn(async move { drop(sender.send(task.await)) });
    receiver.recv().map_err(failed("finish a task of the network's"))?
}

/// An endpoint that speaks only to its peers: it uses no relay and no lookup, and asks no router to open a port.
pub fn endpoint() -> Builder {
    let transport = QuicTransportConfig::builder()
        .max_idle_timeout(Some(PATIENCE.try_into().expect("QUIC can wait so long")))
        .keep_alive_interval(PATIENCE / 10)
        // Burn turns it off too, since some drivers drop such batches.
        .enable_segmentation_offload(false);
    Endpoint::builder(presets::Minimal)
        .relay_mode(RelayMode::Disabled)
        .portmapper_config(PortmapperConfig::Disabled)
        .transport_config(transport.build())
}
