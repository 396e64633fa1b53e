//! Status codes, each thread's last error message, and [`ffi_guard`]. Every C function that returns
//! a status runs its body in `ffi_guard`, so that no panic unwinds into C.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use seqfeed_status::*;

const MAX_MESSAGE_BYTES: usize = 4096;

/// The result of a call. Every error is negative, and has a `seqfeed_error_message`. A later
/// release may add errors.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum seqfeed_status {
    /// The call succeeded.
    SEQFEED_OK = 0,
    /// The batch has no more changes, or the subscription no more events, or the feed wants no
    /// more rows.
    SEQFEED_DONE = 1,
    /// No event came in time.
    SEQFEED_TIMEOUT = 2,
    /// The chunk had no room for the change.
    SEQFEED_FULL = 3,
    /// The key has no row, or the table no collection.
    SEQFEED_ABSENT = 4,
    /// A pointer or a required callback is null.
    SEQFEED_ERR_NULL = -1,
    /// A size, a flag, an enum, a setting, a name or a seqno is out of range.
    SEQFEED_ERR_INVALID = -2,
    /// A key, a value or an array is over its limit.
    SEQFEED_ERR_TOO_LARGE = -3,
    /// The partition's number is out of range, or it has been deleted.
    SEQFEED_ERR_NO_PARTITION = -4,
    /// The partition to be created exists.
    SEQFEED_ERR_EXISTS = -5,
    /// A transaction is under way in the partition, or a write on the feed.
    SEQFEED_ERR_BUSY = -6,
    /// The partition is recovering: see `seqfeed_partition_wait_for_recovery`.
    SEQFEED_ERR_RECOVERING = -7,
    /// The engine could not read the partition from the store: see `seqfeed_partition_reopen`.
    SEQFEED_ERR_FENCED = -8,
    /// This copy of the partition is not the active one.
    SEQFEED_ERR_NOT_ACTIVE = -9,
    /// The engine is closed.
    SEQFEED_ERR_CLOSED = -10,
    /// A callback failed, or broke its contract.
    SEQFEED_ERR_STORE = -11,
    /// A position, a saved state or a feed's history is not as seqfeed wrote it.
    SEQFEED_ERR_DAMAGED = -12,
    /// A later release wrote the position, the saved state or the history.
    SEQFEED_ERR_NEWER_FORMAT = -13,
    /// The engine has as many subscriptions as it allows, or as many collections.
    SEQFEED_ERR_TOO_MANY = -14,
    /// Every remaining stream has delivered a rollback, and is waiting to be resumed.
    SEQFEED_ERR_MUST_RESUME = -15,
    /// The position is from a narrower filter, or answers no pending rollback.
    SEQFEED_ERR_POSITION = -16,
    /// The system refused a thread or a random seed.
    SEQFEED_ERR_SYSTEM = -17,
    /// A bug in seqfeed. Free the handle that was in use.
    SEQFEED_ERR_INTERNAL = -18,
    /// The table is not fed and must be, or the reverse, or the map refuses the table or the row.
    SEQFEED_ERR_REFUSED = -19,
    /// The commit or its sync failed, and it may or may not have happened.
    SEQFEED_ERR_IN_DOUBT = -20,
    /// A batch dropped a collection, and was freed without a call of
    /// `seqfeed_batch_next_collection`. The streams go on.
    SEQFEED_ERR_IGNORED_DROP = -21,
    /// `SEQFEED_EVENT_MISSING_VERSIONS` has not been answered with `seqfeed_accept_missing_versions`.
    SEQFEED_ERR_MISSING_VERSIONS = -22,
    /// The request is for every version or for old values, and the store does not keep them.
    SEQFEED_ERR_NO_HISTORY = -23,
}

/// An error status and its message.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct CallError {
    status: seqfeed_status,
    message: String,
}

pub(super) type Result<T> = std::result::Result<T, CallError>;

impl CallError {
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

    pub(super) fn status(&self) -> seqfeed_status {
        self.status
    }

    /// Saves the message as this thread's last, and returns the status.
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

/// Replaces this thread's message, and returns the old one. A thread whose thread-locals are being
/// destroyed can still call seqfeed, and then has no message.
pub(super) fn replace_message(message: Option<CString>) -> Option<CString> {
    MESSAGE.try_with(|slot| slot.replace(message)).ok()?
}

/// Runs the body of a C function, and turns an error or a panic into a status and a message.
#[inline]
pub(super) fn ffi_guard(body: impl FnOnce() -> Result<seqfeed_status>) -> seqfeed_status {
    catch_panic(body).unwrap_or_else(CallError::report)
}

#[inline]
pub(super) fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref().copied());
        Err(CallError::new(
            SEQFEED_ERR_INTERNAL,
            format_args!("seqfeed panicked: {}", message.unwrap_or("no message")),
        ))
    })
}

/// Returns the message of this thread's last error, in UTF-8. The message is never null, and is
/// valid until the thread next calls any other function of seqfeed.
///
/// Any thread. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn seqfeed_error_message() -> *const c_char {
    let message = MESSAGE.try_with(|slot| slot.borrow().as_deref().map(CStr::as_ptr));
    message.ok().flatten().unwrap_or(c"".as_ptr())
}

/// Records why a callback fails: `return seqfeed_store_fail("the disk is full");`. Copies up to 4
/// KiB of `message`, and returns `SEQFEED_ERR_STORE`.
///
/// The callback's thread. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_store_fail(message: *const c_char) -> seqfeed_status {
    ffi_guard(|| {
        // SAFETY: rule 1.
        Err(unsafe { store_error(message) }?)
    })
}

/// As `seqfeed_store_fail`, for a map's `apply` that has committed nothing and never will. Returns
/// `SEQFEED_ERR_REFUSED`. The write is aborted, and no partition has to recover.
///
/// The callback's thread. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqfeed_store_refuse(message: *const c_char) -> seqfeed_status {
    ffi_guard(|| {
        // SAFETY: rule 1.
        let cause = unsafe { store_error(message) }?;
        Err(CallError::new(SEQFEED_ERR_REFUSED, cause))
    })
}

/// Makes a store error from a C string. Fails if the string is null.
///
/// # Safety
///
/// Rule 1 must hold.
pub(super) unsafe fn store_error(message: *const c_char) -> Result<CallError> {
    if message.is_null() {
        return Err(CallError::null("message"));
    }
    // SAFETY: the caller upholds rule 1, and `message` is not null.
    let message = unsafe { CStr::from_ptr(message) };
    Ok(CallError::new(SEQFEED_ERR_STORE, message.to_string_lossy()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_message() -> String {
        replace_message(None).unwrap().into_string().unwrap()
    }

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(ffi_guard(|| panic!("at {}", 7)), SEQFEED_ERR_INTERNAL);
        assert_eq!(take_message(), "seqfeed panicked: at 7");
    }

    #[test]
    fn a_message_is_bounded_utf8_without_nuls() {
        ffi_guard(|| Err(CallError::invalid(format!("a\0{}", "é".repeat(5000)))));
        let message = take_message();
        assert!(message.starts_with("a\\0é"), "{message}");
        assert_eq!(message.len(), MAX_MESSAGE_BYTES - 1);
    }
}
