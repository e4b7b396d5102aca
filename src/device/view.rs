//! A packed weight that passes for a float tensor.

use std::sync::{Arc, OnceLock};

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, FloatDType, Shape, TensorMetadata};
use burn::tensor::{Device, Int, Tensor};
use burn_quant_kernels::cpu::rotated::RotatedMatrix;
use burn_quant_kernels::cpu::{self, AnyIsa};
use burn_quant_kernels::format::{Compute, Layout, Product};

use super::Watcher;
use super::engine::{Epilogue, Inputs, Kind, Lazy, Op, Threads, Value, read};
use super::ops::convolution::Prepared;
use super::ops::views::swap_dims;
use super::ops::{as_rows, matmul};
use crate::PackedTensor;
use crate::error::or_panic;
use crate::ops::{PackedMatrix, checked_indices, flex, float_tensor, from_flex, read_positions};

/// The columns that a GPU looks up at a time.
const PICKED_AT_ONCE: usize = 64;

/// Its values are those of a packed matrix, plus any `update`, `transposed` or not, laid out in
/// `shape`. Where `shape` has more values than the matrix, its leading axes repeat it.
#[derive(Clone, Debug)]
pub struct View {
    /// A scheme's layout may have more axes than a matrix. Such a view can only be decoded.
    pub packed: PackedMatrix,
    pub transposed: bool,
    pub shape: Shape,
    pub dtype: FloatDType,
    /// For the product that sums along the matrix's rows. The other one takes [`Compute::across`].
    pub compute: Compute,
    /// Hears of the inputs of that product.
    pub watcher: Option<Watcher>,
    /// Whether a sum with it is the view alone. Autodiff then gives the other term its gradient.
    pub replaces: bool,
    /// Two factors, whose product is added to the matrix.
    pub(super) update: Option<[Lazy; 2]>,
    /// A small convolution's weight, as the CPU's kernel takes it, or a GPU's.
    pub(super) prepared: OnceLock<Arc<Prepared>>,
    pub(super) decoded: OnceLock<DispatchTensor>,
}

fn transpose(matrix: DispatchTensor) -> DispatchTensor {
    Dispatch::float_swap_dims(matrix, 0, 1)
}

fn plus(values: DispatchTensor, change: Value) -> DispatchTensor {
    let change = change.stored_as(Some(values.dtype()));
    Dispatch::float_add(values, change.into_tensor())
}

/// Some columns of a packed matrix, each as a row.
fn columns_on_host(
    matrix: cpu::Matrix<'_>,
    indices: &DispatchTensor,
    dtype: FloatDType,
) -> DispatchTensor {
    let [rows, cols] = matrix.layout.matrix();
    let picked =
        checked_indices(flex(indices).expect("they are on the matrix's device").clone(), cols);
    from_flex(float_tensor(Shape::new([picked.len(), rows]), dtype, |out| {
        cpu::columns(AnyIsa::selected(), matrix.layout, matrix.bytes, &picked, out);
    }))
}

impl View {
    /// The matrix as it is.
    pub fn new(packed: PackedMatrix, dtype: FloatDType, compute: Compute) -> Self {
        let (shape, prepared) = (packed.layout().dims().into(), OnceLock::new());
        Self {
            packed,
            transposed: false,
            shape,
            dtype,
            compute,
            watcher: None,
            replaces: false,
            update: None,
            prepared,
            decoded: OnceLock::new(),
        }
    }

    /// Burn's own quantized tensors never round their activations to bytes.
    pub(super) fn of_scheme(tensor: PackedTensor<Dispatch>, dtype: FloatDType) -> Self {
        let dims = tensor.layout().dims();
        // The first axis that is longer than one makes the rows, as for filters or a batch of one.
        let rows = dims.iter().copied().find(|&len| len > 1).unwrap_or(1);
        let matrix = [rows, dims.iter().product::<usize>() / rows];
        let as_matrix = (dims.len() != 2).then(|| tensor.layout().reshaped(&matrix)).flatten();
        let buffer = match as_matrix {
            Some(layout) => tensor.buffer.with_layout(layout),
            None => tensor.buffer,
        };
        Self { shape: dims.into(), ..Self::new(buffer.into(), dtype, Compute::Float16) }
    }

    /// The rows and columns of the matrix as it is turned, if it is one and is not empty.
    pub fn matrix(&self) -> Option<[usize; 2]> {
        let [rows, cols] = self.packed.layout().matrix();
        let is_matrix =
            !matches!(self.packed.layout(), Layout::Scheme(layout) if layout.axes.len() != 2);
        (is_matrix && rows * cols > 0).then_some(if self.transposed {
            [cols, rows]
        } else {
            [rows, cols]
        })
    }

