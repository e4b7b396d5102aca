//! A file's metadata.

use std::collections::BTreeMap;

/// Values by key. Those of a safetensors file are all strings.
pub type Metadata = BTreeMap<String, Value>;

/// Calls a macro with GGUF's number types: each one's variant, type and number.
macro_rules! with_number_types {
    ($then:ident) => {
        $then! {
            U8(u8) = 0, I8(i8) = 1, U16(u16) = 2, I16(i16) = 3, U32(u32) = 4, I32(i32) = 5,
            F32(f32) = 6, U64(u64) = 10, I64(i64) = 11, F64(f64) = 12
        }
    };
}
pub(crate) use with_number_types;

macro_rules! values {
    ($($name:ident($type:ty) = $id:literal),*) => {
        /// One value of the metadata.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("`", stringify!($type), "`.")] $name($type),)*
            /// `bool`.
            Bool(bool),
            /// Text.
            String(String),
            /// A string that is not UTF-8.
            Bytes(Vec<u8>),
            /// Values of one type.
            Array(Array),
        }

        /// Values of one type.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Array {
            $(#[doc = concat!("Of `", stringify!($type), "`.")] $name(Vec<$type>),)*
            /// Of `bool`.
            Bool(Vec<bool>),
            /// Of text.
            String(Vec<String>),
            /// Of strings, some of which are not UTF-8.
            Bytes(Vec<Vec<u8>>),
            /// Of arrays.
            Array(Vec<Array>),
        }

        impl Value {
            /// A number of any type.
            pub fn as_f64(&self) -> Option<f64> {
                match *self {
                    $(Self::$name(number) => Some(number as f64),)*
                    _ => None,
                }
            }
        }
    };
}
with_number_types!(values);

impl Value {
    /// An integer of any type that is not negative.
    pub fn as_usize(&self) -> Option<usize> {
        match *self {
            Self::U64(number) => number.try_into().ok(),
            Self::I64(number) => number.try_into().ok(),
            Self::F32(_) | Self::F64(_) => None,
            _ => (self.as_f64()? as i64).try_into().ok(),
        }
    }

    /// Text.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }
}
