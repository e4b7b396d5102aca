//! Splits an output matrix among threads.

use core::marker::PhantomData;
use core::ops::Range;

use super::pool;
use super::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A rectangle of a row-major matrix, held by one thread.
pub struct Patch<'a, T> {
    rows: Range<usize>,
    cols: Range<usize>,
    matrix: &'a Shared<'a, T>,
}

impl<T> Patch<'_, T> {
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub fn cols(&self) -> Range<usize> {
        self.cols.clone()
    }

    /// Where a row of the patch would start, for a prefetch. It may lie beyond the matrix.
    #[inline]
    pub fn address(&self, row: usize) -> *const T {
        self.matrix.start.wrapping_add(row * self.matrix.cols + self.cols.start)
    }

    /// The patch's part of each of its rows.
    pub fn rows_mut(&mut self) -> Vec<&mut [T]> {
        // SAFETY: as in `row_mut`, and each row is taken once.
        let row = |row| unsafe {
            core::slice::from_raw_parts_mut(self.address(row).cast_mut(), self.cols.len())
        };
        self.rows().map(row).collect()
    }

    /// The patch's part of a row of the matrix.
    #[inline]
    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        let first = row * self.matrix.cols + self.cols.start;
        // SAFETY: patches lie inside the matrix, do not overlap, and are each handed out once.
        unsafe { core::slice::from_raw_parts_mut(self.matrix.start.add(first), self.cols.len()) }
    }
}

struct Shared<'a, T> {
    start: *mut T,
    cols: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the matrix through disjoint patches alone.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

/// The next patch of one thread's share, on a cache line of its own.
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// Calls `fill` on every patch of `matrix`, with scratch space that each thread makes once.
pub fn for_each_patch<T: Send, S>(
    matrix: &mut [T],
    cols: usize,
    size: [usize; 2],
    threads: usize,
    scratch: impl Fn() -> S + Sync,
    fill: impl Fn(&mut S, Patch<'_, T>) + Sync,
) {
    if !matrix.is_empty() {
        let rows = matrix.len() / cols;
        for_each_patch_of(vec![matrix], rows, size, threads, scratch, |scratch, _, patch| {
            fill(scratch, patch)
        });
    }
}

/// As [`for_each_patch`] for several matrices of `rows` rows, of which `fill` gets the index.
pub fn for_each_patch_of<T: Send, S>(
    matrices: Vec<&mut [T]>,
    rows: usize,
    [patch_rows, patch_cols]: [usize; 2],
    threads: usize,
    scratch: impl Fn() -> S + Sync,
    fill: impl Fn(&mut S, usize, Patch<'_, T>) + Sync,
) {
    let share = |matrix: &mut [T]| Shared {
        start: matrix.as_mut_ptr(),
        cols: matrix.len() / rows,
        borrow: PhantomData,
    };
    let matrices: Vec<_> = matrices.into_iter().map(share).collect();
    let across: usize = matrices.iter().map(|matrix| matrix.cols.div_ceil(patch_cols)).sum();
    let count = across * rows.div_ceil(patch_rows);
    let fill = |scratch: &mut S, index: usize| {
        let (row, mut col, mut which) =
            (index / across * patch_rows, index % across * patch_cols, 0);
        while col >= matrices[which].cols {
            col -= matrices[which].cols.next_multiple_of(patch_cols);
            which += 1;
        }
        let matrix = &matrices[which];
        fill(
            scratch,
            which,
            Patch {
                rows: row..rows.min(row + patch_rows),
                cols: col..matrix.cols.min(col + patch_cols),
                matrix,
            },
        );
    };

    take_turns(count, threads, &|next| {
        let mut scratch = scratch();
        while let Some(index) = next() {
            fill(&mut scratch, index);
        }
    });
}

/// Gives a thread its next index, if any is left.
type Next<'a> = &'a mut dyn FnMut() -> Option<usize>;

/// Hands out each index below `count` once. A thread walks through its own run of them, which keeps
/// its reads sequential, and then takes what is left of the others'.
fn take_turns(count: usize, threads: usize, work: &(dyn Fn(Next<'_>) + Sync)) {
    let threads = threads.min(count);
    if threads <= 1 {
        let mut all = 0..count;
        return work(&mut || all.next());
    }
    let first_of = |share: usize| share * count / threads;
    let cursors: Vec<_> =
        (0..threads).map(|share| Cursor(AtomicUsize::new(first_of(share)))).collect();
    pool::share(threads, &|seat, offer_seats| {
        let (mut shares, mut has_begun) = ((seat..threads).chain(0..seat).peekable(), false);
        work(&mut || {
            if core::mem::replace(&mut has_begun, true) {
                offer_seats();
            }
            loop {
                let share = *shares.peek()?;
                let (Cursor(next), end) = (&cursors[share], first_of(share + 1));
                // Reading first leaves a finished share's line in every thread's cache.
                if next.load(Relaxed) < end
                    && let index = next.fetch_add(1, Relaxed)
                    && index < end
                {
                    return Some(index);
                }
                shares.next();
            }
        });
    });
}
