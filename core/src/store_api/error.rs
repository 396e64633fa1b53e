//! How a store fails, and the guard that keeps its failures from going further.

use std::any::Any;
use std::error::Error;
use std::ops::{Deref, DerefMut};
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

/// An object of the host's, whose destructor is the host's code too.
pub(crate) struct Guarded<T: ?Sized>(Option<Box<T>>);

impl<T: ?Sized> Guarded<T> {
    pub(crate) fn new(object: Box<T>) -> Self {
        Self(Some(object))
    }
}

impl<T: ?Sized> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("taken only in the drop")
    }
}

impl<T: ?Sized> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("taken only in the drop")
    }
}

impl<T: ?Sized> Drop for Guarded<T> {
    fn drop(&mut self) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.0 = None)) {
            tracing::error!(message = ?message_of(&*panic), "a destructor of the store's panicked");
        }
    }
}
