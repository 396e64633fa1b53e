//! `Debug` for types that hold a secret, a user's bytes, or more than is worth printing.

use std::fmt;

/// Implements `Debug` with only the listed fields. `field: Wrapper` prints `Wrapper(&self.field)`.
macro_rules! debug_fields {
    ($type:ident $(<$life:lifetime>)? { $($field:ident $(: $wrapper:ident)?),* }) => {
        impl std::fmt::Debug for $type $(<$life>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($type))
                    $(.field(stringify!($field), &$($crate::debug::$wrapper)?(&self.$field)))*
                    .finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use debug_fields;

/// A key or a name, escaped so that it cannot forge a log line.
pub(crate) struct Escaped<'a>(pub(crate) &'a [u8]);

impl fmt::Debug for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}

/// A value, of which only the length is shown: it can be huge, and is often private.
pub(crate) struct Hidden<'a>(pub(crate) &'a [u8]);

impl fmt::Debug for Hidden<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}
