//! Status codes, the thread's last message, and the guard at every entry.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{
    AdminError, DecodeError, OpenError, RecvError, ResumeError, StageError, SubscribeError,
    Unavailable, UnknownPartition,
};
use seqfeed_status::*;

const MAX_MESSAGE_BYTES: usize = 4096;

/// What a call came to. Every error is negative, and has a `seqfeed_error_message`. A later
/// release may add errors, and gives a function no other new status.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum seqfeed_status {
    /// It succeeded.
    SEQFEED_OK = 0,
    /// The batch or the subscription has no more to give.
    SEQFEED_DONE = 1,
    /// No event came in time.
    SEQFEED_TIMEOUT = 2,
    /// The chunk had no room for the change.
    SEQFEED_FULL = 3,
    /// A pointer or a required callback is null.
    SEQFEED_ERR_NULL = -1,
    /// A size, a flag, an enum, a setting or a seqno is out of range.
    SEQFEED_ERR_INVALID = -2,
    /// A key, a value or an array is over its limit.
    SEQFEED_ERR_TOO_LARGE = -3,
    /// The partition's number is out of range, or it has been deleted.
    SEQFEED_ERR_NO_PARTITION = -4,
    /// The partition to be created exists.
    SEQFEED_ERR_EXISTS = -5,
    /// A transaction is under way in the partition.
    SEQFEED_ERR_BUSY = -6,
    /// The partition is recovering: see `seqfeed_partition_wait_for_recovery`.
    SEQFEED_ERR_RECOVERING = -7,
    /// The store could not say what the partition holds: see `seqfeed_partition_reopen`.
    SEQFEED_ERR_FENCED = -8,
    /// This copy of the partition is not the active one.
    SEQFEED_ERR_NOT_ACTIVE = -9,
    /// The engine is closed.
    SEQFEED_ERR_CLOSED = -10,
    /// A callback failed, or broke its contract.
    SEQFEED_ERR_STORE = -11,
    /// A position or a saved state is not as seqfeed wrote it.
    SEQFEED_ERR_DAMAGED = -12,
    /// A later release wrote the position or the saved state.
    SEQFEED_ERR_NEWER_FORMAT = -13,
    /// The engine has as many subscriptions as it allows.
    SEQFEED_ERR_TOO_MANY = -14,
    /// Every stream that is left has been told to roll back, and waits to be resumed.
    SEQFEED_ERR_MUST_RESUME = -15,
    /// The position is from a narrower filter, or answers no pending rollback.
    SEQFEED_ERR_POSITION = -16,
    /// The system refused a thread or a random seed.
    SEQFEED_ERR_SYSTEM = -17,
    /// A bug in seqfeed. Free the handle that was in use.
    SEQFEED_ERR_INTERNAL = -18,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct Error {
    status: seqfeed_status,
    message: String,
}

pub(super) type Result<T> = std::result::Result<T, Error>;

impl Error {
    #[cold]
    pub(super) fn new(status: seqfeed_status, message: impl Display) -> Self {
        let message = message.to_string();
        Self { status, message }
    }

    pub(super) fn null(name: &str) -> Self {
        Self::new(SEQFEED_ERR_NULL, format_args!("`{name}` is null"))
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(SEQFEED_ERR_INVALID, message)
    }

    #[cold]
    fn report(self) -> seqfeed_status {
        let mut message = self.message.replace('\0', "\\0");
        while message.len() > MAX_MESSAGE_BYTES {
            message.pop();
        }
        replace_message(CString::new(message).ok());
        self.status
    }
}

thread_local! {
    static MESSAGE: RefCell<Option<CString>> = const { RefCell::new(None) };
}

/// A thread whose locals are being destroyed can still call in, and then has no message.
pub(super) fn replace_message(message: Option<CString>) -> Option<CString> {
    MESSAGE.try_with(|slot| slot.replace(message)).ok()?
}

/// Runs the body of a function of the interface.
#[inline]
pub(super) fn enter(body: impl FnOnce() -> Result<seqfeed_status>) -> seqfeed_status {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref().copied());
        Err(Error::new(
            SEQFEED_ERR_INTERNAL,
            format_args!("seqfeed panicked: {}", message.unwrap_or("no message")),
        ))
    });
    result.unwrap_or_else(Error::report)
}

/// The message of this thread's last error, in UTF-8. It is never null, and lasts until the thread
/// next calls any other function of seqfeed.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_error_message() -> *const c_char {
    let message = MESSAGE.try_with(|slot| slot.borrow().as_deref().map(CStr::as_ptr));
    message.ok().flatten().unwrap_or(c"".as_ptr())
}

