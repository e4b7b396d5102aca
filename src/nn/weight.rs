//! A layer's weight, float or packed.

use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Tensor};

use super::offer::Offered;
use super::stock::{Obstacle, Stock};
use super::tuning::Tuning;
use super::{Adapter, Header, Role, join};
use crate::device::{UNFROZEN, Watcher, group_of};
use crate::error::or_panic;
use crate::tensor::{check_last_axis, float_linear};
use crate::{Compute, Error, Format, QTensor, Result};

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // A layer holds one, and a box would only add a hop.
pub enum Values {
    /// As the Burn layer stores it.
    Float(Param<Tensor<2>>),
    /// Always a row for each output.
    Packed(ParamId, QTensor),
}

#[derive(Clone, Debug)]
pub struct Weight {
    pub(super) values: Values,
    pub role: Role,
    pub compute: Compute,
    /// Whether the model asks policies to leave it float.
    pub full_precision: bool,
    pub adapter: Option<Adapter>,
    pub tuning: Option<Tuning>,
    /// Whether it is packed, and Burn was asked to give it gradients.
    pub(super) is_unfrozen: bool,
    /// Only in the copy of a module that a calibration runs.
    pub watcher: Option<Watcher>,
    /// For a parameter of one of Burn's own layers, or of none.
    pub(super) stock: Option<Stock>,
    /// What a load that is under way will put in its place.
    pub(super) awaited: Option<Header>,
}

impl Offered for Weight {
    const MARKER: &str = "burn_quant::Weight";
}

impl Weight {
    pub(super) fn new(values: Values, role: Role) -> Self {
        let compute = Compute::default();
        Self {
            values,
            role,
            compute,
            full_precision: false,
            adapter: None,
            tuning: None,
            is_unfrozen: false,
            watcher: None,
            stock: None,
            awaited: None,
        }
        .adopt()
    }

    /// Whether it belongs to no `QLinear` or `QEmbedding`.
    pub fn is_stock(&self) -> bool {
        self.stock.is_some()
    }

    /// What keeps it from being packed.
    pub fn obstacle(&self) -> Option<Obstacle> {
        self.stock.as_ref()?.obstacle
    }

    /// Whether it is a parameter of no layer, so that its axes may mean either thing.
    pub fn is_bare(&self) -> bool {
        self.stock.as_ref().is_some_and(|stock| stock.bare)
    }

    /// Whether it is a convolution's, and each filter has one channel.
    pub fn is_depthwise(&self) -> bool {
        self.stock.as_ref().is_some_and(|stock| matches!(stock.shape[..], [_, 1, _, ..]))
    }

    /// Whether it is float, and its values have been made.
    pub fn has_floats(&self) -> bool {
        let is_made = |param: &Param<Tensor<2>>| {
            self.stock.as_ref().map_or(param.is_initialized(), |stock| stock.is_made)
        };
        matches!(&self.values, Values::Float(param) if is_made(param))
    }

    /// Whether Burn's LoRA or the like stands where an adapter would.
    pub fn is_reparameterized(&self) -> bool {
        self.stock.as_ref().is_some_and(|stock| stock.reparameterized)
    }

    /// The lengths of a convolution's window.
    pub fn window(&self) -> &[usize] {
        match (&self.stock, self.role) {
            (Some(stock), Role::Filters(_)) => &stock.shape[2..],
            _ => &[],
        }
    }

    /// The path of its parameter, given that of its layer.
    pub fn name(&self, path: &str) -> String {
        match &self.stock {
            Some(stock) if !stock.is_named_weight => path.to_owned(),
            _ => join(path, "weight"),
        }
    }

