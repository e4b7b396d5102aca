//! Why the tensors of a layer are not put together.

use crate::{Error, Result};

#[derive(Clone)]
pub enum Refusal {
    /// It may be sound, in a variant that is not read. Its tensors stay on the list.
    Unread(String),
    Damaged(Error),
}

pub type Outcome<T> = Result<T, Refusal>;

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Damaged(error)
    }
}

pub fn damaged(problem: String) -> Refusal {
    Error::InvalidData(problem).into()
}
