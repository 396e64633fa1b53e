//! Logging in with SCRAM or PLAIN. The server's handshake uses an `Authenticator`, and a client's
//! connection uses `scram`. Nothing here does I/O.

mod authenticator;
pub(super) mod scram;

pub(super) use authenticator::{Account, Authenticator};

use std::fmt;

/// A user's name and password. `Debug` leaves the password out. No method blocks.
#[derive(Clone)]
pub struct Credentials {
    user: String,
    password: String,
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

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials")
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}
