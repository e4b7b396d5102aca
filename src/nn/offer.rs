//! Lets a mapper at a value that is no parameter.
//!
//! Burn shows a mapper parameters and never whole layers, and a packed weight is no parameter. So
//! each layer puts its weight in a thread-local slot and announces it by entering a marker module.
//! Other mappers see an empty module.

use std::any::Any;
use std::cell::Cell;

use burn::module::ModuleMapper;

thread_local! {
    static OFFERED: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) };
}

pub trait Offered: Any {
    /// The type of the marker module that announces one.
    const MARKER: &str;
}

pub fn offer<T: Offered>(value: T, name: &str, mapper: &mut impl ModuleMapper) -> T {
    let outer = OFFERED.replace(Some(Box::new(value)));
    mapper.enter_module(name, T::MARKER);
    mapper.exit_module(name, T::MARKER);
    let value = OFFERED.replace(outer).and_then(|value| value.downcast().ok());
    *value.expect("the walker puts it back")
}

/// Lets `edit` at what is on offer, if a mapper that enters a module of this type has met a `T`.
pub fn with_offered<T: Offered>(container_type: &str, edit: impl FnOnce(&mut T)) {
    if container_type == T::MARKER {
        let mut value = OFFERED.take().expect("a marker announces a value");
        edit(value.downcast_mut().expect("the marker names its type"));
        OFFERED.set(Some(value));
    }
}
