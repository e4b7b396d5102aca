//! Hopper's `wgmma` in inline PTX, since CubeCL offers it only under LLVM.
//!
//! An operand of inline PTX cannot be both read and written here, so the sums are registers that
//! only the PTX names. Both operands are swizzled [squares](super::square) in shared memory.
//!
//! No statement claims to touch memory, since CubeCL would then take the weight for written. They keep their
//! order among themselves and the barriers all the same.

use cubecl::gpu_asm;
use cubecl::prelude::*;

use super::square::OCTETS;
use super::twins::Float16;

/// Declares a unit's sums. It must come first in a kernel.
#[cube]
pub fn declare(#[comptime] sums: usize) {
    gpu_asm!(".reg .f32 sum<{}>;", const sums, options(nomem));
}

#[cube]
pub fn clear(#[comptime] sums: usize) {
    let moves = comptime!(String::from_iter((0..sums).map(|at| format!("mov.f32 sum{at}, 0.0;"))));
    gpu_asm!("{}", const moves, options(nomem));
}

/// One of the sums. No product may be running.
#[cube]
pub fn sum(#[comptime] at: usize) -> f32 {
    let value: f32;
    gpu_asm!("mov.f32 {}, sum{};", out(_) value, const at, options(nomem));
    value
}

/// The descriptor of the operand at the start of `shared`. Adding to it moves it by as many octets.
#[cube]
pub fn descriptor<E: CubePrimitive>(shared: &[E]) -> u64 {
    let address: u64;
    gpu_asm!("cvta.to.shared.u64 {}, {};", out(_) address, in(_) shared.as_ptr(), options(pure, nomem));
    // The address, the unused leading offset, the offset between each eight rows, and the swizzle.
    (address & 0x3_ffff) >> 4 | comptime!(1u64 << 16 | (8 * OCTETS as u64) << 32 | 1 << 62)
}

/// Starts the products of a square of weights with as many inputs of `rows` rows, and waits for those before.
#[cube]
pub fn multiply(
    weights: u64,
    activations: u64,
    #[comptime] rows: usize,
    #[comptime] transposed: bool,
    #[comptime] float: Float16,
) {
    gpu_asm!("wgmma.fence.sync.aligned;", options(nomem));
    #[unroll]
    for part in 0..4u64 {
        let name = comptime!(float.dtype().name());
        let sums = comptime!(Vec::from_iter((0..rows / 2).map(|at| format!("sum{at}"))).join(","));
        let a = weights + comptime!(part * if transposed { 16 * OCTETS as u64 } else { 2 });
        let b = activations + comptime!(2 * part);
        let turned = comptime!(u8::from(transposed));
        gpu_asm!(
            "wgmma.mma_async.sync.aligned.m64n{rows}k16.f32.{name}.{name} {{{sums}}}, {a}, {b}, 1, 1, 1, {turned}, 0;",
            a = in(_) a, b = in(_) b, options(nomem),
        );
    }
    gpu_asm!("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;", options(nomem));
}

/// Waits for all products.
#[cube]
pub fn finish() {
    gpu_asm!("wgmma.wait_group.sync.aligned 0;", options(nomem));
}