/// Says why a callback fails: `return seqfeed_store_fail("the disk is full");`. Copies up to 4 KiB
/// of `message`, and returns `SEQFEED_ERR_STORE`.
///
/// The callback's thread. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_store_fail(message: *const c_char) -> seqfeed_status {
    enter(|| {
        // SAFETY: rule 1.
        Err(unsafe { store_error(message) }?)
    })
}

/// # Safety
///
/// Rule 1.
pub(super) unsafe fn store_error(message: *const c_char) -> Result<Error> {
    if message.is_null() {
        return Err(Error::null("message"));
    }
    // SAFETY: by the contract, and it is not null.
    let message = unsafe { CStr::from_ptr(message) };
    Ok(Error::new(SEQFEED_ERR_STORE, message.to_string_lossy()))
}

impl From<UnknownPartition> for Error {
    fn from(error: UnknownPartition) -> Self {
        Self::new(SEQFEED_ERR_NO_PARTITION, error)
    }
}

impl From<Unavailable> for Error {
    fn from(error: Unavailable) -> Self {
        let status = match error {
            Unavailable::Busy { .. } => SEQFEED_ERR_BUSY,
            Unavailable::Recovering { .. } => SEQFEED_ERR_RECOVERING,
            Unavailable::Fenced { .. } => SEQFEED_ERR_FENCED,
            Unavailable::Absent { .. } => SEQFEED_ERR_NO_PARTITION,
            Unavailable::Closed => SEQFEED_ERR_CLOSED,
            _ => SEQFEED_ERR_NOT_ACTIVE,
        };
        Self::new(status, error)
    }
}

impl From<StageError> for Error {
    fn from(error: StageError) -> Self {
        match error {
            StageError::TooLarge(_) => Self::new(SEQFEED_ERR_TOO_LARGE, error),
            StageError::SyncWriteInProgress => Self::new(SEQFEED_ERR_BUSY, error),
            _ => Self::invalid(error),
        }
    }
}

impl From<AdminError> for Error {
    fn from(error: AdminError) -> Self {
        match error {
            AdminError::Unknown(error) => error.into(),
            AdminError::Unavailable(error) => error.into(),
            AdminError::Exists(_) => Self::new(SEQFEED_ERR_EXISTS, error),
            AdminError::Store(_) => Self::new(SEQFEED_ERR_STORE, error),
            _ => Self::invalid(error),
        }
    }
}

fn status_of(error: &DecodeError) -> seqfeed_status {
    match error {
        DecodeError::NewerFormat(_) => SEQFEED_ERR_NEWER_FORMAT,
        _ => SEQFEED_ERR_DAMAGED,
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::new(status_of(&error), error)
    }
}

impl From<OpenError> for Error {
    fn from(error: OpenError) -> Self {
        let status = match &error {
            OpenError::Store(_) => SEQFEED_ERR_STORE,
            OpenError::State { cause, .. } => status_of(cause),
            OpenError::System(_) => SEQFEED_ERR_SYSTEM,
            _ => SEQFEED_ERR_INVALID,
        };
        Self::new(status, error)
    }
}

impl From<SubscribeError> for Error {
    fn from(error: SubscribeError) -> Self {
        match error {
            SubscribeError::Unknown(error) => error.into(),
            SubscribeError::Unavailable(error) => error.into(),
            SubscribeError::WiderFilter(_) => Self::new(SEQFEED_ERR_POSITION, error),
            SubscribeError::Incomplete(_) => Self::new(SEQFEED_ERR_BUSY, error),
            SubscribeError::TooMany(_) => Self::new(SEQFEED_ERR_TOO_MANY, error),
            SubscribeError::TooLarge(_) | SubscribeError::Collections(_) => {
                Self::new(SEQFEED_ERR_TOO_LARGE, error)
            }
        }
    }
}

impl From<RecvError> for Error {
    fn from(error: RecvError) -> Self {
        match error {
            RecvError::MustResume(_) => Self::new(SEQFEED_ERR_MUST_RESUME, error),
            RecvError::Closed { .. } => Self::new(SEQFEED_ERR_CLOSED, error),
            _ => Self::new(SEQFEED_ERR_STORE, error),
        }
    }
}

impl From<ResumeError> for Error {
    fn from(error: ResumeError) -> Self {
        Self::new(SEQFEED_ERR_POSITION, error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_message() -> String {
        replace_message(None).unwrap().into_string().unwrap()
    }

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(enter(|| panic!("at {}", 7)), SEQFEED_ERR_INTERNAL);
        assert_eq!(take_message(), "seqfeed panicked: at 7");
    }

    #[test]
    fn a_message_is_bounded_utf8_without_nuls() {
        enter(|| Err(Error::invalid(format!("a\0{}", "é".repeat(5000)))));
        let message = take_message();
        assert!(message.starts_with("a\\0é"), "{message}");
        assert_eq!(message.len(), MAX_MESSAGE_BYTES - 1);
    }
}
