use super::*;

fn light(device: &Device, format: Format) -> Net {
    let mut net = Net::new(device);
    net.quantize(format).unwrap();
    net.set_compute(Compute::Exact);
    net.train_scales().unwrap();
    net
}

#[test]
fn only_scales_and_biases_learn_and_finishing_keeps_the_result() {
    let names = ["q4_1", "q4_k", "int3:group=32:bias", "nf4:block=16:zero", "rotated8", "trellis2"];
    for (name, device) in names.into_iter().zip(devices().iter().cycle()) {
        let net = light(device, format(name));
        let mut packed = net.clone();
        packed.finish_training().unwrap();
        assert_eq!(values(net.run()), values(packed.run()), "{name}");
        assert!(
            net.parameters()
                .iter()
                .all(|(path, ..)| path.ends_with("bias") || path.ends_with("_gains"))
        );
        let mut net = net.trained(10);
        assert!(number(net.loss()) < 0.9 * number(packed.loss()), "{name}");
        let output = values(net.run());
        net.quantize(format(name)).unwrap();
        assert_eq!(values(net.run()), output, "{name}");
        let [old, new] = [&packed, &net].map(|net| net.own.float_weight());
        assert!((1e-7..3e-3).contains(&relative_error(new, old)), "{name}");
    }
}

/// A small step down the gradient lowers the loss by what the gradient says, so new scales and gradients agree.
#[test]
fn the_gradient_of_each_gain_predicts_what_it_does() {
    struct Nudge<'a>(&'a str, &'a [f32], Vec<String>);

    impl burn::module::ModuleMapper for Nudge<'_> {
        fn enter_module(&mut self, name: &str, _: &str) {
            self.2.push(name.to_owned());
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.2.pop();
        }

        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let step = |own: Tensor<D>| {
                Tensor::from_data(TensorData::new(self.1.to_vec(), own.dims()), &own.device())
            };
            if self.2.join(".") == self.0 { param.map(step) } else { param }
        }
    }

    for (name, device) in ["q4_1", "trellis3"]
        .into_iter()
        .flat_map(|name| [0, 2].map(|at| (name, devices()[at].clone())))
    {
        let net = light(&device, format(name));
        for (path, _, gradient) in
            net.parameters().into_iter().filter(|(path, ..)| path.ends_with("_gains"))
        {
            let [up, down] = [0.05, -0.05].map(|size| {
                let step = Vec::from_iter(gradient.iter().map(|own| size * own.signum()));
                number(net.clone().map(&mut Nudge(&path, &step, Vec::new())).loss())
            });
            let expected = 0.1 * gradient.iter().map(|own| own.abs()).sum::<f32>();
            assert_close(&[up - down], &[expected], 0.01, &format!("{name}, {path}"));
        }
    }
}

#[test]
fn a_run_is_resumed_and_its_gains_are_never_dropped() {
    for device in devices() {
        assert_resumes(|| light(&device, Format::TRELLIS3));
        let mut store = BurnpackStore::from_bytes(None);
        light(&device, Format::Q4_0).save_quantized(&mut store).unwrap();
        assert_refused(
            Net::new(&device).load_quantized(&mut store),
            &["scale_gains", "train_scales"],
        );
    }
}

#[test]
fn tied_weights_stay_one_and_a_float_model_is_refused() {
    let mut net = Net::new(&device());
    assert_refused(net.train_scales(), &["quantize"]);
    net.quantize(Format::Q4_0).unwrap();
    let head = QLinear::from_packed(net.own_table.packed().unwrap().clone(), None).unwrap();
    assert_eq!((net, head).train_scales().unwrap(), ["0.own"]);
}

#[test]
fn training_ends_with_its_values_after_burn_has_moved_the_model_off_the_device() {
    let mut floats = Net::new(&devices()[0]);
    floats.quantize_trainable(Format::Q4_0).unwrap();
    floats.set_compute(Compute::Exact);
    for net in [light(&devices()[0], Format::Q4_0), floats] {
        let net = net.trained(10).valid();
        let mut moved = net.clone().fork(&Device::flex());
        moved.finish_training().unwrap();
        assert_close(&values(moved.run()), &values(net.run()), 1e-6, "the output");
        assert!(moved.train().parameters().iter().all(|(path, ..)| !path.ends_with("_gains")));
    }
}
