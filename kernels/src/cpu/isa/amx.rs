//! AMX, the matrix unit of Sapphire Rapids and later, under Linux.
//!
//! Stable Rust has no intrinsics for it. The compiler never uses its registers, so they keep their
//! values from one piece of assembly to the next.

use core::arch::asm;
use core::arch::x86_64::__cpuid_count;
use core::marker::PhantomData;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};

use super::STACK;
use super::avx512::Avx512;
use crate::format::{LANES, Line, STEP};

/// A token for a processor that has the unit, and a process that may use it.
#[derive(Clone, Copy, Debug)]
pub struct Amx(pub Avx512);

/// A line of 32-bit sums for each row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Sums(pub [Line; STACK]);

/// The unit, set up on this thread for the inputs of a step.
pub struct Unit {
    thread: PhantomData<*const ()>,
}

/// What `ldtilecfg` reads.
#[repr(C, align(64))]
struct Shapes {
    palette: [u8; 16],
    bytes: [u16; 16],
    rows: [u8; 16],
}

impl Amx {
    pub fn is_present() -> bool {
        const TILES_AND_INT8: u32 = 0b11 << 24;
        cfg!(target_os = "linux") && __cpuid_count(7, 0).edx & TILES_AND_INT8 == TILES_AND_INT8
    }

    /// Asks Linux for the unit, once. That makes the process's signal frames 8 KiB larger.
    pub fn request(isa: Avx512) -> Option<Self> {
        static GRANTED: LazyLock<bool> = LazyLock::new(|| {
            const ARCH_PRCTL: isize = 158;
            let [request_permission, tile_data, mut status] = [0x1023, 18, ARCH_PRCTL];
            if Amx::is_present() {
                // SAFETY: this is Linux, where that call touches no memory.
                unsafe {
                    asm!("syscall", inout("rax") status, in("rdi") request_permission, in("rsi") tile_data,
                        out("rcx") _, out("r11") _, options(nostack));
                }
            }
            status == 0
        });
        GRANTED.then_some(Self(isa))
    }

    /// # Safety
    /// No other `Unit` may be made on this thread while this one is in use.
    #[inline(always)]
    pub unsafe fn unit(self) -> Unit {
        let mut shapes = Shapes { palette: [0; 16], bytes: [0; 16], rows: [0; 16] };
        shapes.palette[0] = 1;
        // The registers hold the sums, the inputs and the levels.
        shapes.bytes[..3].copy_from_slice(&[4 * LANES, STEP, 4 * LANES].map(|n| n as u16));
        shapes.rows[..3].copy_from_slice(&[STACK, STACK, STEP / 4].map(|n| n as u8));
        // SAFETY: the token proves that the unit may be used, and these shapes are valid.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &shapes, options(nostack, readonly)) };
        Unit { thread: PhantomData }
    }
}

impl Unit {
    /// Starts on the sums of a step. The inputs are signed, and the levels as `unsigned` says.
    #[inline(always)]
    pub fn start(
        &mut self,
        inputs: &[[u8; STEP]; STACK],
        levels: &[Line; STEP / 4],
        unsigned: bool,
    ) {
        // SAFETY: the unit is set up, with the shapes of these two arrays.
        unsafe {
            asm!("tilezero tmm0", "tileloadd tmm1, [{} + {}]", "tileloadd tmm2, [{} + {}]",
                in(reg) inputs, in(reg) STEP, in(reg) levels, in(reg) size_of::<Line>(),
                options(nostack, readonly, preserves_flags));
            match unsigned {
                true => asm!("tdpbsud tmm0, tmm1, tmm2", options(nostack, nomem, preserves_flags)),
                false => asm!("tdpbssd tmm0, tmm1, tmm2", options(nostack, nomem, preserves_flags)),
            }
        }
    }

    /// Writes the sums that were started last.
    #[inline(always)]
    pub fn finish(&mut self, out: &mut Sums) {
        // SAFETY: the unit is set up, with sums of exactly that shape.
        unsafe {
            asm!("tilestored [{} + {}], tmm0", in(reg) out, in(reg) size_of::<Line>(),
                options(nostack, preserves_flags));
        }
    }
}

impl Drop for Unit {
    /// Spares the system from saving the registers.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the token that made this proves that the processor has the instruction.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}
