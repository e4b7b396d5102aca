//! Runs models on another process's device, through burn-remote.
//!
//! A [`Server`] offers a device, and [`connect`] opens it. Give the result to
//! [`device_on`](crate::device_on) to run a whole model there, or to
//! [`device_across`](crate::device_across) to have it hold a share of each weight. Traffic is
//! encrypted, and goes straight to the server.
//!
//! ```
//! use burn::prelude::*;
//! use burn_quant::remote::{Server, connect, random_token};
//! use burn_quant::{Format, QuantizeModule};
//!
//! let token = random_token()?;
//! let server = Server::start(&token)?;
//! let device = burn_quant::device_on(&connect(&server.url(), &token)?)?;
//! let mut layer = nn::LinearConfig::new(256, 32).init(&device);
//! layer.quantize(Format::Q4_K)?;
//! assert_eq!(layer.forward(Tensor::<2>::ones([1, 256], &device)).into_data().num_elements(), 32);
//! # Ok::<(), burn_quant::Error>(())
//! ```

pub(crate) mod answer;
mod client;
mod network;
mod room;
mod server;

use std::fmt::Display;

pub use self::client::connect;
pub use self::server::Server;
use crate::{Error, Result};

fn failed<E: Display>(task: impl Display) -> impl FnOnce(E) -> Error {
    move |cause| Error::Remote(format!("cannot {task}: {cause:#}"))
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