    /// Whether it is the packed values and nothing else.
    pub fn is_bare(&self) -> bool {
        self.update.is_none() && !self.repeats()
    }

    fn repeats(&self) -> bool {
        self.shape.num_elements() != self.packed.layout().matrix().iter().product::<usize>()
    }

    /// The matrix, if the last two axes are its own.
    pub(super) fn operand(&self) -> Option<[usize; 2]> {
        self.matrix().filter(|matrix| self.shape.ends_with(matrix))
    }

    /// The same values in the same order.
    pub fn with_shape(&self, shape: Shape) -> Self {
        Self { shape, prepared: OnceLock::new(), decoded: OnceLock::new(), ..self.clone() }
    }

    pub(super) fn reshaped(&self, shape: &Shape) -> Option<Self> {
        Some(self.with_shape(shape.clone()))
            .filter(|view| !view.repeats() || view.operand().is_some())
    }

    pub(super) fn expanded(&self, shape: &Shape) -> Option<Self> {
        let view = self.with_shape(shape.clone());
        (self.operand().is_some() && view.operand().is_some() && !shape.contains(&0))
            .then_some(view)
    }

    pub(super) fn permuted(&self, order: &[usize]) -> Option<Self> {
        let view =
            self.with_shape(order.iter().map(|&axis| self.shape[axis]).collect::<Vec<_>>().into());
        let (rank, turned) = (order.len(), |view| Self { transposed: !self.transposed, ..view });
        if self.operand().is_some() {
            match order[rank - 2..] {
                [a, b] if [a, b] == [rank - 2, rank - 1] => return Some(view),
                [a, b] if [b, a] == [rank - 2, rank - 1] => return Some(turned(view)),
                _ => {}
            }
        }
        let moved: Vec<_> = order.iter().copied().filter(|&axis| self.shape[axis] != 1).collect();
        match moved[..] {
            _ if self.repeats() => None,
            _ if moved.is_sorted() => Some(view),
            [a, b] if self.matrix() == Some([self.shape[b], self.shape[a]]) => Some(turned(view)),
            _ => None,
        }
    }

    /// A cast that rounds each value once only changes the label.
    pub(super) fn cast(&self, dtype: FloatDType) -> Option<Self> {
        let exact =
            matches!(self.dtype, FloatDType::F32 | FloatDType::F64) && self.update.is_none();
        (exact || dtype == self.dtype)
            .then(|| Self { dtype, ..self.with_shape(self.shape.clone()) })
    }

    /// Plus the product of two factors, which has the view's shape.
    pub(super) fn updated(&self, [left, right]: [Lazy; 2]) -> Option<Self> {
        let fits = self.is_bare() && self.matrix() == Some([left.shape()[0], right.shape()[1]]);
        fits.then(|| Self {
            update: Some(if self.transposed {
                [right, left].map(|factor| swap_dims(factor, 0, 1))
            } else {
                [left, right]
            }),
            ..self.with_shape(self.shape.clone())
        })
    }

    /// An op on `input` that uses the view. Any other inputs follow it.
    pub(super) fn op(
        &self,
        kind: Kind,
        input: impl IntoIterator<Item = Lazy>,
        run: impl Fn(&mut Inputs, &Epilogue) -> Value + Send + Sync + 'static,
    ) -> Op {
        let is_scheme = matches!(self.packed.layout(), Layout::Scheme(_));
        let uses_flex = is_scheme
            || self.update.is_some()
            || self.packed.needs_other_ops(Product::forward(self.compute));
        // The anchor says where it runs, and the factors have to be there before it.
        let others =
            self.update.iter().flatten().cloned().chain([self.packed.anchor().clone().into()]);
        Op::new(
            (kind, if uses_flex { Threads::Rayon } else { Threads::Own }),
            input.into_iter().chain(others).collect(),
            run,
        )
    }

    /// The update's factors for the matrix, or for its transpose.
    fn factors(&self, transposed: bool) -> Option<[DispatchTensor; 2]> {
        let [left, right] = self.update.clone()?.map(read);
        Some(if transposed { [right, left].map(transpose) } else { [left, right] })
    }

    pub(super) fn decoded(self: Arc<Self>) -> Lazy {
        let (own, shape) = (self.clone(), self.shape.clone());
        let op = self.op(Kind::Closed, None, move |_, _| own.decode().into());
        // Reshaping what has been turned copies it.
        Op { threads: Threads::Rayon, ..op }.defer(Some(self.dtype.into())).with_shape(shape)
    }

