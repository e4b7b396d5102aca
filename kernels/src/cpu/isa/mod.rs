//! Instruction sets: a few primitives on vectors of sixteen lanes, and no knowledge of formats.

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "x86_64")]
pub mod avx512_vnni;
#[cfg(target_arch = "x86_64")]
pub mod avx_vnni;
#[cfg(target_arch = "aarch64")]
pub mod i8mm;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
#[cfg(target_arch = "wasm32")]
pub mod simd128;

use std::sync::LazyLock;

use crate::format::{LANES, Lanes, Line, block::search::low_byte, lanes};

/// The rows that a matrix unit multiplies at once.
pub const STACK: usize = 16;

/// The most entries that [`Isa::look_up_entries`] takes.
pub const MAX_ENTRIES: usize = 2048;

pub type Entries = [u16; MAX_ENTRIES];

/// A vector whose lanes are cut in two.
pub type Halves = [u16; 2 * LANES];

#[inline(always)]
pub fn sum(mut lanes: Lanes) -> f32 {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] += lanes[half + i];
        }
    }
    lanes[0]
}

/// Not inlined, so that it stays scalar: on most processors a gather instruction is slower.
#[inline(never)]
fn look_up_singly(entries: &Entries, indices: &mut [Halves]) {
    for halves in indices {
        for index in halves {
            *index = entries[usize::from(*index) % MAX_ENTRIES];
        }
    }
}

