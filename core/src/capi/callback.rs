//! Runs one of the host's callbacks, for the modules that wrap a table of them. A callback that returns
//! an unexpected number has failed, and the thread's last message is taken as the cause.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::args::{enum_value, required};
use super::status::{CallError, Result, replace_message, seqfeed_status, seqfeed_status::*};

/// Runs a callback, which succeeds by returning one of `expected`. An error has the status
/// `SEQFEED_ERR_REFUSED` if the callback returned that.
pub(super) fn run_callback<F>(
    name: &str,
    callback: Option<F>,
    expected: &[seqfeed_status],
    invoke: impl FnOnce(F) -> MaybeUninit<seqfeed_status>,
) -> Result<seqfeed_status> {
    let callback = required(callback, name)?;
    // Clear the message, so that an earlier error is not taken for the cause of this one.
    replace_message(None);
    // SAFETY: `seqfeed_status` is `repr(i32)`, and the callback has returned one.
    let number = unsafe { enum_value(invoke(callback)) };
    let status = expected.iter().find(|&&status| status as i32 == number);
    status.copied().ok_or_else(|| {
        let message = match replace_message(None) {
            Some(message) => format!("in `{name}`, {}", message.to_string_lossy()),
            None => format!("`{name}` returned {number}"),
        };
        match number == SEQFEED_ERR_REFUSED as i32 {
            true => CallError::new(SEQFEED_ERR_REFUSED, message),
            false => CallError::new(SEQFEED_ERR_STORE, message),
        }
    })
}

/// Gives a context back to the host when it is dropped.
pub(super) struct Closer {
    close: unsafe extern "C" fn(*mut c_void),
    pub(super) context: *mut c_void,
}

impl Closer {
    /// # Safety
    ///
    /// Rule 3 must hold until the result is dropped, and `context` must not be used after that.
    pub(super) unsafe fn new(
        close: unsafe extern "C" fn(*mut c_void),
        context: *mut c_void,
    ) -> Self {
        Self { close, context }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        // SAFETY: the caller of `new` has guaranteed it.
        unsafe { (self.close)(self.context) }
    }
}
