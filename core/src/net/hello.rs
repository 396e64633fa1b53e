//! The features that a client and a server agree on with HELLO. The client lists two-byte feature
//! codes, and the server replies with those that it supports. The other steps of connecting
//! have their constants here too.

use crate::dcp::Features;
use crate::dcp::wire::Opcode;

/// Takes a client's id of 16 bytes. Its older connections with that id can write no more.
pub(super) const WRITER: Opcode = Opcode(0xe2);

/// The name of the one bucket.
pub(super) const BUCKET: &str = "default";

/// Clients choose their features by this number, so it is the Couchbase version that we match.
pub(super) const VERSION: &str = concat!("7.0.0-seqfeed-", env!("CARGO_PKG_VERSION"));

const NO_DELAY: u16 = 0x03;
pub(super) const MUTATION_TOKENS: u16 = 0x04;
const XATTRS: u16 = 0x06;
pub(super) const EXTENDED_ERRORS: u16 = 0x07;
const SELECT_BUCKET: u16 = 0x08;
pub(super) const SNAPPY: u16 = 0x0a;
pub(super) const JSON: u16 = 0x0b;
const FLEXIBLE_FRAMES: u16 = 0x10;
const SYNC_WRITES: u16 = 0x11;
pub(super) const COLLECTIONS: u16 = 0x12;

const SUPPORTED: [u16; 10] = [
    NO_DELAY,
    MUTATION_TOKENS,
    XATTRS,
    EXTENDED_ERRORS,
    SELECT_BUCKET,
    SNAPPY,
    JSON,
    FLEXIBLE_FRAMES,
    SYNC_WRITES,
    COLLECTIONS,
];

/// A set of supported features, with one bit for each code.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HelloFeatures(u32);

impl HelloFeatures {
    pub(super) fn all() -> Self {
        Self::among(SUPPORTED)
    }

    fn among(codes: impl IntoIterator<Item = u16>) -> Self {
        let supported = codes.into_iter().filter(|code| SUPPORTED.contains(code));
        Self(supported.fold(0, |bits, code| bits | 1 << code))
    }

    pub(super) fn parse(value: &[u8]) -> Option<Self> {
        let (codes, rest) = value.as_chunks();
        rest.is_empty()
            .then(|| Self::among(codes.iter().copied().map(u16::from_be_bytes)))
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        let features = SUPPORTED.into_iter().filter(|&code| self.has(code));
        features.flat_map(u16::to_be_bytes).collect()
    }

    pub(super) fn has(self, code: u16) -> bool {
        self.0 & 1 << code != 0
    }

    pub(super) fn for_dcp(self) -> Features {
        Features {
            collections: self.has(COLLECTIONS),
            snappy: self.has(SNAPPY),
            xattrs: self.has(XATTRS),
        }
    }
}
