//! Hands every op that is not quantized to the inner backend.

// A provided method left out here would quietly replace the inner backend's own fast one.
#![deny(clippy::missing_trait_methods)]

mod device;
mod modules;
mod tensors;

/// Forwards trait methods, listed after the signature that they share.
///
/// `=> Name { fields }` rebuilds a result that is generic over the backend.
macro_rules! forward {
    ($($args:tt -> $output:ty { $($name:ident)* $(=> $result:ident { $($field:ident)* })? })*) => {
        $(forward!(@group $args, $output, [$($result $($field)*)?], $($name)*);)*
    };
    (@group $args:tt, $output:ty, $rebuild:tt, $($name:ident)*) => {
        $(forward!(@one $name $args, $output, $rebuild);)*
    };
    (@one $name:ident ($($arg:ident: $type:ty),*), $output:ty, []) => {
        fn $name($($arg: $type),*) -> $output {
            B::$name($($arg),*)
        }
    };
    (@one $name:ident ($($arg:ident: $type:ty),*), $output:ty, [$result:ident $($field:ident)*]) => {
        fn $name($($arg: $type),*) -> $output {
            let $result { $($field),* } = B::$name($($arg),*);
            $result { $($field),* }
        }
    };
}
use forward;
