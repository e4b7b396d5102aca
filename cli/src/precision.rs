//! The options that choose a policy.

use std::path::PathBuf;

use anyhow::Result;
use burn_quant::{Mode, Policy, Protection};

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Precision {
    /// The format of the weights, or `none` for float. Embeddings and heads keep eight bits.
    ///
    /// From the largest to the smallest, the usual ones are Q8_0, Q6_K, Q5_K, Q4_K, IQ4_XS, Q3_K and
    /// Q2_K. trellis6 to trellis2 lose less for their size, and rotated8 is the fastest for
    /// convolutions and encoders. Only Burn runs those. There are also NF4, groups such as int4:group=128, and the modes auto, int8, fp8,
    /// fp8_dynamic and nvfp4. A name that is not known is answered with the whole list.
    #[arg(long)]
    format: Option<String>,
    /// Picks each layer's format, for at most this many bits a weight on average.
    #[arg(long)]
    bits: Option<f64>,
    /// A TOML or JSON file that gives each layer its format.
    #[arg(long)]
    policy: Option<PathBuf>,
}

impl Precision {
    pub fn policy(&self) -> Result<Option<Policy>> {
        Ok(match (&self.format, self.bits, &self.policy) {
            (Some(name), ..) => Some(with_eight_bit_tables(name.parse()?)),
            (_, Some(bits), _) => Some(Policy::with_budget(bits)),
            (.., path) => path.as_ref().map(Policy::from_file).transpose()?,
        })
    }
}

/// Small models lose most from a coarse embedding, which is often their head too.
pub fn with_eight_bit_tables(mode: Mode) -> Policy {
    let mut policy = Policy::new(mode);
    (policy.embeddings, policy.heads) = (Some(Protection::EightBits), Some(Protection::EightBits));
    policy
}
