//! A format's description as a constant or as a value.
//!
//! Code that takes any `Deref` to a description is compiled for each format when it gets a constant,
//! and once for all of them when it gets a reference.

use core::marker::PhantomData;
use core::ops::Deref;

use crate::format::codebook::spec::{CodebookCodec, CodebookSpec};
use crate::format::{Described, Spec};

macro_rules! constants {
    ($($name:ident: $source:ident => $spec:ty,)*) => {$(
        pub struct $name<C>(PhantomData<fn() -> C>);

        impl<C> $name<C> {
            pub const SPEC: Self = Self(PhantomData);
        }

        impl<C> Clone for $name<C> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<C> Copy for $name<C> {}

        impl<C: $source> Deref for $name<C> {
            type Target = $spec;

            #[inline(always)]
            fn deref(&self) -> &$spec {
                const { &C::SPEC }
            }
        }
    )*};
}

constants! {
    Known: Described => Spec,
    KnownCodebook: CodebookCodec => CodebookSpec,
}

pub trait HasSpec: Deref<Target = Spec> + Copy {}
impl<S: Deref<Target = Spec> + Copy> HasSpec for S {}

pub trait HasCodebookSpec: Deref<Target = CodebookSpec> + Copy {}
impl<S: Deref<Target = CodebookSpec> + Copy> HasCodebookSpec for S {}

/// Evaluates an expression with a constant description, or with a reference to it if the instruction
/// set has [one copy](super::isa::Isa::ONE_COPY) for all formats. What it calls must not be inlined.
macro_rules! with_spec {
    ($isa:ty, $known:expr, $spec:ident => $body:expr) => {
        if const { <$isa as $crate::cpu::isa::Isa>::ONE_COPY } {
            let $spec = &*$known;
            $body
        } else {
            let $spec = $known;
            $body
        }
    };
}
pub(super) use with_spec;
