//! DCP's flag fields. Retired bits have no name here, so a message that sets one is invalid.

use bitflags::bitflags;

bitflags! {
    /// How a value is encoded. Empty for plain bytes.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Datatype: u8 {
        /// The body is JSON.
        const JSON = 0x01;
        /// The whole value, extended attributes included, is compressed.
        const SNAPPY = 0x02;
        /// The uncompressed value starts with extended attributes.
        const XATTR = 0x04;
    }

    /// The options of a connection.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct OpenFlags: u32 {
        /// The receiver becomes a producer. Without this, it becomes a consumer.
        const PRODUCER = 0x001;
        /// Values keep their extended attributes.
        const INCLUDE_XATTRS = 0x004;
        /// Documents are sent without their bodies.
        const NO_VALUE = 0x008;
        /// Deletions are sent as version 2.
        const INCLUDE_DELETE_TIMES = 0x020;
        /// As `NO_VALUE`, which it excludes, but with the stored datatype.
        const NO_VALUE_KEEP_DATATYPE = 0x040;
        /// Deletions keep the user's extended attributes. Needs `INCLUDE_XATTRS`.
        const INCLUDE_DELETED_USER_XATTRS = 0x100;
        /// The first backfill leaves out deletions. Needs `PRODUCER`.
        const SKIP_BACKFILL_DELETIONS = 0x200;
    }

    /// The options of a stream.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct StreamFlags: u32 {
        /// The stream ends by making the consumer's copy the active one.
        const TAKEOVER = 0x001;
        /// The stream ends at the persisted seqno.
        const DISK_ONLY = 0x002;
        /// The stream ends at the high seqno.
        const TO_LATEST = 0x004;
        /// Only an active vbucket may serve the stream.
        const ACTIVE_ONLY = 0x010;
        /// The uuid must match even when the stream starts at zero.
        const STRICT_UUID = 0x020;
        /// The stream starts at the high seqno.
        const FROM_LATEST = 0x040;
        /// Purged tombstones are no reason to roll back.
        const IGNORE_PURGED_TOMBSTONES = 0x080;
        /// The producer is asked for its cache.
        const CACHE_TRANSFER = 0x100;
    }

    /// What kind of snapshot a marker starts.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct MarkerFlags: u32 {
        /// The snapshot comes from memory.
        const MEMORY = 0x01;
        /// The snapshot comes from storage.
        const DISK = 0x02;
        /// The snapshot starts a checkpoint.
        const CHECKPOINT = 0x04;
        /// The consumer answers the marker when it has applied the snapshot.
        const ACK = 0x08;
        /// The snapshot holds every version of its keys.
        const HISTORY = 0x10;
        /// A key may appear in the snapshot more than once.
        const MAY_DUPLICATE_KEYS = 0x20;
    }
}
