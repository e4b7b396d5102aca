//! Outputs that threads write once, into memory that is not cleared first.
//!
//! Clearing it would take one thread a tenth of an encoder's time, while the others wait.

use core::mem::MaybeUninit;
use core::ops::Range;

use bytemuck::Zeroable;

use super::patches::{Patch, for_each_patch, for_each_patch_of};
use crate::cpu::isa::Isa;
use crate::format::LANES;

/// A patch that is written in strips of columns, each from top to bottom.
pub struct Blank<'a> {
    patch: Patch<'a, MaybeUninit<f32>>,
    strip: usize,
    /// The next row, and the strip's first column within the patch.
    next: [usize; 2],
}

impl Blank<'_> {
    pub fn rows(&self) -> Range<usize> {
        self.patch.rows()
    }

    pub fn cols(&self) -> Range<usize> {
        self.patch.cols()
    }

    /// Asks for the first `len` values of the row that lies `ahead` of the next. A store that
    /// misses the cache holds up all later ones, and the processor does not foresee a strip's rows.
    #[inline(always)]
    pub fn prefetch<I: Isa>(&self, isa: I, ahead: usize, len: usize) {
        let start = self.patch.address(self.next[0] + ahead).wrapping_add(self.next[1]);
        for offset in (0..=len).step_by(LANES) {
            isa.prefetch(start.wrapping_add(offset).cast());
        }
    }

    /// Writes the strip's next row. Values beyond its width are dropped.
    #[inline(always)]
    pub fn push(&mut self, values: &[f32]) {
        let ([row, first], rows) = (self.next, self.rows());
        let width = self.strip.min(self.cols().len() - first);
        let (whole, rest) = self.patch.row_mut(row)[first..][..width].as_chunks_mut::<LANES>();
        let (vectors, last) = values[..width].as_chunks::<LANES>();
        for (out, vector) in whole.iter_mut().zip(vectors) {
            out.write_copy_of_slice(vector);
        }
        if !rest.is_empty() {
            rest.write_copy_of_slice(last);
        }
        self.next = if row + 1 < rows.end { [row + 1, first] } else { [rows.start, first + width] };
    }
}

/// Makes a matrix of `rows` rows for each of `widths`, as `for_each_patch_of` would fill them.
/// `fill` must write the whole of each patch.
pub fn matrices<S>(
    (rows, widths): (usize, &[usize]),
    size: [usize; 2],
    strip: usize,
    threads: usize,
    scratch: impl Fn() -> S + Sync,
    fill: impl Fn(&mut S, usize, &mut Blank<'_>) + Sync,
) -> Vec<Vec<f32>> {
    let len = |cols: &usize| rows.checked_mul(*cols).expect("the output fits in memory");
    let mut outs: Vec<_> = widths.iter().map(len).map(Box::new_uninit_slice).collect();
    let slices = outs.iter_mut().map(|out| &mut **out).collect();
    for_each_patch_of(slices, rows, size, threads, scratch, |scratch, index, patch| {
        let mut blank = Blank { next: [patch.rows().start, 0], strip, patch };
        fill(scratch, index, &mut blank);
        assert_eq!(blank.next[1], blank.cols().len(), "a patch was not written whole");
    });
    // SAFETY: the patches cover each matrix, and a panic on any thread would have reached this one.
    outs.into_iter().map(|out| unsafe { out.assume_init() }.into_vec()).collect()
}

/// Makes `len` items in runs of `run`. Each is cleared by the thread that then calls `fill` with it
/// and its start.
pub fn runs<T: Zeroable + Copy + Send>(
    len: usize,
    run: usize,
    threads: usize,
    fill: impl Fn(usize, &mut [T]) + Sync,
) -> Vec<T> {
    let mut items = Box::new_uninit_slice(len);
    let fill = |(): &mut (), mut patch: Patch<'_, MaybeUninit<T>>| {
        let (first, items) = (patch.cols().start, patch.row_mut(0));
        items.fill(MaybeUninit::zeroed());
        // SAFETY: they are zeros, which is a valid `T`.
        fill(first, unsafe { items.assume_init_mut() });
    };
    for_each_patch(&mut items, len, [1, run], threads, || (), fill);
    // SAFETY: as in `matrices`.
    unsafe { items.assume_init() }.into_vec()
}
