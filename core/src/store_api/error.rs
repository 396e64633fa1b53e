//! A store's errors. Every call from the engine to the store goes through [`call_host`], so that a
//! panic there becomes a [`StoreError`] and does not unwind through the engine.

use std::any::Any;
use std::error::Error;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::sync::Arc;

/// Any error that the host returns.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// A call to the [`Store`](super::Store) did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The store returned this error.
    #[error("the store failed: {0}")]
    Failed(Arc<dyn Error + Send + Sync>),
    /// The store panicked with this message.
    #[error("the store panicked: {0}")]
    Panicked(String),
    /// The store returned something that its contract rules out.
    #[error("the store broke its contract: {0}")]
    BrokeContract(String),
}

/// Calls the host's code, and turns its error or its panic into a [`StoreError`].
pub(crate) fn call_host<T>(call: impl FnOnce() -> Result<T, BoxError>) -> Result<T, StoreError> {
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

/// A box for a host's object, such as a view. A panic in its destructor is caught and logged.
pub(crate) struct HostBox<T: ?Sized>(Option<Box<T>>);

impl<T: ?Sized> HostBox<T> {
    pub(crate) fn new(object: Box<T>) -> Self {
        Self(Some(object))
    }
}

impl<T: ?Sized> Deref for HostBox<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("taken only in the drop")
    }
}

impl<T: ?Sized> DerefMut for HostBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("taken only in the drop")
    }
}

impl<T: ?Sized> Drop for HostBox<T> {
    fn drop(&mut self) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.0 = None)) {
            tracing::error!(message = ?message_of(&*panic), "a destructor of the store's panicked");
        }
    }
}
