use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::optim::AdamWConfig;

use super::*;

fn packed(device: &Device) -> Net {
    let mut net = Net::new(device);
    let report = net.quantize(Format::Q4_0).unwrap();
    assert!(report.layers.iter().all(|layer| layer.kept.is_none()), "{report}");
    net
}

#[track_caller]
fn assert_advises(work: impl FnOnce()) {
    let panic = catch_unwind(AssertUnwindSafe(work)).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains("quantize_trainable"));
}

#[test]
fn an_unfrozen_packed_weight_says_what_to_call() {
    let edits: [fn(Net) -> Net; 5] = [
        |net| Net { table: net.table.unfreeze(), ..net },
        |net| Net { conv: net.conv.unfreeze(), ..net },
        |net| Net { linear: net.linear.set_require_grad(true), ..net },
        |net| Net { own_table: net.own_table.unfreeze(), ..net },
        |net| Net { own: net.own.set_require_grad(true), ..net },
    ];
    for edit in edits {
        let net = edit(packed(&devices()[0]));
        assert_advises(|| drop(net.clone().descended(1)));
        assert_advises(|| drop(net.clone().trained(1)));
        assert_advises(|| drop(AdamWConfig::new().init().step(1e-3, net.clone(), net.gradients())));
        assert_eq!(values(net.valid().run()), values(net.clone().freeze().run()));
        let mut net = net;
        net.quantize_trainable(Format::Q4_0).unwrap();
        net.trained(1);
    }
}

#[test]
fn a_packed_weight_can_be_compared_with_a_trained_one() {
    let (net, trained) = (packed(&devices()[0]), Net::new(&devices()[0]).trained(2));
    assert!(number((net.linear.weight.val() - trained.linear.weight.val()).abs().max()) < 0.1);
}
