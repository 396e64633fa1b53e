//! A store's errors. Every call from the engine to the store goes through [`call_host`], so that a
//! panic there becomes a [`StoreError`] and does not unwind through the engine.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::sync::Arc;

/// Any error that the host returns.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// A call to the [`Store`](super::Store) did not succeed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum StoreError {
    /// The store returned this error, which is also the [source](Error::source).
    Failed(Arc<dyn Error + Send + Sync>),
    /// The store panicked with this message.
    Panicked(String),
    /// The store returned something that its contract rules out.
    BrokeContract(String),
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(_) => f.write_str("the store failed"),
            Self::Panicked(message) => write!(f, "the store panicked: {message}"),
            Self::BrokeContract(fault) => write!(f, "the store broke its contract: {fault}"),
        }
    }
}

// A derived `source` would return the `Arc`, which cannot be downcast to the host's error.
impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Failed(cause) => Some(&**cause),
            Self::Panicked(_) | Self::BrokeContract(_) => None,
        }
    }
}

/// Returns the message of any error, followed by those of its causes, with colons between.
pub(crate) fn with_causes(error: &dyn Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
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
