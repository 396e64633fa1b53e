//! The HELLO features that affect DCP. The host negotiates them, and passes them in a config.

/// What the two ends agreed in their HELLO, which comes before DCP.
///
/// Start from [`NONE`](Self::NONE), and set the fields. The default has these three on, which is
/// right between two seqfeed engines. A feature that is added later will be off in both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Features {
    /// Keys start with their collection. Without this, only the default collection is sent.
    pub collections: bool,
    /// Values may be compressed.
    pub snappy: bool,
    /// Values may start with extended attributes.
    pub xattrs: bool,
}

impl Features {
    /// The features of a peer that sent no HELLO.
    pub const NONE: Self = Self {
        collections: false,
        snappy: false,
        xattrs: false,
    };
}

impl Default for Features {
    fn default() -> Self {
        Self {
            collections: true,
            snappy: true,
            xattrs: true,
        }
    }
}
