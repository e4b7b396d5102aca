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
