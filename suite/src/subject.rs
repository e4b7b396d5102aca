//! The backend under test, spoken to in plain arrays.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burn::backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn::backend::tensor::{FloatTensor, IntTensor, QuantizedTensor};
use burn::backend::{Backend, FloatDType, IntDType, TensorData, TensorMetadata, read_sync};

use crate::Extension;
use crate::case::{Unsupported, message, unsupported};
use crate::compare::{assert_same, assert_same_values};
use crate::dense::Dense;
use crate::oracle::{Encoded, Parameters};

pub const INDEX: IntDType = IntDType::I32;

pub struct Subject<B: Backend> {
    pub device: B::Device,
    /// Those that the case holds the backend to.
    extensions: Vec<Extension>,
    takes: fn(&QuantScheme) -> bool,
    /// The op under way, for a failure to name.
    doing: RefCell<String>,
}

impl<B: Backend> Subject<B> {
    pub fn new(
        device: B::Device,
        extensions: Vec<Extension>,
        takes: fn(&QuantScheme) -> bool,
    ) -> Self {
        Self { device, extensions, takes, doing: RefCell::default() }
    }

    /// Runs a case, and puts the op under way in front of any panic, the backend's own included.
    pub fn run(&self, case: impl FnOnce(&Self)) {
        match catch_unwind(AssertUnwindSafe(|| case(self))) {
            Ok(()) => {}
            Err(payload) if payload.is::<Unsupported>() => resume_unwind(payload),
            Err(payload) => panic!("{}\n{}", self.doing.borrow(), message(&*payload)),
        }
    }

    pub fn has(&self, extension: Extension) -> bool {
        self.extensions.contains(&extension)
    }

    /// Names the op that follows, and its operand.
    pub fn doing(&self, op: &str, scheme: &QuantScheme, dims: &[usize]) {
        self.doing.replace(format!("op: {op}\nshape: {dims:?}\nscheme: {scheme:?}"));
    }

    /// As [`Subject::doing`], for an operand that exists.
    pub fn doing_to(&self, op: &str, tensor: &QuantizedTensor<B>) {
        self.doing(op, &tensor.scheme(), &tensor.shape());
    }

    /// Whether the backend is expected to hold a tensor of this scheme and shape.
    pub fn can_hold(&self, scheme: &QuantScheme, dims: &[usize]) -> bool {
        let block = scheme.block_size().map_or(Vec::new(), |block| block.to_vec());
        let divides = |(&block, len): (&u8, &usize)| len.is_multiple_of(block.into());
        let is_whole =
            block.len() <= dims.len() && block.iter().rev().zip(dims.iter().rev()).all(divides);
        (self.takes)(scheme) && (is_whole || self.has(Extension::ShortBlocks))
    }

    /// As [`Subject::doing`] for a tensor that is to be made. If it cannot be, the case is skipped.
    pub fn making(&self, op: &str, scheme: &QuantScheme, dims: &[usize]) {
        if !self.can_hold(scheme, dims) {
            unsupported();
        }
        self.doing(op, scheme, dims);
    }

    /// Checks each item that the backend supports. If there is none, the case is skipped.
    pub fn each<T>(&self, items: impl IntoIterator<Item = T>, mut check: impl FnMut(T)) {
        let mut ran = false;
        for item in items {
            match catch_unwind(AssertUnwindSafe(|| check(item))) {
                Ok(()) => ran = true,
                Err(payload) if payload.is::<Unsupported>() => {}
                Err(payload) => resume_unwind(payload),
            }
        }
        if !ran {
            unsupported();
        }
    }

    pub fn floats(&self, values: &Dense) -> FloatTensor<B> {
        B::float_from_data(TensorData::new(values.items.clone(), values.dims.clone()), &self.device)
    }

    pub fn indices(&self, positions: &Dense<usize>) -> IntTensor<B> {
        let items: Vec<_> = positions.items.iter().map(|&position| position as i32).collect();
        B::int_from_data(TensorData::new(items, positions.dims.clone()), &self.device)
    }

    pub fn quantize(&self, values: &Dense, scheme: &QuantScheme) -> QuantizedTensor<B> {
        self.making("quantize_dynamic", scheme, &values.dims);
        B::quantize_dynamic(self.floats(values), scheme)
    }

    pub fn quantize_given(
        &self,
        values: &Dense,
        scheme: &QuantScheme,
        given: &Parameters,
    ) -> QuantizedTensor<B> {
        self.making("quantize", scheme, &values.dims);
        let global = given.global.map(|global| self.floats(&Dense::new(&[1], [global])));
        B::quantize(
            self.floats(values),
            scheme,
            QuantizationParametersPrimitive { scales: self.floats(&given.scales), global },
        )
    }

    /// The oracle's encoding of `values`, so that a case does not depend on the backend's encoder.
    pub fn load(&self, values: &Dense, scheme: &QuantScheme) -> (QuantizedTensor<B>, Dense) {
        self.making("q_from_data", scheme, &values.dims);
        let Encoded { data, values, .. } = Encoded::dynamic(values, scheme);
        (B::q_from_data(data, &self.device), values)
    }

    pub fn read(&self, tensor: FloatTensor<B>) -> Dense {
        let data = read_sync(B::float_into_data(tensor)).unwrap();
        Dense::new(data.shape(), data.iter().collect::<Vec<_>>())
    }

    pub fn read_indices(&self, tensor: IntTensor<B>) -> Dense<usize> {
        let data = read_sync(B::int_into_data(tensor)).unwrap();
        Dense::new(data.shape(), data.iter::<i64>().map(|index| index as usize).collect::<Vec<_>>())
    }

    pub fn values(&self, tensor: &QuantizedTensor<B>) -> Dense {
        self.read(B::dequantize(tensor.clone(), FloatDType::F32))
    }

    pub fn data(&self, tensor: &QuantizedTensor<B>) -> TensorData {
        read_sync(B::q_into_data(tensor.clone())).unwrap()
    }

    /// Checks that a trip through `TensorData` keeps the values and the scheme.
    #[track_caller]
    pub fn assert_survives_its_data(&self, tensor: &QuantizedTensor<B>) {
        let again = B::q_from_data(self.data(tensor), &self.device);
        assert_same("the scheme after a trip through its data", again.scheme(), tensor.scheme());
        assert_same_values(&self.values(&again), &self.values(tensor));
    }
}
