//! Threads that share a device.

use rayon::prelude::*;

use super::*;
use crate::support::values;

#[test]
fn threads_share_a_model() {
    let model =
        packed(nn::LinearConfig::new(1024, 1024).init(&device()), Format::Q8_0, Compute::Int8);
    let run = || values(model.forward(on(&device(), [2, 1024], 1)));
    let expected = run();
    std::thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| assert_eq!(run(), expected))))
    });
}

#[test]
fn a_plain_thread_and_the_global_pool_both_finish() {
    let (device, (done, finished)) = (private_device(), std::sync::mpsc::channel());
    let ones = Tensor::<2>::ones([200, 200], &device);
    let job = move |_| ones.clone().matmul(ones.clone()).sum_dim(1).max().into_scalar::<f32>();
    let (own, also_done) = (job.clone(), done.clone());
    std::thread::spawn(move || also_done.send(Vec::from_iter((0..16).map(own))));
    std::thread::spawn(move || done.send((0..16).into_par_iter().map(job).collect()));
    for _ in 0..2 {
        assert_eq!(
            finished.recv_timeout(std::time::Duration::from_secs(300)).unwrap(),
            [40_000.0; 16]
        );
    }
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