    pub(super) fn decode(&self) -> DispatchTensor {
        let mut values = self.packed.decode(self.dtype);
        if let Some([left, right]) = self.factors(false) {
            values = plus(values, matmul(left.into(), right.into()));
        }
        if self.transposed {
            values = transpose(values);
        }
        match self.repeats() {
            true => Dispatch::float_expand(values, self.shape.clone()),
            false => Dispatch::float_reshape(values, self.shape.clone()),
        }
    }

    /// Shows any watcher the input of a [product](View::product). Nothing need ever read the result, so it cannot wait.
    pub(super) fn watch(&self, turned: bool, input: &Lazy) {
        if let Some(watcher) = self.watcher.as_ref().filter(|_| self.transposed != turned) {
            let input = input.clone();
            watcher
                .note_inputs(Tensor::from_dispatch(super::engine::aside(|| as_rows(read(input)))));
        }
    }

    /// The matrix, if the kernel for rotated weights is all that a [product](View::product) needs.
    pub(super) fn rotated(&self, turned: bool) -> Option<RotatedMatrix<'_>> {
        let suits =
            self.transposed != turned && self.compute.allows_integers() && self.update.is_none();
        match self.packed.on_host().filter(|_| suits)? {
            cpu::Matrix { layout: Layout::Rotated(layout), bytes, memo, .. } => {
                Some(RotatedMatrix::new(layout, bytes, memo))
            }
            _ => None,
        }
    }

    /// `input · matrix`, or with `turned` the same with the matrix's transpose.
    pub(super) fn product(&self, turned: bool, input: DispatchTensor) -> DispatchTensor {
        let sums_rows = self.transposed == turned;
        let product = Product {
            sums_rows,
            compute: if sums_rows { self.compute.across() } else { self.compute },
        };
        let output = self.packed.product(input.clone(), product);
        let Some([left, right]) = self.factors(!sums_rows) else { return output };
        let change = matmul(matmul(as_rows(input).into(), left.into()), right.into());
        let shape = output.shape();
        plus(output, change.viewed(|change| Dispatch::float_reshape(change, shape)))
    }

    /// The matrix's rows or, along axis 1, its columns, each as a row.
    pub(super) fn select(&self, axis: usize, indices: DispatchTensor) -> DispatchTensor {
        let columns = (axis == 1) != self.transposed;
        let values = self.lines(columns, &indices);
        let Some([left, right]) = self.factors(columns) else { return values };
        plus(values, matmul(Dispatch::float_select(left, 0, indices).into(), right.into()))
    }

    /// Some rows or columns of the packed matrix.
    fn lines(&self, columns: bool, indices: &DispatchTensor) -> DispatchTensor {
        let (packed, dtype) = (&self.packed, self.dtype);
        let rows =
            |packed: &PackedMatrix| or_panic(packed.try_rows(indices.clone(), dtype), "select");
        // The CPU's kernel and a split matrix check the indices themselves.
        if packed.on_host().is_none() && (columns || packed.split().is_none()) {
            let len = packed.layout().matrix()[usize::from(columns)];
            or_panic(read_positions::<Dispatch>(indices, len), "select");
        }
        match (packed.layout(), packed.whole()) {
            _ if !columns => rows(packed),
            (Layout::Scheme(layout), Some(buffer)) => {
                let turned = layout.swapped(0, 1).expect("a block can have two axes");
                rows(&packed.with_buffer(buffer.with_layout(turned)))
            }
            _ => match packed.on_host() {
                Some(matrix) => {
                    packed.scaled(dtype, |dtype| columns_on_host(matrix, indices, dtype))
                }
                None => self.picked_columns(indices.clone()),
            },
        }
    }

    /// Columns as the product with rows that hold a single one, which any backend has a kernel for.
    fn picked_columns(&self, indices: DispatchTensor) -> DispatchTensor {
        let (cols, device) =
            (self.packed.layout().matrix()[1], Device::new(self.packed.anchor().device()));
        let indices = Tensor::<1, Int>::from_dispatch(indices);
        let all =
            Tensor::<1, Int>::arange(0..cols as i64, (&device, indices.dtype())).unsqueeze::<2>();
        let pick = |indices: Tensor<1, Int>| {
            let shape = [indices.dims()[0], cols];
            let ones = indices.unsqueeze_dim::<2>(1).expand(shape).equal(all.clone().expand(shape));
            let ones = ones.float().cast(self.dtype).into_dispatch();
            self.packed.product(ones, Product::forward(Compute::Exact))
        };
        Dispatch::float_cat(indices.split(PICKED_AT_ONCE, 0).into_iter().map(pick).collect(), 0)
    }
}
