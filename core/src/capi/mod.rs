//! The C interface, built on the public API alone. `include/seqfeed.h` is generated from it, so
//! items have their C names, and their doc comments are written for the header.
//!
//! A handle arrives as a reference or a box, which makes most of this safe code. The rest relies
//! on what the header asks of its callers:
//!
//! 1. A pointer is null or valid for the whole call. A struct has as many bytes as its `size`
//!    says, and an array as many elements as its count, all initialised. Outputs do not overlap.
//! 2. A handle is not used after the call that frees it. Only an engine or a feed is used by two
//!    threads at once, and a write stays on its thread.
//! 3. Callbacks can be called with their context, from any threads, and do not unwind. That lasts
//!    until a store's engine or a map's feed has been freed, or a waker has been released.
//!
//! C can put any number in an enum, so an enum that comes from C is a `MaybeUninit`, which the
//! header shows as the plain type.

#![allow(unsafe_code)]
#![allow(non_camel_case_types, reason = "the names are the header's")]
#![allow(unreachable_pub, reason = "cbindgen exports only what is `pub`")]

// Each module uses only those before it.
mod status;

mod error_mapping;

mod args;

mod change;
mod limits;
mod position;

mod callback;
mod rows;
mod sinks;

mod map;
mod store;

mod engine;
mod options;

mod feed;
mod stats;

mod transaction;
mod watermark;

mod write;

mod batch;
mod request;
mod waker;

mod subscription;

#[cfg(feature = "testing")]
mod conformance;

/// The header allows a handle to move between threads, and an engine or a feed to be shared.
const _: () = {
    const fn assert_send<T: Send>() {}
    const fn assert_send_sync<T: Send + Sync>() {}
    assert_send_sync::<engine::seqfeed_engine>();
    assert_send_sync::<feed::seqfeed_feed>();
    assert_send::<transaction::seqfeed_txn>();
    assert_send::<watermark::seqfeed_sync_point>();
    assert_send::<subscription::seqfeed_subscription>();
    assert_send::<batch::seqfeed_batch>();
};
