//! The record of what a load read and made.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::checkpoint::file::{Stored, hex};
use crate::checkpoint::plan::{LeftOut, Output, Plan};
use crate::{Error, Result};

const VERSION: u32 = 1;

/// A record of a load as canonical JSON: keys in order, no spaces, no paths and no times.
///
/// The same load gives the same receipt. `docs/stored.md` has its format.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    json: String,
    digests: BTreeMap<String, String>,
}

// Fields stand in alphabetical order, which is the order that they are written in.
#[derive(Serialize)]
struct Written<'a> {
    left_out: &'a [LeftOut],
    missing: &'a [String],
    sources: Vec<WrittenSource<'a>>,
    ties: &'a [(String, String)],
    unused: &'a [String],
    version: u32,
}

#[derive(Serialize)]
struct WrittenSource<'a> {
    format: &'a Stored,
    name: &'a str,
    outputs: Vec<WrittenOutput<'a>>,
    sha256: &'a str,
    shape: &'a [usize],
}

#[derive(Serialize)]
struct WrittenOutput<'a> {
    bytes: usize,
    device: String,
    format: &'a Stored,
    name: &'a str,
    shape: &'a [usize],
    transforms: Vec<String>,
}

impl<'a> From<&'a Output> for WrittenOutput<'a> {
    fn from(output: &'a Output) -> Self {
        Self {
            bytes: output.bytes,
            device: format!("{:?}", output.device),
            format: &output.stored,
            name: &output.name,
            shape: &output.shape,
            transforms: output.transforms.iter().map(ToString::to_string).collect(),
        }
    }
}

impl Receipt {
    pub(crate) fn new(plan: &Plan, digests: &[String]) -> Self {
        let sources = plan.sources.iter().zip(digests).map(|(source, sha256)| WrittenSource {
            format: &source.entry.stored,
            name: &source.entry.name,
            outputs: source.outputs.iter().map(Into::into).collect(),
            sha256,
            shape: &source.entry.shape,
        });
        let written = Written {
            left_out: &plan.left_out,
            missing: &plan.missing,
            sources: sources.collect(),
            ties: &plan.ties,
            unused: &plan.unused,
            version: VERSION,
        };
        let digests = written
            .sources
            .iter()
            .map(|source| (source.name.to_owned(), source.sha256.to_owned()))
            .collect();
        Self { json: serde_json::to_string(&written).expect("a receipt is valid JSON"), digests }
    }

    /// Reads what [`Receipt::json`] gave.
    ///
    /// # Errors
    ///
    /// If it is no receipt, or one of a later version.
    pub fn from_json(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            version: u32,
        }
        #[derive(Deserialize)]
        struct Read {
            sources: Vec<ReadSource>,
        }
        #[derive(Deserialize)]
        struct ReadSource {
            name: String,
            sha256: String,
        }

        let json = json.trim_start_matches('\u{feff}').trim();
        let damaged = |error| Error::InvalidData(format!("the receipt is damaged: {error}"));
        let Version { version } = serde_json::from_slice(json.as_bytes()).map_err(damaged)?;
        if version != VERSION {
            return Err(Error::InvalidData(format!(
                "the receipt has version {version}, and this release reads {VERSION}"
            )));
        }
        let Read { sources } = serde_json::from_slice(json.as_bytes()).map_err(damaged)?;
        Ok(Self {
            json: json.to_owned(),
            digests: sources.into_iter().map(|source| (source.name, source.sha256)).collect(),
        })
    }

    /// The receipt itself.
    pub fn json(&self) -> &str {
        &self.json
    }

    /// The SHA-256 digest of [`Receipt::json`], in hexadecimal.
    pub fn digest(&self) -> String {
        hex(Sha256::new_with_prefix(&self.json))
    }

    /// The digest of each tensor that was read, for [`Loader::verify`](crate::checkpoint::Loader::verify).
    pub fn source_digests(&self) -> BTreeMap<String, String> {
        self.digests.clone()
    }
}
