//! The C form of a [`Waker`], which a subscription polls with in place of blocking.
//!
//! A writer calls a waker without a lock, so a call may still be under way once its subscription
//! has been freed. The host therefore learns from `release` when the last reference has gone.

use std::ffi::c_void;
use std::task::{Wake, Waker};

use super::args::{SizePrefixed, read_struct, required};
use super::callback::Closer;
use super::status::Result;
use crate::sync::Arc;

/// How a subscription tells an event loop that it may have an event.
///
/// Both callbacks run on any thread: a writer's, inside its commit, publish or sync; one of the
/// engine's; or the subscriber's own, inside a call. They may run under the host's write lock, and
/// `wake` on several threads at once. They must not block, throw or call seqfeed. `wake` should
/// only signal the loop, such as by writing to an eventfd.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct seqfeed_waker {
    pub size: usize,
    /// The host's pointer, which may be null. It is in use until `release` is called.
    pub context: *mut c_void,
    /// Asks for `seqfeed_recv` to be called again, which may yet find nothing.
    pub wake: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// Called once, after the last `wake` has returned. If a writer is inside `wake`, that can be
    /// after the subscription has been freed. It may be null, if `context` outlives every writer
    /// and the engine.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
}

// SAFETY: the struct is `repr(C)`, and `size` is first.
unsafe impl SizePrefixed for seqfeed_waker {}

impl seqfeed_waker {
    /// # Safety
    ///
    /// Rules 1 and 3 must hold.
    pub(super) unsafe fn from_c(waker: *const Self) -> Result<Waker> {
        // SAFETY: the caller upholds rule 1.
        let callbacks = unsafe { read_struct(waker, "waker") }?;
        let wake = required(callbacks.wake, "waker.wake")?;
        let context = callbacks.context;
        // SAFETY: the caller upholds rule 3, and `wake` cannot be called once this is dropped.
        let _releaser = (callbacks.release).map(|release| unsafe { Closer::new(release, context) });
        Ok(Arc::new(CallbackWaker {
            wake,
            context,
            _releaser,
        })
        .into())
    }
}

struct CallbackWaker {
    wake: unsafe extern "C" fn(*mut c_void),
    context: *mut c_void,
    _releaser: Option<Closer>,
}

// SAFETY: rule 3.
unsafe impl Send for CallbackWaker {}
// SAFETY: rule 3.
unsafe impl Sync for CallbackWaker {}

impl Wake for CallbackWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // SAFETY: rule 3, and `release` has not been called.
        unsafe { (self.wake)(self.context) }
    }
}