/// A token whose existence proves that the processor has an instruction set.
///
/// A vector has sixteen 32-bit lanes everywhere, in however many registers that takes. The methods
/// are only fast when inlined into [`Isa::run`].
pub trait Isa: Copy + Send + Sync + 'static {
    /// The vectors that the registers hold, which sizes the kernels' tiles.
    const VECTORS: usize;
    /// The parts that [`Isa::add_products`] takes a vector in: one or two.
    const PARTS: usize = 1;
    /// Whether it has [`Isa::gather`] and [`Isa::gather_pairs`].
    const GATHERS: bool = false;
    /// Whether all formats share its kernels, which then read a description as they run.
    const ONE_COPY: bool = false;

    type Int: Copy;
    type Float: Copy;

    /// Calls `body`, which must be `#[inline(always)]`, with the instruction set enabled.
    fn run<R>(self, body: impl FnOnce() -> R) -> R;

    /// Hints that the line at `address` is about to be read. Any address is allowed.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Prefetches what lies `ahead` bytes beyond each of `bytes`.
    #[inline(always)]
    fn prefetch_all(self, bytes: &[u8], ahead: usize) {
        for line in bytes.chunks(size_of::<Line>()) {
            self.prefetch(line.as_ptr().wrapping_add(ahead));
        }
    }

    fn splat_int(self, value: u32) -> Self::Int;
    fn load_int(self, line: &Line) -> Self::Int;
    /// Sign-extends a byte to each lane.
    fn load_i8(self, bytes: &[u8; LANES]) -> Self::Int;
    /// The four words of each lane's row.
    #[inline(always)]
    fn load_columns(self, rows: [&[u8; 16]; LANES]) -> [Self::Int; 4] {
        let mut columns = [self.splat_int(0); 4];
        for (index, column) in columns.iter_mut().enumerate() {
            *column = self.load_int(&bytemuck::cast(rows.map(|row| row.as_chunks::<4>().0[index])));
        }
        columns
    }
    fn store_int(self, a: Self::Int) -> Line;
    /// It may wrap.
    fn add_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, a: Self::Int, bits: u32) -> Self::Int;
    /// Shifts in copies of the sign bit.
    fn shift_right(self, a: Self::Int, bits: u32) -> Self::Int;
    /// Triples each byte. Gives what is left in it, and what overflows it.
    #[inline(always)]
    fn triple_bytes(self, a: Self::Int) -> [Self::Int; 2] {
        let (low, high) = (self.splat_int(0x00ff_00ff), self.splat_int(0xff00_ff00));
        let (even, odd) = (self.and(a, low), self.and(self.shift_right(a, 8), low));
        let even = self.add_int(even, self.shift_left(even, 1));
        let odd = self.add_int(odd, self.shift_left(odd, 1));
        [
            self.xor(self.and(even, low), self.and(self.shift_left(odd, 8), high)),
            self.xor(self.and(self.shift_right(even, 8), low), self.and(odd, high)),
        ]
    }
    /// Replaces each byte, which is below 16, by its table entry.
    fn look_up(self, table: &[u8; 16], indices: Self::Int) -> Self::Int;

    /// Fills each byte with its top bit.
    #[inline(always)]
    fn byte_signs(self, a: Self::Int) -> Self::Int {
        let tops = self.and(self.shift_right(a, 7), self.splat_int(0x0101_0101));
        self.look_up(&0xff00u128.to_le_bytes(), tops)
    }

    /// Replaces each 16-bit half of a lane by the entry that it names, which is among the first `len`.
    /// That is a power of two from 64 on.
    #[inline(always)]
    fn look_up_entries(self, entries: &Entries, _len: usize, indices: &mut [Halves]) {
        look_up_singly(entries, indices);
    }

    /// The word that one `half` of each lane names. It is fastest with a constant power of two of words.
    #[inline(always)]
    fn gather(self, _words: &[u32], _indices: &Halves, _half: usize) -> Self::Int {
        unreachable!("the set does not gather")
    }
    /// The same for pairs of words: the low ones, and the high ones.
    #[inline(always)]
    fn gather_pairs(self, _pairs: &[u64], _indices: &Halves, _half: usize) -> [Self::Int; 2] {
        unreachable!("the set does not gather")
    }

    /// The table entry that the low four bits of each lane name.
    fn look_up_float(self, table: &Lanes, indices: Self::Int) -> Self::Float;

    /// The floats that have the lanes' bits.
    #[inline(always)]
    fn reinterpret(self, a: Self::Int) -> Self::Float {
        self.load(&bytemuck::cast(self.store_int(a)))
    }
    /// The inverse of [`Isa::reinterpret`].
    #[inline(always)]
    fn bits(self, a: Self::Float) -> Self::Int {
        self.load_int(&bytemuck::cast(self.store(a)))
    }
    fn to_float(self, a: Self::Int) -> Self::Float;
    fn splat(self, value: f32) -> Self::Float;
    fn load(self, values: &Lanes) -> Self::Float;
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Float;
    fn store(self, a: Self::Float) -> Lanes;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn add(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn div(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// NaN if `b` is. `a` is not.
    fn min(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// NaN if `b` is. `a` is not.
    fn max(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `then` where `a < b`, and `otherwise` elsewhere.
    fn if_less(
        self,
        a: Self::Float,
        b: Self::Float,
        then: Self::Float,
        otherwise: Self::Float,
    ) -> Self::Float;
    /// Between two bounds that are in order. A value that is within them or NaN keeps its bits.
    #[inline(always)]
    fn clamp(self, a: Self::Float, low: Self::Float, high: Self::Float) -> Self::Float {
        let a = self.if_less(a, low, low, a);
        self.if_less(high, a, high, a)
    }
    /// `a * b + c`, fused where the processor can.
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;

    /// Adds the products of a part's lanes to `total`, of which only the [sum](Isa::sums) has a meaning.
    /// All parts may meet in one register, which leaves room for more totals.
    #[inline(always)]
    fn add_products(
        self,
        _part: usize,
        a: Self::Float,
        b: Self::Float,
        total: Self::Float,
    ) -> Self::Float {
        self.mul_add(a, b, total)
    }

    /// The sum of each vector's lanes.
    #[inline(always)]
    fn sums(self, vectors: [Self::Float; 4]) -> [f32; 4] {
        let mut sums = [0.0; 4];
        for (out, vector) in sums.iter_mut().zip(vectors) {
            *out = sum(self.store(vector));
        }
        sums
    }

    /// The largest magnitude, or a NaN if there is one.
    #[inline(always)]
    fn peak(self, values: &[f32; 2 * LANES]) -> f32 {
        // Compared as integers, a NaN is the largest.
        let mut peak = 0;
        for value in values {
            peak = peak.max(value.abs().to_bits());
        }
        f32::from_bits(peak)
    }

    /// Each lane gets the one whose index differs from its own in this constant `bit`.
    #[inline(always)]
    fn swapped(self, a: Self::Float, bit: usize) -> Self::Float {
        let a = self.store(a);
        self.load(&lanes!(i => a[i ^ bit]))
    }

    /// The Hadamard transform of the lanes.
    #[inline(always)]
    fn butterflies(self, a: Self::Float) -> Self::Float {
        let mut a = self.store(a);
        for half in [1, 2, 4, 8] {
            a = lanes!(i => if i & half == 0 { a[i] + a[i | half] } else { a[i ^ half] - a[i] });
        }
        self.load(&a)
    }

    /// The nearest f16 to each lane.
    #[inline(always)]
    fn nearest_f16(self, a: Self::Float) -> Self::Float {
        let power = self.reinterpret(self.and(self.bits(a), self.splat_int(0x7f80_0000)));
        let power = self.min(self.splat(65_536.0), self.max(self.splat(1.0 / 16_384.0), power));
        // A sum with this has no bits below an f16's.
        let shifter = self.mul(power, self.splat(12_288.0));
        let near = self.mul_add(shifter, self.splat(-1.0), self.add(a, shifter));
        // What an f16 cannot hold overflows on the way.
        let (up, down) = (f32::from_bits(239 << 23), f32::from_bits(15 << 23));
        self.mul(self.mul(near, self.splat(up)), self.splat(down))
    }

    /// Rounds each value times `factor`, which lies within ±127, with ties to even.
    #[inline(always)]
    fn round_to_bytes(self, values: &[f32; 2 * LANES], factor: f32) -> [i8; 2 * LANES] {
        let mut bytes = [0; 2 * LANES];
        for (byte, value) in bytes.iter_mut().zip(values) {
            *byte = low_byte(value * factor) as i8;
        }
        bytes
    }

    /// For each half of the bytes: the sum of the first two of every four, and that of the others.
    #[inline(always)]
    fn pair_sums(self, bytes: &[i8; 2 * LANES]) -> [[i16; 2]; 2] {
        let mut sums = [[0i16; 2]; 2];
        for (index, &byte) in bytes.iter().enumerate() {
            let sum = &mut sums[index / LANES][index / 2 % 2];
            *sum = sum.wrapping_add(byte.into());
        }
        sums
    }
}

/// A token for integer dot products, on the vectors of an [`Isa`] that several sets may share.
pub trait Dots: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    /// What [`Dots::dot_wide`] wants added to a signed level.
    const WIDE_BIAS: u8;
    /// Whether [`Dots::dot`] adds pairs of products in 16 bits, and so needs [`Dots::carry`].
    const NARROW_SUMS: bool = false;
    /// Whether a sum is faster read as a float than converted to one. That needs a fused [`Isa::mul_add`].
    const FLOAT_SUMS: bool = false;
    /// Whether it has [`Dots::dot_two_rows`].
    const TWO_ROWS: bool = false;

    type Isa: Isa;
    /// The set whose integer kernel it uses for the rarer formats, so that they are compiled less often.
    type Shared: Dots;
    /// A dot product in progress.
    type Sum: Copy;

    fn detect() -> Option<Self>;
    fn isa(self) -> Self::Isa;
    fn shared(self) -> Self::Shared;

    /// The same set with a matrix unit for many rows, if the processor has one.
    fn with_matrix_unit(self) -> Option<Self> {
        None
    }
    /// What `BURN_QUANT_ISA` calls it.
    fn name(self) -> &'static str {
        Self::NAME
    }
    fn has_matrix_unit(self) -> bool {
        false
    }
    /// Whether every product can load its own activations at no cost.
    #[inline(always)]
    fn has_loads_to_spare(self) -> bool {
        false
    }
    /// The matrix unit, if it has one and the system grants it.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn amx(self) -> Option<amx::Amx> {
        None
    }

    /// As [`Isa::run`], with the dot products enabled too.
    #[inline(always)]
    fn run_dots<R>(self, body: impl FnOnce() -> R) -> R {
        self.isa().run(body)
    }

    fn start_sum(self, initial: Int<Self>) -> Self::Sum;
    /// With [`Dots::NARROW_SUMS`], starts from two 16-bit sums in each lane.
    #[inline(always)]
    fn start_pairs(self, _pairs: Int<Self>) -> Self::Sum {
        unreachable!("{} has no 16-bit sums", Self::NAME)
    }

    /// Adds to each lane the product of its four `codes`, below 128, and four signed `inputs`.
    /// No input is -128.
    #[inline(always)]
    fn dot(self, sum: Self::Sum, codes: Int<Self>, inputs: Int<Self>) -> Self::Sum {
        self.dot_wide(sum, codes, inputs)
    }
    /// As [`Dots::dot`], for any signed levels plus [`Dots::WIDE_BIAS`]. It needs no carry.
    fn dot_wide(self, sum: Self::Sum, levels: Int<Self>, inputs: Int<Self>) -> Self::Sum;
    /// As [`Dots::dot_wide`] for two quads of each of two rows, on sums that are [mixed](Dots::mix).
    #[inline(always)]
    fn dot_two_rows(
        self,
        _sums: [Self::Sum; 2],
        _levels: [Int<Self>; 2],
        _inputs: [[u32; 2]; 2],
    ) -> [Self::Sum; 2] {
        unreachable!("{} takes one row at a time", Self::NAME)
    }
    /// Arranges two rows' sums as [`Dots::dot_two_rows`] has them, or back.
    #[inline(always)]
    fn mix(self, sums: [Self::Sum; 2]) -> [Self::Sum; 2] {
        sums
    }
    /// Moves the 16-bit part of the sum into its 32-bit part.
    #[inline(always)]
    fn carry(self, sum: Self::Sum) -> Self::Sum {
        sum
    }
    /// The value of a sum that has nothing left to carry.
    fn finish_sum(self, sum: Self::Sum) -> Int<Self>;
}

