//! DCP's opcodes, statuses and stream end reasons. A number that has no name here is kept as it is,
//! so that the receiver can still answer it or log it.

use std::fmt;

/// Defines a numeric type with named constants, whose `Debug` prints the name if there is one.
macro_rules! open_code {
    ($(#[$doc:meta])* $type:ident($repr:ty) {
        $($(#[$name_doc:meta])* $name:ident = $code:literal,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $type(pub $repr);

        impl $type {
            $($(#[$name_doc])* pub const $name: Self = Self($code);)*
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => f.write_str(stringify!($name)),)*
                    Self(code) => write!(f, "{}({code:#04x})", stringify!($type)),
                }
            }
        }
    };
}

open_code! {
    /// What a message asks for or answers, by its number on the wire.
    Opcode(u8) {
        /// Reads a document.
        GET = 0x00,
        /// Writes a document.
        SET = 0x01,
        /// Writes a document that does not exist.
        ADD = 0x02,
        /// Writes a document that exists.
        REPLACE = 0x03,
        /// Deletes a document.
        DELETE = 0x04,
        /// Ends the connection.
        QUIT = 0x07,
        /// Checks that a client's connection is alive.
        PING = 0x0a,
        /// Asks for the server's version.
        VERSION = 0x0b,
        /// Lists a group of statistics.
        STAT = 0x10,
        /// Agrees on features.
        HELLO = 0x1f,
        /// Lists the ways to log in.
        SASL_MECHANISMS = 0x20,
        /// Starts a login.
        SASL_AUTH = 0x21,
        /// Continues a login.
        SASL_STEP = 0x22,
        /// Gives a partition a role.
        SET_ROLE = 0x3d,
        /// Asks for a partition's role.
        GET_ROLE = 0x3e,
        /// Lists every partition's high seqno.
        GET_ALL_SEQNOS = 0x48,
        /// Makes the receiver a producer or a consumer.
        OPEN = 0x50,
        /// Tells a consumer to request a stream.
        ADD_STREAM = 0x51,
        /// Stops a stream.
        CLOSE_STREAM = 0x52,
        /// Starts a stream.
        STREAM_REQUEST = 0x53,
        /// Fetches a failover log.
        FAILOVER_LOG = 0x54,
        /// A stream's last message.
        STREAM_END = 0x55,
        /// Starts a snapshot.
        SNAPSHOT_MARKER = 0x56,
        /// A new value.
        MUTATION = 0x57,
        /// A deleted key.
        DELETION = 0x58,
        /// An expired key.
        EXPIRATION = 0x59,
        /// Is no longer part of the protocol, and is refused.
        FLUSH = 0x5a,
        /// A step of a takeover.
        SET_VBUCKET_STATE = 0x5b,
        /// Checks that a DCP connection is alive. Key-value clients use `PING` instead.
        NOOP = 0x5c,
        /// Returns flow-control credit.
        BUFFER_ACK = 0x5d,
        /// Changes a setting of the connection.
        CONTROL = 0x5e,
        /// A change to collections or scopes.
        SYSTEM_EVENT = 0x5f,
        /// Proposes a synchronous write.
        PREPARE = 0x60,
        /// Acknowledges prepares.
        SEQNO_ACK = 0x61,
        /// Makes a prepare visible.
        COMMIT = 0x62,
        /// Withdraws a prepare.
        ABORT = 0x63,
        /// Moves a stream past changes that it does not carry.
        SEQNO_ADVANCED = 0x64,
        /// Starts or ends an out-of-order snapshot.
        OSO_SNAPSHOT = 0x65,
        /// Chooses the bucket that later requests are for.
        SELECT_BUCKET = 0x89,
        /// Asks how far a partition has been written and persisted.
        OBSERVE_SEQNO = 0x91,
        /// Asks which node has which partition.
        CLUSTER_CONFIG = 0xb5,
        /// Lists the collections.
        MANIFEST = 0xba,
        /// Finds a collection by name.
        COLLECTION_ID = 0xbb,
        /// Carries a partition's named subscribers to a replica. This is seqfeed's extension.
        SUBSCRIBERS = 0xe7,
        /// Fetches the keys that a replica needs to roll back. This is seqfeed's extension.
        REPAIR = 0xe8,
        /// Carries one end's report on its copy of a partition. This is seqfeed's extension.
        REPORT = 0xe9,
        /// Asks what the statuses mean.
        ERROR_MAP = 0xfe,
    }
}

impl Opcode {
    /// Returns how much of the flow-control window a request of `wire_len` bytes takes, or zero if
    /// this opcode is not counted. Responses never are.
    #[doc(hidden)]
    #[inline]
    pub fn credit(self, wire_len: usize) -> u32 {
        let bytes = u32::try_from(wire_len).unwrap_or(u32::MAX);
        match self {
            // Couchbase counts two bytes that it does not send, and both ends must agree.
            Self::PREPARE => bytes.saturating_add(2),
            Self::STREAM_END
            | Self::SNAPSHOT_MARKER
            | Self::MUTATION
            | Self::DELETION
            | Self::EXPIRATION
            | Self::SET_VBUCKET_STATE
            | Self::SYSTEM_EVENT
            | Self::COMMIT
            | Self::ABORT
            | Self::SEQNO_ADVANCED
            | Self::OSO_SNAPSHOT => bytes,
            _ => 0,
        }
    }

    #[inline]
    pub(super) fn takes_stream_id(self) -> bool {
        matches!(
            self,
            Self::CLOSE_STREAM
                | Self::STREAM_END
                | Self::SNAPSHOT_MARKER
                | Self::MUTATION
                | Self::DELETION
                | Self::EXPIRATION
                | Self::SYSTEM_EVENT
                | Self::SEQNO_ADVANCED
                | Self::OSO_SNAPSHOT
        )
    }
}

open_code! {
    /// The outcome of a request, by its number on the wire.
    Status(u16) {
        /// The request succeeded.
        SUCCESS = 0x00,
        /// No such key or stream.
        KEY_ENOENT = 0x01,
        /// The key or stream exists, or the opaque is stale.
        KEY_EEXISTS = 0x02,
        /// The key or the value is too large.
        E2BIG = 0x03,
        /// The request is malformed, or not allowed now.
        EINVAL = 0x04,
        /// The write's condition failed.
        NOT_STORED = 0x05,
        /// The partition is elsewhere, or in the wrong state.
        NOT_MY_VBUCKET = 0x07,
        /// No bucket is selected.
        NO_BUCKET = 0x08,
        /// The key is locked.
        LOCKED = 0x09,
        /// No such stream, where version 7 status codes were negotiated.
        STREAM_NOT_FOUND = 0x0a,
        /// A stale opaque, where version 7 status codes were negotiated.
        OPAQUE_NO_MATCH = 0x0b,
        /// Authentication failed.
        AUTH_ERROR = 0x20,
        /// Authentication needs another step.
        AUTH_CONTINUE = 0x21,
        /// A seqno is out of range or out of order.
        ERANGE = 0x22,
        /// The consumer must discard changes before it can stream.
        ROLLBACK = 0x23,
        /// The user lacks permission.
        EACCESS = 0x24,
        /// A framing info has an unknown id.
        UNKNOWN_FRAME_INFO = 0x80,
        /// The opcode is unknown.
        UNKNOWN_COMMAND = 0x81,
        /// Out of memory.
        ENOMEM = 0x82,
        /// The request is understood, but not supported.
        NOT_SUPPORTED = 0x83,
        /// The receiver failed.
        EINTERNAL = 0x84,
        /// The receiver is busy.
        EBUSY = 0x85,
        /// The request may succeed later.
        ETMPFAIL = 0x86,
        /// The extended attributes are malformed.
        XATTR_EINVAL = 0x87,
        /// No such collection.
        UNKNOWN_COLLECTION = 0x88,
        /// No such scope.
        UNKNOWN_SCOPE = 0x8c,
        /// The stream id is missing, unexpected or wrong.
        STREAM_ID_INVALID = 0x8d,
        /// No such durability level.
        DURABILITY_INVALID_LEVEL = 0xa0,
        /// There are too few replicas for the level.
        DURABILITY_IMPOSSIBLE = 0xa1,
        /// The key has an open prepare.
        SYNC_WRITE_IN_PROGRESS = 0xa2,
        /// The write may or may not take effect.
        SYNC_WRITE_AMBIGUOUS = 0xa3,
        /// The key's prepare is being committed again after a failover.
        SYNC_WRITE_RECOMMIT_IN_PROGRESS = 0xa4,
    }
}

open_code! {
    /// Why a stream ended. An unknown reason ends it all the same.
    StreamEndReason(u32) {
        /// The stream reached its end seqno.
        OK = 0,
        /// The stream was closed on request.
        CLOSED = 1,
        /// The partition changed state.
        STATE_CHANGED = 2,
        /// The connection is closing.
        DISCONNECTED = 3,
        /// The consumer fell too far behind.
        SLOW = 4,
        /// Storage could not be read.
        BACKFILL_FAILED = 5,
        /// The partition rolled back.
        ROLLBACK = 6,
        /// Every collection of the stream's filter was dropped.
        FILTER_EMPTY = 7,
        /// The consumer lost its permission to read the stream.
        LOST_PRIVILEGES = 8,
    }
}
