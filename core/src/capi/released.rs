//! What compiled programs rely on: the place of each field, and the value of each constant.
//!
//! A new field must be listed here. It starts at the size that its struct had, never in the padding
//! before that, which older programs do not set. That size then joins `SHORTER_SIZES`.

use std::mem::offset_of;

use super::args::seqfeed_bytes;
use super::change::{seqfeed_change, seqfeed_op::*};
use super::engine::seqfeed_config;
use super::position::seqfeed_position_info;
use super::request::*;
use super::status::seqfeed_status::*;
use super::store::{seqfeed_store, seqfeed_view};
use super::subscription::{seqfeed_end_reason::*, seqfeed_event, seqfeed_event_kind::*};
use super::transaction::seqfeed_durability::*;

macro_rules! layouts {
    ($($name:ident, $size:literal: $($field:ident $offset:literal)*;)*) => {$(
        let _has_no_other_field = |$name { $($field: _),* }: $name| ();
        assert_eq!(size_of::<$name>(), $size, stringify!($name));
        $(assert_eq!(offset_of!($name, $field), $offset, stringify!($name.$field));)*
    )*};
}

macro_rules! values {
    ($($name:ident = $value:literal),* $(,)?) => {
        $(assert_eq!($name as i64, $value, stringify!($name));)*
    };
}

#[test]
#[cfg(target_pointer_width = "64")]
fn no_field_has_moved() {
    layouts! {
        seqfeed_bytes, 16: data 0 len 8;
        seqfeed_change, 88: size 0 key 8 value 24 seqno 40 op 48 collection 52 cas 56 revision 64
            flags 72 expiry 76 datatype 80;
        seqfeed_config, 48: size 0 partitions 8 backfill_threads 12 memory_budget_bytes 16
            max_subscriptions 24 view_timeout_ms 32 look_interval_us 36 add_partitions 40;
        seqfeed_event, 40: size 0 batch 8 seqno 16 kind 24 partition 28 end_reason 32 consistent 36
            compacted 37;
        seqfeed_position_info, 24: size 0 seqno 8 partition 16 consistent 20;
        seqfeed_request, 88: size 0 positions 8 position_count 16 flags 24 partitions 32
            partition_count 40 until 48 key_prefix 56 collections 72 collection_count 80;
        seqfeed_store, 80: size 0 context 8 load_state 16 save_state 24 sync 32 open_view 40
            scan 48 close_view 56 purge 64 clear 72;
        seqfeed_view, 32: size 0 handle 8 high_seqno 16 purge_seqno 24;
    }
}

#[test]
fn no_constant_has_changed() {
    values! {
        SEQFEED_OK = 0, SEQFEED_DONE = 1, SEQFEED_TIMEOUT = 2, SEQFEED_FULL = 3,
        SEQFEED_ERR_NULL = -1, SEQFEED_ERR_INVALID = -2, SEQFEED_ERR_TOO_LARGE = -3,
        SEQFEED_ERR_NO_PARTITION = -4, SEQFEED_ERR_EXISTS = -5, SEQFEED_ERR_BUSY = -6,
        SEQFEED_ERR_RECOVERING = -7, SEQFEED_ERR_FENCED = -8, SEQFEED_ERR_NOT_ACTIVE = -9,
        SEQFEED_ERR_CLOSED = -10, SEQFEED_ERR_STORE = -11, SEQFEED_ERR_DAMAGED = -12,
        SEQFEED_ERR_NEWER_FORMAT = -13, SEQFEED_ERR_TOO_MANY = -14, SEQFEED_ERR_MUST_RESUME = -15,
        SEQFEED_ERR_POSITION = -16, SEQFEED_ERR_SYSTEM = -17, SEQFEED_ERR_INTERNAL = -18,

        SEQFEED_OP_PUT = 1, SEQFEED_OP_DELETE = 2, SEQFEED_OP_EXPIRE = 3,

        SEQFEED_SYNCED = 1, SEQFEED_BUFFERED = 2,

        SEQFEED_EVENT_NONE = 0, SEQFEED_EVENT_BATCH = 1, SEQFEED_EVENT_ROLLBACK = 2,
        SEQFEED_EVENT_END = 3,

        SEQFEED_END_NONE = 0, SEQFEED_END_REACHED = 1, SEQFEED_END_DELETED = 2,
        SEQFEED_END_CLOSED = 3, SEQFEED_END_OTHER = 4,

        SEQFEED_FROM_NOW = 1, SEQFEED_UNTIL_NOW = 2, SEQFEED_LATEST_ONLY = 4,
        SEQFEED_INCLUDE_BUFFERED = 8,
    }
}
