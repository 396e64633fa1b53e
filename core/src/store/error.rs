//! How a store fails, and the guard that keeps its failures from going further.

use std::any::Any;
use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::sync::Arc;

/// Any error of the host's.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// A call to the [`Store`](super::Store) did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// It returned this error.
    #[error("the store failed: {0}")]
    Failed(Arc<dyn Error + Send + Sync>),
    /// It panicked with this message.
    #[error("the store panicked: {0}")]
    Panicked(String),
    /// It gave an answer that its contract rules out.
    #[error("the store broke its contract: {0}")]
    BrokeContract(String),
}

/// Runs the host's code.
pub(crate) fn guard<T>(call: impl FnOnce() -> Result<T, BoxError>) -> Result<T, StoreError> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| StoreError::Failed(error.into())),
        Err(panic) => Err(StoreError::Panicked(message_of(&*panic).to_owned())),
    }
}

fn message_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted
        .or(panic.downcast_ref().copied())
        .unwrap_or("no message")
}
