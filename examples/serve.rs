//! Serves `Packed<Flex>` to Burn models in other processes.

use std::net::SocketAddr;
use std::process::ExitCode;

use burn::backend::Flex;
use burn_quant::Packed;
use burn_quant::remote::{Server, random_token};
use clap::Parser;

/// Serves Packed<Flex> to clients that present the token in BURN_QUANT_TOKEN.
///
/// Without that variable, it makes a token and prints it.
#[derive(Parser)]
struct Args {
    /// The traffic is not encrypted, so leave loopback only on a network that you trust.
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
}

fn serve(args: Args) -> anyhow::Result<()> {
    let given = std::env::var("BURN_QUANT_TOKEN").ok();
    let token = given.clone().map_or_else(random_token, Ok)?;
    let server = Server::start_on::<Packed<Flex>>(args.listen, &token, Default::default())?;
    let shown = if given.is_some() { String::new() } else { format!(" token={token}") };
    println!("url=ws://{}{shown}", server.address());
    Ok(server.wait()?)
}

fn main() -> ExitCode {
    burn_quant_cli::exit::run(serve)
}
