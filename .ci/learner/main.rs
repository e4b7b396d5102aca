//! Trains a small model for a format with Burn's `Learner`, and resumes it from a checkpoint.

use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::train::metric::LossMetric;
use burn::train::{
    InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_quant::{Format, QLinear, QLinearConfig, QuantizeModule};

#[derive(Module, Debug)]
struct Model {
    stock: nn::Linear,
    own: QLinear,
}

struct Waves;

impl Batcher<usize, Tensor<2>> for Waves {
    fn batch(&self, rows: Vec<usize>, device: &Device) -> Tensor<2> {
        let wave = |&row: &usize| (0..32).map(move |col| ((row + 1) as f32 * col as f32).sin());
        let values = rows.iter().flat_map(wave).collect();
        Tensor::from_data(TensorData::new(values, [rows.len(), 32]), device)
    }
}

impl InferenceStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, input: Tensor<2>) -> RegressionOutput {
        let output = self.own.forward(self.stock.forward(input.clone()).tanh());
        RegressionOutput::new((output.clone() - input.clone()).square().mean(), output, input)
    }
}

impl TrainStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, input: Tensor<2>) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, input);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

fn trainable(format: Format) -> Model {
    let device = burn_quant::device().autodiff();
    let stock = nn::LinearConfig::new(32, 32).init(&device);
    let mut model = Model { stock, own: QLinearConfig::new(32, 32).init(&device) };
    model.quantize_trainable(format).unwrap();
    model
}

fn loss(model: &Model) -> f32 {
    let input = Waves.batch((0..16).collect(), &burn_quant::device());
    InferenceStep::step(&model.valid(), input).loss.into_scalar()
}

fn train(model: Model, folder: &str, resumed_from: Option<usize>) -> Model {
    let rows =
        || DataLoaderBuilder::new(Waves).batch_size(4).build(InMemDataset::new((0..16).collect()));
    let training = SupervisedTraining::new(folder, rows(), rows())
        .num_epochs(8)
        .with_default_checkpointers()
        .with_checkpointing_strategy(burn::train::checkpoint::KeepLastNCheckpoints::new(8))
        .metric_valid_numeric(LossMetric::new())
        .with_application_logger(None);
    let training = resumed_from.into_iter().fold(training, SupervisedTraining::checkpoint);
    let result = training.launch(Learner::new(model, AdamConfig::new().init(), 0.02));
    assert!(result.error.is_none(), "{:?}", result.error);
    result.model
}

fn main() {
    for (format, folder) in [(Format::Q4_0, "blocks"), (Format::TRELLIS4, "trellis")] {
        let start = trainable(format);
        let (before, mut model) = (loss(&start), train(start, folder, None));
        let (after, resumed) = (loss(&model), loss(&train(trainable(format), folder, Some(5))));
        println!("loss in {format}: {before} at the start, {after} trained, {resumed} resumed");
        assert!(after < before / 4.0 && resumed == after);
        model.quantize(format).unwrap();
        assert!(loss(&model) == after && model.own.format() == Some(format));
    }
}
