//! Names the instruction sets that the tests run on this processor, and those that they skip.

use burn_quant_kernels::cpu::AnyIsa;

const ALL: [&str; 9] =
    ["amx", "avx512-vnni", "avx-vnni", "avx512", "avx2", "i8mm", "neon", "simd128", "portable"];

fn main() {
    let ran = Vec::from_iter(AnyIsa::available().into_iter().map(AnyIsa::name));
    assert!(ran.iter().all(|name| ALL.contains(name)), "one of {ran:?} is not listed here");
    let skipped = Vec::from_iter(ALL.into_iter().filter(|name| !ran.contains(name)));
    println!("instruction sets that ran: {}", ran.join(", "));
    println!("skipped, since this processor lacks them: {}", skipped.join(", "));
}
