//! Says what is in a picture, with a network that is written only from Burn's own layers.

mod layers;
mod mobilenet;
mod picture;
mod resnet;

use std::io::{Write, stdout};
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn_quant::checkpoint::Loader;
use burn_quant::{Format, Policy};
use burn_quant_cli::files::{ModelFiles, read_json};
use burn_quant_cli::precision::{Precision, with_eight_bit_tables};
use burn_quant_cli::{exit, timing};
use clap::Parser;

use crate::mobilenet::MobileNet;
use crate::picture::Preparation;
use crate::resnet::ResNet;

/// timm's files do not name ImageNet's classes, and this model's do.
const IMAGENET_NAMES: &str = "microsoft/resnet-50";
const IMAGENET_CLASSES: usize = 1000;
const SHOWN: usize = 3;

/// Prints the likeliest classes of each picture. The default format is rotated8.
#[derive(Parser)]
struct Command {
    /// A Hugging Face model id or a folder: timm's resnet18, resnet34, resnet50 or mobilenetv2_100.
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    #[command(flatten)]
    precision: Precision,
    /// All cores by default.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    /// Times the network on the `input` in this file, and compares the result with its `output`.
    #[arg(long, conflicts_with = "images")]
    bench: Option<PathBuf>,
    /// JPEG or PNG files.
    #[arg(value_name = "IMAGE", required_unless_present = "bench")]
    images: Vec<PathBuf>,
}

#[derive(serde::Deserialize)]
struct Config {
    architecture: String,
    num_classes: NonZero<usize>,
    label_names: Option<Vec<String>>,
    pretrained_cfg: Preparation,
}

type Network = Box<dyn Fn(Tensor<4>) -> Tensor<2>>;

/// Each weight is packed as it is read.
fn network(
    files: &ModelFiles,
    config: &Config,
    policy: Option<Policy>,
    device: &Device,
) -> Result<Network> {
    let loader = Loader::new().skip("num_batches_tracked$", "it only counts training steps");
    let classes = config.num_classes.get();
    let (depths, expansion) = match config.architecture.as_str() {
        "resnet18" => ([2; 4], 1),
        "resnet34" => ([3, 4, 6, 3], 1),
        "resnet50" => ([3, 4, 6, 3], 4),
        "mobilenetv2_100" => {
            // timm numbers the first block's layers from one, though it lacks the others' first two.
            let renames = [("conv_pw", "conv_pwl"), ("bn2", "bn3"), ("bn1", "bn2")];
            let loader = renames.into_iter().fold(loader, |loader, (from, to)| {
                loader.rename(format!(r"^blocks\.0\.0\.{from}\."), format!("blocks.0.0.{to}."))
            });
            let model = files.load(loader, policy, MobileNet::new(classes, device))?;
            return Ok(Box::new(move |images| model.forward(images)));
        }
        other => bail!("config.json has the architecture {other}, which this example lacks"),
    };
    let loader = (0..4).fold(loader, |loader, stage| {
        loader.rename(format!(r"^layer{}\.", stage + 1), format!("stages.{stage}."))
    });
    let model = files.load(loader, policy, ResNet::new(depths, expansion, classes, device))?;
    Ok(Box::new(move |images| model.forward(images)))
}

fn names(config: &Config) -> Result<Vec<String>> {
    Ok(match &config.label_names {
        Some(names) => names.clone(),
        None if config.num_classes.get() == IMAGENET_CLASSES => {
            let known = ModelFiles::find(IMAGENET_NAMES)?.optional_json("config.json")?;
            let name =
                |class: usize| known["id2label"][class.to_string()].as_str().map(str::to_owned);
            (0..IMAGENET_CLASSES).map_while(name).collect()
        }
        None => Vec::new(),
    })
}

impl Command {
    fn run(self) -> Result<()> {
        let policy = self.precision.policy()?;
        burn_quant_cli::use_threads(self.threads)?;
        let (files, device) = (ModelFiles::find(&self.model)?, burn_quant::device());
        let config: Config = read_json(&files.required("config.json")?)?;
        let usual =
            (!files.is_used_as_stored()?).then(|| with_eight_bit_tables(Format::Rotated8.into()));
        let network = network(&files, &config, policy.or(usual), &device)?;
        if let Some(path) = &self.bench {
            return timing::print_figures(path, &device, network);
        }

        let names = names(&config).unwrap_or_else(|cause| {
            exit::note(format!("the classes have no names: {cause:#}"));
            Vec::new()
        });
        for path in &self.images {
            let image = Tensor::from_data(config.pretrained_cfg.read(path)?, &device);
            let mut chances =
                Vec::from_iter(softmax(network(image), 1).into_data().iter::<f32>().enumerate());
            ensure!(
                chances.iter().all(|(_, chance)| chance.is_finite()),
                "the model's output is not finite"
            );
            chances.sort_by(|a, b| b.1.total_cmp(&a.1));
            writeln!(stdout(), "{}", path.display())?;
            for (class, chance) in chances.into_iter().take(SHOWN) {
                let name = names.get(class).map_or("", String::as_str);
                writeln!(stdout(), "{:6.1}%  {class:4}  {name}", 100.0 * chance)?;
            }
        }
        Ok(())
    }
}

fn main() -> ExitCode {
    exit::run(Command::run)
}
