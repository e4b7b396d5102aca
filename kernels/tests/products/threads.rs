use std::panic::{catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rayon::ThreadPoolBuilder;

use super::oracle::{Matrix, activations};
use super::{INT8, for_each_format, kernels};
use burn_quant_kernels::Format;
use burn_quant_kernels::cpu::{
    AnyIsa,
    threads::{Patch, for_each_patch},
};

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let pools =
        [1, 2, 7].map(|threads| ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for_each_format(20, |format, rng| {
        let weight = Matrix::random(format, 1000, 900, rng);
        for (&product, rows) in
            kernels(&weight).iter().flat_map(|product| [(product, 1), (product, 11)])
        {
            let input = activations(rows, product.lengths([1000, 900]).0, rng);
            let [one, two, seven] = pools
                .each_ref()
                .map(|pool| pool.install(|| weight.multiply(AnyIsa::selected(), product, &input)));
            assert!(one == two && one == seven, "{format}, {product:?}, {rows} rows");
        }
    });
}

#[test]
fn callers_on_several_threads_get_what_they_get_alone() {
    let rng = &mut Rng::with_seed(21);
    let weight = Matrix::random(Format::Q4_K, 512, 512, rng);
    let multiply = |input: &[f32]| weight.multiply(AnyIsa::selected(), INT8, input);
    let inputs: Vec<_> =
        (0..6).map(|_| activations(1, 512, rng)).map(|input| (multiply(&input), input)).collect();
    thread::scope(|scope| {
        for (alone, input) in &inputs {
            scope.spawn(move || (0..300).for_each(|_| assert_eq!(&multiply(input), alone)));
        }
    });
}

#[test]
fn every_cell_is_in_one_patch_even_after_a_panic() {
    let failed = catch_unwind(|| {
        for_each_patch(
            &mut [0; 64],
            8,
            [1, 1],
            4,
            || (),
            |(), patch| assert_ne!(patch.rows().start, 7),
        );
    });
    assert!(failed.is_err());

    let mut visits = [0; 23 * 17];
    for_each_patch(
        &mut visits,
        17,
        [4, 5],
        4,
        || (),
        |(), mut patch| {
            patch
                .rows()
                .for_each(|row| patch.row_mut(row).iter_mut().for_each(|count| *count += 1));
        },
    );
    assert_eq!(visits, [1; 23 * 17]);
}

/// Tries a job of two patches until two threads are in them at once, and then calls `then` on both
/// with whether it is the helper. Other tests may have the helpers for a while.
fn with_a_helper(then: impl Fn(bool) + Sync) {
    let (caller, present, start) = (thread::current().id(), AtomicUsize::new(0), Instant::now());
    let meet = |(): &mut (), _: Patch<'_, u8>| {
        let since = Instant::now();
        present.fetch_add(1, SeqCst);
        while present.load(SeqCst) == 1 && since.elapsed() < Duration::from_millis(20) {
            thread::yield_now();
        }
        if present.compare_exchange(1, 0, SeqCst, SeqCst).is_err() {
            then(thread::current().id() != caller);
        }
    };
    while present.load(SeqCst) < 2 {
        assert!(start.elapsed() < Duration::from_secs(300), "no helper ever came");
        for_each_patch(&mut [0; 2], 1, [1, 1], 2, || (), meet);
    }
}

#[test]
fn helpers_join_a_job_even_after_they_have_slept() {
    for _ in 0..3 {
        with_a_helper(|_| {});
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_panic_reaches_the_caller_only_once_the_helper_has_finished() {
    for helper_panics in [false, true] {
        let finished = AtomicBool::new(false);
        let work = |is_helper| {
            if is_helper {
                thread::sleep(Duration::from_millis(30));
                finished.store(true, SeqCst);
            }
            if is_helper == helper_panics {
                resume_unwind(Box::new("expected"));
            }
        };
        let payload = catch_unwind(|| with_a_helper(work)).unwrap_err();
        assert_eq!((payload.downcast_ref(), finished.load(SeqCst)), (Some(&"expected"), true));
    }
}
