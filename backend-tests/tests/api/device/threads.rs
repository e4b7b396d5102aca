//! Threads that share a device, and threads that each have one.

use rayon::prelude::*;

use super::*;
use crate::support::values;

#[test]
fn threads_with_a_device_each_share_the_packed_weights() {
    let model =
        packed(nn::LinearConfig::new(1024, 1024).init(&device()), Format::Q8_0, Compute::Int8);
    let expected = values(model.forward(on(&device(), [2, 1024], 1)));
    std::thread::scope(|scope| {
        for device in [(); 3].map(|()| private_device()) {
            let (mut model, expected) = (model.clone(), &expected);
            let (peak, _) = allocated(|| model.move_quantized(&device).unwrap());
            assert!(peak < 64 * 1024, "{peak} bytes");
            scope.spawn(move || {
                assert_eq!(values(model.forward(on(&device, [2, 1024], 1))), *expected)
            });
        }
    });
}

/// A worker that waited inside Flex's product would take the next job, and lock the device again.
#[test]
fn rayon_jobs_can_share_a_device() {
    let (device, (done, finished)) = (private_device(), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        let conv = seeded(nn::conv::Conv2dConfig::new([8, 8], [3, 3]).init(&device));
        let (image, ones) = (on(&device, [16, 8, 6, 6], 1), Tensor::<2>::ones([200, 200], &device));
        let job = |_| {
            conv.forward(image.clone());
            ones.clone().matmul(ones.clone()).max_dim(1).max().into_scalar::<f32>()
        };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
        done.send(
            pool.install(|| (0..32).into_par_iter().with_max_len(1).map(job).collect::<Vec<_>>()),
        )
    });
    assert_eq!(finished.recv_timeout(std::time::Duration::from_secs(300)).unwrap(), [200.0; 32]);
}
