//! DCP's wire format, with no I/O and no allocation per message. The producer, the consumer and
//! `net` use it. It keeps the protocol's words: a *vbucket* is a partition, an *opaque* is an id
//! that a response echoes, and *extras* are a message's fixed fields.
//!
//! **This module is not part of the API, and can change in any release.** It is reachable only so
//! that the project's tests, models and fuzz targets can act as a peer.
//!
//! There are two layers. A [`Decoder`] cuts a byte stream into [`Frame`]s of any opcode.
//! [`DcpRequest`] and [`DcpResponse`] interpret DCP's frames, and make every check that needs no
//! knowledge of the connection. The caller checks what was negotiated, what may come next, and how
//! long a key or a value may be.
//!
//! | Error | Cause | What to do |
//! |---|---|---|
//! | [`FrameError`] | The byte stream cannot be trusted | Disconnect |
//! | [`Invalid`] | One frame is not a valid message | Answer a request with its status |
//! | [`ValueError`] | A value is not what its datatype says | Answer with its status |
//! | [`EncodeError`] | A message does not fit in a frame | Nothing was written |
//!
//! ```
//! use seqfeed::Seqno;
//! use seqfeed::dcp::wire::{Body, Decoder, DcpDocument, DcpRequest};
//!
//! let document = DcpDocument { seqno: Seqno(1), key: b"key", ..DcpDocument::default() };
//! let sent = DcpRequest { vbucket: 3, opaque: 7, stream_id: None, body: Body::Mutation(document) };
//! let mut bytes = Vec::new();
//! sent.encode(false, &mut bytes)?;
//!
//! let mut decoder = Decoder::new();
//! for mut input in bytes.chunks(10) {
//!     while let Some(frame) = decoder.next(&mut input)? {
//!         assert_eq!(DcpRequest::parse(&frame, false)?, sent);
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each module uses only those before it.
mod codes;
mod flags;
mod limits;

mod error;

mod fields;
mod framing;
mod header;
mod key;
mod snappy;
mod state;

mod frame;
mod list;
mod xattr;

mod decoder;
mod document;
mod marker;
mod setup;
mod system_event;

mod request;
mod response;

pub use codes::{Opcode, Status, StreamEndReason};
pub use decoder::Decoder;
pub use document::{DcpDocument, DeletionVersion, Resolution};
pub use error::{EncodeError, FrameError, Invalid, ValueError};
pub use flags::{Datatype, MarkerFlags, OpenFlags, StreamFlags};
pub use frame::Frame;
pub use framing::{FrameInfo, FrameInfos};
pub use header::FrameKind;
pub(crate) use limits::MAX_INFLATED_BYTES;
pub use limits::{HEADER_BYTES, MAX_FRAME_BYTES};
pub use list::ResponseList;
pub use marker::{Marker, MarkerVersion};
pub use request::{Body, DcpRequest};
pub use response::{DcpResponse, ResponseBody, VbucketSeqno};
pub use setup::{Control, OpenRequest, StreamRequest};
pub use snappy::{Compressor, decompress};
pub use state::VbucketState;
pub use system_event::{ManifestChange, RawEvent, SystemEvent};
pub use xattr::value_parts;
