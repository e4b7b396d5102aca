use burn::module::Param;
use burn_quant::{Prediction, Protection, QEmbedding};

use super::*;

fn stock(weight: Tensor<2>) -> nn::Linear {
    nn::Linear {
        weight: Param::from_tensor(weight.transpose().to_device(&burn_quant::device())),
        bias: None,
    }
}

fn with_gradients<M: Module>(
    module: &M,
    x: &Tensor<2>,
    seed: u64,
    run: impl Fn(&M, Tensor<2>) -> Tensor<2>,
) -> Statistics {
    let mut settings = Calibration::new();
    settings.seed = seed;
    let predict = |module: &M, x| Ok::<_, Error>(Prediction::values(run(module, x)));
    settings.collect_with_gradients(module, x.clone().split(20, 0), predict).unwrap()
}

#[test]
fn a_budget_spends_on_the_layer_that_moves_the_output() {
    fn check<L: Module>(layer: L, x: Tensor<2>, forward: fn(&L, Tensor<2>) -> Tensor<2>) {
        for loud in [0, 1] {
            let mut layers = [layer.clone(), layer.clone(), layer.clone()];
            let statistics = with_gradients(&layers, &x, 0, |layers, x| {
                // The third runs, and nothing depends on it.
                let [a, b, _] = [loud, 1 - loud, 2].map(|index| forward(&layers[index], x.clone()));
                a * 100.0 + b
            });
            let report =
                Policy::with_budget(6.2).with_statistics(statistics).apply(&mut layers).unwrap();
            let (bytes, notes): (Vec<_>, Vec<_>) = report
                .layers
                .iter()
                .map(|layer| (layer.bytes_after, layer.fallbacks.concat()))
                .unzip();
            assert!(bytes[loud] > bytes[1 - loud] && report.warnings.is_empty(), "{report}");
            assert!(notes[loud].is_empty() && notes[2].contains("no gradient"), "{report}");
        }
    }
    let (weight, x) = (noise([48, 256], 1), activations(200, 256, 1));
    check(layer_of(weight.clone()), x.clone(), QLinear::forward);
    check(stock(weight), x.to_device(&burn_quant::device()), nn::Linear::forward);
}

#[test]
fn rows_make_up_for_each_other_where_the_model_only_reads_a_few_directions() {
    fn check<L: Module>(layer: L, device: &Device, forward: fn(&L, Tensor<2>) -> Tensor<2>) {
        let (x, reader) =
            (noise([2000, 64], 1).to_device(device), noise([128, 4], 2).to_device(device));
        let run = |layer: &L, x| forward(layer, x).matmul(reader.clone());
        let blind = Calibration::new().collect(&layer, [x.clone()], |layer, x| ran(run(layer, x)));
        let [without, with] =
            [blind.unwrap(), with_gradients(&layer, &x, 0, run)].map(|statistics| {
                let mut packed = layer.clone();
                Policy::new(Format::Q4_0).with_statistics(statistics).apply(&mut packed).unwrap();
                packed.set_compute(Compute::Exact);
                let unseen = noise([200, 64], 3).to_device(device);
                relative_error(run(&packed, unseen.clone()), run(&layer, unseen))
            });
        assert!(with < 0.5 * without, "{with} and {without}");
    }
    check(layer(64, 128), &device(), QLinear::forward);
    check(stock(noise([128, 64], 7)), &burn_quant::device(), nn::Linear::forward);
}

#[test]
fn the_bytes_depend_on_the_seed_and_not_on_the_threads() {
    let (layer, x) = (layer(320, 900), activations(100, 320, 1));
    let run = |threads, seed| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| {
            let statistics = with_gradients(&layer, &x, seed, |layer, x| {
                layer.forward(x).matmul(noise([900, 4], 2))
            });
            let mut layer = layer.clone();
            Policy::with_budget(5.0).with_statistics(statistics).apply(&mut layer).unwrap();
            layer.packed().unwrap().to_bytes()
        })
    };
    assert!(run(1, 1) == run(5, 1));
    assert!(run(2, 1) != run(2, 2));
}

#[test]
fn calibrating_leaves_dropout_off_and_running_means_alone() {
    #[derive(Module, Debug)]
    struct Net {
        linear: nn::Linear,
        norm: nn::BatchNorm,
        dropout: nn::Dropout,
    }
    let on = burn_quant::device();
    let net = Net {
        linear: stock(noise([8, 32], 1)),
        norm: nn::BatchNormConfig::new(8).init(&on),
        dropout: nn::DropoutConfig::new(0.5).init(),
    };
    let x = noise([20, 32], 2).to_device(&on) + 1.0;
    with_gradients(&net.clone().train(), &x, 0, |net, x| {
        let output = net.dropout.forward(net.norm.forward(net.linear.forward(x)));
        assert!(values(output.clone()).iter().all(|&value| value != 0.0));
        output
    });
    assert_eq!(values(net.norm.running_mean.value()), [0.0; 8]);
}

/// The KL divergence of a model whose head is its table, without statistics and with them.
fn tied_divergences<M: Module>(
    model: M,
    device: &Device,
    run: fn(&M, Tensor<2, Int>) -> Tensor<3>,
) -> [f32; 2] {
    let ids = Tensor::<1, Int>::arange(0..96, device).reshape([1, 96]);
    let statistics =
        Calibration::new().collect_with_gradients(&model, vec![ids.clone(); 20], |model, ids| {
            Ok::<_, Error>(Prediction::logits(run(model, ids)))
        });
    let logs = |model: &M| burn::tensor::activation::log_softmax(run(model, ids.clone()), 2);
    [None, Some(statistics.unwrap())].map(|statistics| {
        let (mut packed, mut policy) = (model.clone(), Policy::new(Format::Q4_0));
        (policy.embeddings, policy.statistics) = (Some(Protection::Off), statistics);
        let report = policy.apply(&mut packed).unwrap();
        assert!(
            report
                .layers
                .iter()
                .all(|layer| layer.fallbacks.is_empty() && layer.error == report.layers[0].error)
        );
        packed.set_compute(Compute::Exact);
        (logs(&model).exp() * (logs(&model) - logs(&packed))).sum().into_scalar()
    })
}

#[test]
fn a_tied_table_is_encoded_for_both_of_its_uses() {
    /// It lets through only a few directions, on the way in and on the way out.
    fn narrow(x: Tensor<3>) -> Tensor<3> {
        let mixing = noise([64, 6], 1).matmul(noise([6, 64], 2)).to_device(&x.device()) * 0.2;
        x.matmul(mixing.unsqueeze())
    }
    let table = |device: &Device| nn::Embedding {
        weight: Param::from_tensor(noise([96, 64], 3).to_device(device)),
    };
    let on = burn_quant::device();
    let all = [
        tied_divergences(QEmbedding::from(table(&device())), &device(), |table, ids| {
            table.project(narrow(table.forward(ids)))
        }),
        tied_divergences(table(&on), &on, |table, ids| {
            narrow(table.forward(ids)).matmul(table.weight.val().transpose().unsqueeze())
        }),
        tied_divergences((stock(noise([96, 64], 3)), table(&on)), &on, |(head, table), ids| {
            head.forward(narrow(table.forward(ids)))
        }),
    ];
    assert!(all.iter().all(|[without, with]| *with < 0.5 * without), "{all:?}");
}
