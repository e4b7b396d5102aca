//! A row-major array whose layout ops are written out index by index.

use fastrand::Rng;

#[derive(Clone, Debug, PartialEq)]
pub struct Dense<T = f32> {
    pub dims: Vec<usize>,
    pub items: Vec<T>,
}

pub fn coordinates(dims: &[usize], mut index: usize) -> Vec<usize> {
    let mut at = vec![0; dims.len()];
    for (at, len) in at.iter_mut().zip(dims).rev() {
        (*at, index) = (index % len, index / len);
    }
    at
}

pub fn flat_index(dims: &[usize], at: &[usize]) -> usize {
    dims.iter().zip(at).fold(0, |index, (len, at)| index * len + at)
}

impl<T: Copy> Dense<T> {
    pub fn new(dims: &[usize], items: impl Into<Vec<T>>) -> Self {
        let items = items.into();
        assert_eq!(items.len(), dims.iter().product::<usize>());
        Self { dims: dims.to_vec(), items }
    }

    pub fn from_fn(dims: &[usize], mut item: impl FnMut(Vec<usize>) -> T) -> Self {
        let items = (0..dims.iter().product()).map(|index| item(coordinates(dims, index)));
        Self { dims: dims.to_vec(), items: items.collect() }
    }

    pub fn at(&self, at: &[usize]) -> T {
        self.items[flat_index(&self.dims, at)]
    }

    /// Reads position 0 of every axis of length one, and of those that `at` has beyond the rank.
    pub fn broadcast_at(&self, at: &[usize]) -> T {
        let own = self.dims.iter().zip(&at[at.len() - self.dims.len()..]);
        self.at(&own.map(|(len, at)| at % len).collect::<Vec<_>>())
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        let dims: Vec<_> = order.iter().map(|&axis| self.dims[axis]).collect();
        Self::from_fn(&dims, |new| {
            let mut old = new.clone();
            order.iter().zip(new).for_each(|(&axis, at)| old[axis] = at);
            self.at(&old)
        })
    }

    pub fn take(&self, axis: usize, positions: &[usize]) -> Self {
        let mut dims = self.dims.clone();
        dims[axis] = positions.len();
        self.gather(axis, &Dense::from_fn(&dims, |at| positions[at[axis]]))
    }

    pub fn gather(&self, axis: usize, positions: &Dense<usize>) -> Self {
        Self::from_fn(&positions.dims, |mut at| {
            at[axis] = positions.at(&at);
            self.at(&at)
        })
    }

    pub fn cat(&self, other: &Self, axis: usize) -> Self {
        let mut dims = self.dims.clone();
        dims[axis] += other.dims[axis];
        Self::from_fn(&dims, |mut at| match at[axis].checked_sub(self.dims[axis]) {
            None => self.at(&at),
            Some(position) => {
                at[axis] = position;
                other.at(&at)
            }
        })
    }
}

impl Dense {
    /// Values whose size differs from one run of four to the next: even data hides layout faults.
    pub fn uneven(dims: &[usize], rng: &mut Rng) -> Self {
        let mut items = vec![0.0; dims.iter().product()];
        for run in items.chunks_mut(4) {
            let size = (4.0 * rng.f32() - 2.0).exp();
            run.fill_with(|| size * (2.0 * rng.f32() - 1.0));
        }
        Self::new(dims, items)
    }
}
