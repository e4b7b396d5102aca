//! The schemes that the cases cover.

use burn::backend::quantization::{QuantScheme, QuantStore, QuantValue, ScaleDtype};

pub const VALUES: [QuantValue; 9] = {
    use QuantValue::*;
    [Q8F, Q8S, Q4F, Q4S, Q2F, Q2S, E4M3, E5M2, E2M1]
};

/// For tensors of rank two or more.
pub const STORES: [QuantStore; 5] = {
    use QuantStore::*;
    [Native, PackedU32(0), PackedU32(1), PackedNative(0), PackedNative(1)]
};

/// The shape that all of [`scalings`] divide.
pub const WHOLE_BLOCKS: [usize; 3] = [2, 4, 16];

/// A shape that none of their blocks divides.
pub const SHORT_BLOCKS: [usize; 3] = [3, 5, 11];

pub fn per_tensor(value: QuantValue) -> QuantScheme {
    QuantScheme::default().with_value(value)
}

pub fn per_block(value: QuantValue, block: &[u8]) -> QuantScheme {
    per_tensor(value).per_block(block, ScaleDtype::F32)
}

/// Every scale type and kind of level, for tensors of rank three.
pub fn scalings(value: QuantValue) -> [(&'static str, QuantScheme); 12] {
    use ScaleDtype::*;
    let plain = per_tensor(value);
    [
        ("tensor", plain),
        ("tensor_f16", plain.per_tensor(F16)),
        ("tensor_bf16", plain.per_tensor(BF16)),
        ("tensor_ue4m3", plain.per_tensor(UE4M3)),
        ("tensor_ue8m0", plain.per_tensor(UE8M0)),
        ("block_f32", plain.per_block([4], F32)),
        ("block_ue4m3", plain.per_block([8], UE4M3)),
        ("block_ue8m0", plain.per_block([16], UE8M0)),
        ("tile_bf16", plain.per_block([2, 4], BF16)),
        ("cube_f16", plain.per_block([2, 2, 2], F16)),
        ("two_level_ue4m3", plain.per_block([8], UE4M3).per_tensor(F32)),
        ("two_level_column_f16", plain.per_block([4, 1], F16).per_tensor(F32)),
    ]
}

/// [`scalings`], taking turns through the stores.
pub fn sample(value: QuantValue) -> impl Iterator<Item = QuantScheme> {
    let stores = STORES.into_iter().cycle().skip(value as usize);
    scalings(value).into_iter().zip(stores).map(|((_, scheme), store)| scheme.with_store(store))
}

pub fn name(value: QuantValue) -> String {
    format!("{value:?}").to_lowercase()
}