    pub fn container(&self) -> &'static str {
        match self.role {
            Role::Embedding => "Struct:Embedding",
            _ => "Struct:Linear",
        }
    }

    /// The outputs and inputs. This leaves a lazy parameter uninitialized.
    pub fn dims(&self) -> [usize; 2] {
        match &self.values {
            Values::Packed(_, packed) => packed.dims(),
            Values::Float(param) => self.role.matrix(&param.lazy_shape()),
        }
    }

    pub fn device(&self) -> Device {
        match &self.values {
            Values::Float(param) => param.lazy_device(),
            Values::Packed(_, packed) => packed.device(),
        }
    }

    /// Its codes as they are held. While it is trained, it computes with [`Weight::tuned`].
    pub fn packed(&self) -> Option<&QTensor> {
        match &self.values {
            Values::Float(_) => None,
            Values::Packed(_, packed) => Some(packed),
        }
    }

    /// The matrix that it computes with, unless that is float.
    pub fn in_use(&self) -> Option<&QTensor> {
        or_panic(self.tuned(), "a weight that is being trained").or(self.packed())
    }

    /// The values, with a row for each output.
    pub fn to_float(&self) -> Tensor<2> {
        match &self.values {
            Values::Float(param) => self.with_gains(self.role.oriented(param.val().dequantize())),
            Values::Packed(_, packed) => self.in_use().unwrap_or(packed).dequantize(),
        }
    }

    pub fn size_in_bytes(&self) -> usize {
        match &self.values {
            Values::Float(param) => match self.stock.as_ref().and_then(|stock| stock.quantized) {
                Some((_, bytes)) => bytes,
                None => {
                    let dtype =
                        self.stock.as_ref().map_or_else(|| lazy_dtype(param), |stock| stock.dtype);
                    self.dims().iter().product::<usize>() * dtype.size()
                }
            },
            Values::Packed(_, packed) => packed.size_in_bytes(),
        }
    }

    /// Turns a packed weight from a row for each output to the way that its format is meant, or back.
    fn turned(&self, packed: &QTensor) -> QTensor {
        packed
            .transpose()
            .ok()
            .filter(|_| self.role.turns(packed.format()))
            .unwrap_or_else(|| packed.clone())
    }

    /// The packed weight as it is saved and as its format describes it.
    pub fn stored(&self) -> Option<QTensor> {
        self.packed().map(|packed| self.turned(packed))
    }

    pub fn stored_dims(&self, format: Format) -> [usize; 2] {
        let [outputs, inputs] = self.dims();
        if self.role.turns(format) { [inputs, outputs] } else { [outputs, inputs] }
    }

    pub fn set_stored(&mut self, stored: &QTensor) {
        // The gains of a load follow its codes.
        let gains = self.tuning.take().filter(|_| self.format() == Some(stored.format()));
        self.set_packed(self.turned(stored));
        self.tuning = gains;
    }

    pub fn id(&self) -> ParamId {
        let (Values::Float(Param { id, .. }) | Values::Packed(id, _)) = self.values;
        id
    }

    pub fn format(&self) -> Option<Format> {
        self.stored().map(|stored| stored.format())
    }

    /// Takes values with a row for each output.
    pub fn set_packed(&mut self, packed: QTensor) {
        self.set_values(Values::Packed(self.id(), packed));
    }

    fn set_values(&mut self, values: Values) {
        (self.values, self.tuning, self.is_unfrozen) = (values, None, false);
        self.stock.iter_mut().for_each(|stock| stock.changed = true);
    }

    /// Freezes or unfreezes it, if it is float.
    pub fn set_require_grad(&mut self, requires_grad: bool) {
        match (&mut self.stock, &mut self.values) {
            (Some(stock), Values::Float(_)) => stock.requires_grad = Some(requires_grad),
            (None, Values::Float(param)) => *param = param.clone().set_require_grad(requires_grad),
            _ => {}
        }
    }

    /// Gives a bare parameter the other role. Its values must be set next.
    pub fn set_role(&mut self, role: Role) {
        if role.has_inputs_first() != self.role.has_inputs_first()
            && let Values::Packed(id, packed) = self.values.clone()
        {
            let (shape, own, device) =
                (self.role.matrix(&packed.dims()), self.role, packed.device());
            let decode = move |_: &Device, _| own.oriented(packed.dequantize());
            self.values =
                Values::Float(Param::uninitialized(id, decode, device, false, shape.into()));
        }
        self.role = role;
    }

    /// Its format, or the scheme that Burn has quantized it in where it cannot be packed.
    pub fn reported_format(&self) -> Option<Format> {
        self.format().or_else(|| Some(self.stock.as_ref()?.quantized?.0.into()))
    }

    /// Takes values with a row for each output.
    pub fn set_float(&mut self, values: Tensor<2>) {
        let values = self.role.oriented(values);
        self.set_values(Values::Float(match self.values.clone() {
            Values::Float(param) => param.transform_for_load(values, self.id()),
            Values::Packed(id, _) => Param::initialized(id, values),
        }));
    }

    /// Takes the memory of a weight of the same shape.
    pub fn share(&mut self, other: &Self) {
        match other.packed() {
            Some(packed) => self.set_packed(packed.clone()),
            None => self.set_float(other.to_float().detach()),
        }
    }

    /// The values with the adapter's added.
    pub fn merged(&self) -> Tensor<2> {
        let values = self.to_float().detach();
        self.adapter.iter().fold(values, |values, adapter| {
            let dtype = values.dtype();
            values + adapter.delta().cast(dtype)
        })
    }

    /// Takes over a parameter that Burn has quantized, or that the device holds packed.
    pub(super) fn adopt(mut self) -> Self {
        let Values::Float(param) = &self.values else { return self };
        if !param.is_initialized() || param.adapter().is_some() {
            return self;
        }
        let (id, values, turned) = (param.id, param.val(), self.role.has_inputs_first());
        let packed = match values.dtype() {
            // What cannot be packed, such as a NaN scale, goes on working as Burn holds it.
            DType::QFloat(_) => QTensor::from_tensor(values)
                .and_then(|packed| if turned { packed.transpose() } else { Ok(packed) })
                .ok(),
            _ => QTensor::behind(&values).and_then(|parts| {
                self.compute = parts.compute;
                parts.turned(turned)
            }),
        };
        if let Some(packed) = packed {
            self.values = Values::Packed(id, packed);
        }
        self
    }

    /// The parameter of the Burn layer: quantized if the format is a scheme, packed if the device
    /// can hold it so, and otherwise float.
    pub fn to_param(&self) -> Param<Tensor<2>> {
        if self.tuning.is_some() {
            let mut finished = self.clone();
            or_panic(finished.finish_training(), "a weight that is being trained");
            return finished.to_param();
        }
        if self.adapter.is_some() {
            return Param::initialized(self.id(), self.merged().transpose());
        }
        if let (Values::Float(param), Role::RowLinear | Role::Embedding) = (&self.values, self.role)
        {
            return param.clone();
        }
        let role = if self.role == Role::Embedding { Role::Embedding } else { Role::RowLinear };
        let quantized = self.stored().and_then(|stored| stored.to_tensor().ok());
        let packed = || {
            let packed = self.packed().filter(|packed| group_of(&packed.device()).is_some())?;
            let (dims, dtype) = (role.matrix(&packed.dims()), self.device().settings().float_dtype);
            Some(packed.as_float(role.has_inputs_first(), dims, dtype, self.compute))
        };
        let values = quantized.or_else(packed).unwrap_or_else(|| role.oriented(self.to_float()));
        Param::initialized(self.id(), values)
    }

    /// Turns `[.., inputs]` into `[.., outputs]`, in the input's float type.
    pub fn linear<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>> {
        match self.watcher {
            None => self.product(input),
            Some(_) => Ok(self.watch_product(input.clone(), self.product(input)?)),
        }
    }

    /// Refuses one that has a reparameterization of Burn's, since it can hold only one.
    pub fn check_plain(&self) -> Result<()> {
        let problem = "it has Burn's LoRA or another reparameterization; materialize that first";
        if self.is_reparameterized() { Err(Error::InvalidData(problem.to_owned())) } else { Ok(()) }
    }

    /// Refuses to go on without the gradients that were asked for.
    pub(super) fn check_frozen(&self) -> Result<()> {
        match self.is_unfrozen && self.tuning.is_none() && self.device().is_autodiff() {
            true => Err(Error::InvalidData(UNFROZEN.to_owned())),
            false => Ok(()),
        }
    }

    fn product<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>> {
        self.check_frozen()?;
        if let Some(packed) = self.tuned()? {
            return self.tuned_product(packed, input);
        }
        if let Some(packed) = self.packed() {
            return packed.linear(input, self.compute);
        }
        let (input, weight) = (input.dequantize(), self.to_float().transpose());
        check_last_axis("input", &input.dims(), weight.dims()[0])?;
        let dtype = input.dtype();
        let common =
            if dtype == weight.dtype() || dtype == DType::F64 { dtype } else { DType::F32 };
        Ok(float_linear(input.cast(common), weight.cast(common)).cast(dtype))
    }
}

/// Asking a lazy parameter for its type would make its values.
pub(super) fn lazy_dtype<const D: usize>(param: &Param<Tensor<D>>) -> DType {
    match param.is_initialized() {
        true => param.dtype(),
        false => param.lazy_device().settings().float_dtype.into(),
    }
}
