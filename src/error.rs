//! Errors where Burn's traits have none to return.

use crate::Result;

/// For the calls that follow Burn's own in having no error to return.
#[track_caller]
pub(crate) fn or_panic<T>(result: Result<T>, operation: &str) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{operation}: {error}"),
    }
}

/// What a panic said.
pub(crate) fn panic_message(payload: &(dyn core::any::Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or(payload.downcast_ref().copied()).unwrap_or("an op panicked").to_owned()
}