pub type Int<D> = <<D as Dots>::Isa as Isa>::Int;

macro_rules! instruction_sets {
    ($d:tt $($(#[$only:meta])? $module:ident::$name:ident,)*) => {
        /// One of the instruction sets that this processor has.
        #[derive(Clone, Copy, Debug)]
        pub enum AnyIsa {
            $($(#[$only])? $name($module::$name),)*
        }

        impl AnyIsa {
            /// Fastest first.
            pub fn available() -> Vec<Self> {
                let mut all = Vec::new();
                $($(#[$only])? if let Some(dots) = $module::$name::detect() {
                    all.extend(dots.with_matrix_unit().into_iter().chain([dots]).map(Self::$name));
                })*
                all
            }

            pub fn name(self) -> &'static str {
                match self {
                    $($(#[$only])? Self::$name(dots) => dots.name(),)*
                }
            }
        }

        /// Evaluates an expression with the [`Dots`] inside an [`AnyIsa`].
        macro_rules! with_dots {
            ($d any:expr, $d isa:ident => $d body:expr) => {
                match $d any {
                    $($(#[$only])? $crate::cpu::isa::AnyIsa::$name($d isa) => $d body,)*
                }
            };
        }
        pub(crate) use with_dots;
    };
}

instruction_sets! { $
    #[cfg(target_arch = "x86_64")] avx512_vnni::Avx512Vnni,
    #[cfg(target_arch = "x86_64")] avx_vnni::AvxVnni,
    #[cfg(target_arch = "x86_64")] avx512::Avx512,
    #[cfg(target_arch = "x86_64")] avx2::Avx2,
    #[cfg(target_arch = "aarch64")] i8mm::I8mm,
    #[cfg(target_arch = "aarch64")] neon::Neon,
    #[cfg(target_arch = "wasm32")] simd128::Simd128,
    portable::Portable,
}

/// Evaluates an expression with the [`Isa`] inside an [`AnyIsa`].
macro_rules! with_isa {
    ($any:expr, $isa:ident => $body:expr) => {
        $crate::cpu::isa::with_dots!($any, dots => {
            let $isa = $crate::cpu::isa::Dots::isa(dots);
            $body
        })
    };
}
pub(crate) use with_isa;

impl AnyIsa {
    /// The fastest instruction set, or the one that `BURN_QUANT_ISA` names.
    pub fn selected() -> Self {
        static SELECTED: LazyLock<AnyIsa> = LazyLock::new(|| {
            let available = AnyIsa::available();
            let wanted = std::env::var("BURN_QUANT_ISA").unwrap_or_default();
            let wanted = wanted.trim();
            let matches =
                |isa: &&AnyIsa| wanted.is_empty() || isa.name().eq_ignore_ascii_case(wanted);
            *available.iter().find(matches).unwrap_or_else(|| {
                let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
                panic!("BURN_QUANT_ISA is {wanted:?}, but this processor has {}", names.join(", "))
            })
        });
        *SELECTED
    }
}

/// Implements trait methods whose bodies are intrinsics of the token's instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) $(-> $output)? {
            // SAFETY: the token proves that the processor has the instructions. Memory is only
            // read through references, by value.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Evaluates an expression for each register `i` of a vector that takes four.
#[cfg(any(target_arch = "aarch64", target_arch = "wasm32"))]
macro_rules! each {
    ($i:ident => $value:expr) => {
        $crate::cpu::isa::each!($i in 0 1 2 3 => $value)
    };
    ($i:ident in $($index:literal)* => $value:expr) => {
        [$({
            let $i: usize = $index;
            $value
        }),*]
    };
}
#[cfg(any(target_arch = "aarch64", target_arch = "wasm32"))]
use each;
