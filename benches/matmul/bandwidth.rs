//! How close a product comes to the speed at which its threads can read memory.

use anyhow::Result;

use crate::{COLD_BYTES, median, median_micros};

const ROUNDS: usize = 5;

/// The median over rounds, in which `rate` takes turns with plain reading. It gives bytes a microsecond.
pub fn share(rate: impl Fn() -> f64) -> Result<f64> {
    // On pages as large as the weights get.
    #[cfg(target_os = "linux")]
    let mut bytes = memmap2::MmapMut::map_anon(COLD_BYTES)?;
    #[cfg(target_os = "linux")]
    bytes.advise(memmap2::Advice::HugePage).ok();
    #[cfg(not(target_os = "linux"))]
    let mut bytes = vec![0; COLD_BYTES];
    bytes.fill(1);
    let rates = [1, 2, 4, 8].map(|runs| (read_rate(&bytes, runs), runs));
    let (_, runs) = rates.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).expect("there are four");
    Ok(median((0..ROUNDS).map(|_| rate() / read_rate(&bytes, runs)).collect()))
}

/// Each thread reads through so many runs of its part at once.
fn read_rate(bytes: &[u8], runs: usize) -> f64 {
    let lines = bytes.as_chunks::<64>().0;
    let read = |thread: rayon::BroadcastContext<'_>| {
        let len = lines.len() / thread.num_threads() / runs;
        let (share, mut sum) = (&lines[thread.index() * runs * len..], 0u8);
        for line in 0..len {
            (0..runs).for_each(|run| sum ^= share[run * len + line][0]);
        }
        sum
    };
    bytes.len() as f64 / median_micros(&[()], |()| rayon::broadcast(read))
}
