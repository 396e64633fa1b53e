//! The snapshot marker, which a producer sends before each snapshot's changes. Version 1 has its
//! fields in the extras. Later versions have a version byte there, and the fields in the value.

use super::error::{EncodeError, Invalid, require};
use super::fields::Packed;
use super::flags::MarkerFlags;
use super::frame::Frame;
use crate::change::Seqno;
use crate::encoding::Fields;

const VERSION_2_0: u8 = 0;
const VERSION_2_2: u8 = 2;
const VERSION_SEQFEED: u8 = 0xe0;

/// The layout of a marker. Each has all the fields of those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum MarkerVersion {
    /// Has the range and the flags. This is the only version that every client reads.
    #[default]
    V1,
    /// Adds `max_visible` and `high_completed`.
    V2_0,
    /// Adds `purge` and `high_prepared`.
    V2_2,
    /// Adds `high_committed`. This version is our own, and only a seqfeed replica is sent it.
    Seqfeed,
}

/// The start of a snapshot. A field that its version lacks is not sent, and is read as zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marker {
    pub version: MarkerVersion,
    /// The snapshot's first seqno. Never above `end`.
    pub start: Seqno,
    /// The snapshot's last seqno, at which the consumer's state is consistent.
    pub end: Seqno,
    pub flags: MarkerFlags,
    /// The highest seqno that is neither a prepare nor an abort.
    pub max_visible: Seqno,
    /// The highest prepare that is committed or aborted. Only meaningful from disk.
    pub high_completed: Seqno,
    /// The highest purged tombstone.
    pub purge: Seqno,
    /// The highest prepare. Only meaningful from disk.
    pub high_prepared: Seqno,
    /// The highest prepare that is committed. Only meaningful from disk.
    pub high_committed: Seqno,
}

impl Marker {
    pub(super) fn parse(frame: &Frame<'_>) -> Result<Self, Invalid> {
        let (version, section) = match *frame.extras {
            [VERSION_2_0] => (MarkerVersion::V2_0, frame.value),
            [VERSION_2_2] => (MarkerVersion::V2_2, frame.value),
            [VERSION_SEQFEED] => (MarkerVersion::Seqfeed, frame.value),
            [_] => return Err(Invalid::einval("unknown marker version")),
            _ => {
                require(frame.value.is_empty(), "a version 1 marker has a value")?;
                (MarkerVersion::V1, frame.extras)
            }
        };
        Fields::read_all(section, |fields| {
            let mut marker = Self {
                version,
                start: fields.seqno()?,
                end: fields.seqno()?,
                flags: fields.flags()?,
                ..Self::default()
            };
            require(
                marker.start <= marker.end,
                "the marker starts above its end",
            )?;
            if version >= MarkerVersion::V2_0 {
                marker.max_visible = fields.seqno()?;
                marker.high_completed = fields.seqno()?;
            }
            if version >= MarkerVersion::V2_2 {
                marker.purge = fields.seqno()?;
                marker.high_prepared = fields.seqno()?;
            }
            if version >= MarkerVersion::Seqfeed {
                marker.high_committed = fields.seqno()?;
            }
            Ok(marker)
        })
    }

    pub(super) fn encode(&self, base: Frame<'_>, out: &mut Vec<u8>) -> Result<usize, EncodeError> {
        let v1 = Packed::new()
            .seqno(self.start)
            .seqno(self.end)
            .u32(self.flags.bits());
        let v2_0 = v1.seqno(self.max_visible).seqno(self.high_completed);
        let v2_2 = v2_0.seqno(self.purge).seqno(self.high_prepared);
        let seqfeed = v2_2.seqno(self.high_committed);
        let (extras, value): (&[u8], &[u8]) = match self.version {
            MarkerVersion::V1 => (&v1, &[]),
            MarkerVersion::V2_0 => (&[VERSION_2_0], &v2_0),
            MarkerVersion::V2_2 => (&[VERSION_2_2], &v2_2),
            MarkerVersion::Seqfeed => (&[VERSION_SEQFEED], &seqfeed),
        };
        Frame {
            extras,
            value,
            ..base
        }
        .encode(out)
    }
}
