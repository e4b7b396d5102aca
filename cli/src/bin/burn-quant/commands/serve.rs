//! Offers a device to other processes.

use std::net::SocketAddr;
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use burn_quant_cli::device::DeviceName;

#[derive(clap::Args)]
#[command(
    after_help = "The token is in BURN_QUANT_TOKEN. Without that variable, the server makes one and prints it."
)]
pub struct Serve {
    /// The UDP address to listen on. Port 0 takes a free one, and 0.0.0.0 lets other machines in.
    #[arg(long, default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// The device to offer: cpu, wgpu, cuda, or a card such as cuda:1.
    #[arg(long, default_value_t = DeviceName::Cpu)]
    device: DeviceName,
    /// A file that keeps the server's secret key, so that its URL outlasts a restart. It is made if it is not there.
    #[arg(long)]
    key: Option<PathBuf>,
    /// The threads to use. The default is one for each core.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
}

impl Serve {
    #[cfg(feature = "remote")]
    pub fn run(self) -> Result<()> {
        use std::io::Write;

        use burn_quant::remote::{Server, random_token};
        use burn_quant_cli::{device, exit, use_threads};

        // Burn's server tells of each client that it refuses or loses.
        exit::show_log("burn_quant=warn,burn_remote=warn");
        use_threads(self.threads)?;
        let device = burn_quant_cli::open_device!(self.device)?;
        let is_given = std::env::var_os(device::TOKEN).is_some();
        let token = if is_given { device::token()? } else { random_token()? };
        let server = match &self.key {
            Some(key) => Server::start_with_key(self.listen, &token, &device, key)?,
            None => Server::start_on(self.listen, &token, &device)?,
        };
        let shown = if is_given { String::new() } else { format!(" token={token}") };
        writeln!(std::io::stdout(), "url={}{shown}", server.url())?;
        Ok(server.wait()?)
    }

    #[cfg(not(feature = "remote"))]
    pub fn run(self) -> Result<()> {
        anyhow::bail!("serve needs a build with --features remote")
    }
}
