//! Layers that start as float and can hold their weights packed.

mod adapter;
mod apart;
mod attached;
mod burn_mappers;
mod bytes;
mod embedding;
mod experts;
mod header;
mod linear;
mod lora_scales;
mod mappers;
mod moving;
mod offer;
mod param;
mod path;
mod presented;
mod role;
mod routing;
mod stock;
mod stored;
mod tuning;
pub(crate) mod walk;
mod watched;
mod weight;
mod weight_module;
mod with_stock;

pub(crate) use adapter::{ALPHA, Adapter, FACTORS, LORA_SCALE, refuse_dropped};
pub(crate) use apart::clone_apart;
pub use embedding::{QEmbedding, QEmbeddingConfig};
pub use experts::{QExperts, QExpertsConfig};
pub(crate) use header::{AS_ROWS, Awaited, HEADER, HEADER_BYTES, Header};
pub use linear::{QLinear, QLinearConfig};
pub(crate) use lora_scales::{lora_scales, rescaled};
pub(crate) use moving::moved;
pub(crate) use offer::with_offered;
pub(crate) use path::{join, layer_path};
pub(crate) use presented::Presented;
pub(crate) use role::{Role, without_tensor_scale};
pub(crate) use routing::Routing;
pub(crate) use stock::Obstacle;
#[cfg(feature = "autodiff")]
pub(crate) use tuning::{GAINS, share_codes, with_codes_made};
pub(crate) use tuning::{with_frozen_matrices, with_trained_scales};
pub(crate) use weight::Weight;
pub(crate) use with_stock::{Loads, map_with_stock};

/// Implements `Module` and its display for a layer made of a [`Weight`] and other modules.
///
/// A derived `Module` would name the layer's own type as the container of its parameters. Stores
/// adapt checkpoints by that name, so a layer goes by the name of the one that it replaces.
macro_rules! layer_module {
    ($layer:ident { weight $(, $field:ident)* }) => {
        impl burn::module::Module for $layer {
            fn collect_devices(&self, devices: Vec<Device>) -> Vec<Device> {
                $(let devices = self.$field.collect_devices(devices);)*
                self.weight.collect_devices(devices)
            }

            fn fork(self, device: &Device) -> Self {
                Self { weight: self.weight.fork(device), $($field: self.$field.fork(device),)* }
            }

            fn to_device(self, device: &Device) -> Self {
                let weight = self.weight.to_device(device);
                Self { weight, $($field: self.$field.to_device(device),)* }
            }

            fn train(self) -> Self {
                Self { weight: self.weight.train(), $($field: self.$field.train(),)* }
            }

            fn valid(&self) -> Self {
                Self { weight: self.weight.valid(), $($field: self.$field.valid(),)* }
            }

            fn materialize(self) -> Self {
                Self { weight: self.weight.materialize(), $($field: self.$field.materialize(),)* }
            }

            fn num_params(&self) -> usize {
                self.weight.num_params() $(+ self.$field.num_params())*
            }

            fn visit<V: burn::module::ModuleVisitor>(&self, visitor: &mut V) {
                self.weight.visit(visitor);
                $(
                    visitor.enter_module(stringify!($field), self.weight.container());
                    self.$field.visit(visitor);
                    visitor.exit_module(stringify!($field), self.weight.container());
                )*
            }

            fn map<M: burn::module::ModuleMapper>(self, mapper: &mut M) -> Self {
                let weight = self.weight.map(mapper);
                $(
                    mapper.enter_module(stringify!($field), weight.container());
                    let $field = burn::module::Module::map(self.$field, mapper);
                    mapper.exit_module(stringify!($field), weight.container());
                )*
                Self { weight, $($field,)* }
            }
        }

        impl burn::module::ModuleDisplayDefault for $layer {
            fn content(&self, content: burn::module::Content) -> Option<burn::module::Content> {
                let content = self.describe(content).set_top_level_type(stringify!($layer));
                let format = self.format().map_or("float".to_owned(), |format| format.to_string());
                content.add("format", &format).optional()
            }

            fn num_params(&self) -> usize {
                burn::module::Module::num_params(self)
            }
        }

        impl burn::module::ModuleDisplay for $layer {
            fn custom_settings(&self) -> Option<burn::module::DisplaySettings> {
                burn::module::DisplaySettings::new().with_new_line_after_attribute(false).optional()
            }
        }

        impl core::fmt::Display for $layer {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.write_str(&burn::module::ModuleDisplay::format(self, Default::default()))
            }
        }
    };
}
use layer_module;

/// Tensors in one op must share their way of checkpointing, so a copy under autodiff takes the module's own.
#[cfg(feature = "autodiff")]
pub(crate) fn checkpointing_of(
    module: &impl burn::module::Module,
) -> Option<burn::tensor::GradientCheckpointingStrategy> {
    module.devices().iter().find_map(|device| device.gradient_checkpointing_strategy())
}
