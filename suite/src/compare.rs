//! Comparisons that say what was expected and what was got.

use core::fmt::Debug;

use crate::dense::{Dense, coordinates};

#[track_caller]
pub fn assert_same<T: Debug + PartialEq>(what: &str, got: T, expected: T) {
    assert!(got == expected, "{what}: expected {expected:?}, got {got:?}");
}

#[track_caller]
pub fn assert_same_bytes(got: &[u8], expected: &[u8]) {
    assert_same("the length of the data", got.len(), expected.len());
    if let Some(at) = got.iter().zip(expected).position(|(got, expected)| got != expected) {
        assert_same(&format!("byte {at} of the data"), got[at], expected[at]);
    }
}

/// Bit for bit.
#[track_caller]
pub fn assert_same_values(got: &Dense, expected: &Dense) {
    assert_same("the shape", &got.dims, &expected.dims);
    for (index, (got_value, value)) in got.items.iter().zip(&expected.items).enumerate() {
        assert!(
            got_value.to_bits() == value.to_bits(),
            "the value at {:?}: expected {value:?}, got {got_value:?}",
            coordinates(&got.dims, index)
        );
    }
}

/// `allowed` gives the distance allowed at each row-major index.
#[track_caller]
pub fn assert_near(got: &[f32], expected: &[f32], allowed: impl Fn(usize) -> f32) {
    assert_same("the number of values", got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        let allowed = allowed(index);
        assert!(
            (got - expected).abs() <= allowed,
            "value {index}: expected {expected:?} ± {allowed:?}, got {got:?}"
        );
    }
}
