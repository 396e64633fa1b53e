//! Logging in with SCRAM or PLAIN. The server's handshake uses an `Authenticator`, and a client's
//! connection uses `scram`. Nothing here does I/O.

mod authenticator;
pub(super) mod scram;

pub(super) use authenticator::{Account, Authenticator};

use crate::debug::debug_fields;

/// A user's name and password. `Debug` leaves the password out. No method blocks.
#[derive(Clone)]
pub struct Credentials {
    pub(super) user: String,
    pub(super) password: String,
}

impl Credentials {
    /// Both are used as they are, with no Unicode normalisation, as Couchbase's clients do.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self {
            user: user.into(),
            password: password.into(),
        }
    }
}

debug_fields!(Credentials { user });
