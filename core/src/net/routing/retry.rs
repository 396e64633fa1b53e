//! Decides which failures are worth another try, and how long to wait for it.

use std::io;
use std::time::Duration;

use crate::dcp::Disconnect;
use crate::dcp::wire::Status;
use crate::event::RecvError;
use crate::net::document::Refusal;
use crate::net::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// The node works, but refuses for now, as it does during a move.
    Refused,
    /// The node or the connection to it has failed.
    Lost,
    /// No retry can cure it.
    Final,
}

impl Failure {
    pub(super) fn of(error: &Error) -> Self {
        match error {
            // This is how TLS reports a certificate that it refuses.
            Error::Connect { cause, .. } if cause.kind() == io::ErrorKind::InvalidData => {
                Self::Final
            }
            Error::Connect { .. }
            | Error::Io(_)
            | Error::Closed
            | Error::Timeout(_)
            | Error::TooManyConnections { .. }
            | Error::Disconnect(Disconnect::Silent(_))
            | Error::Recv(RecvError::Closed { .. }) => Self::Lost,
            // A named stream ends in this way when its partition moves.
            Error::Recv(RecvError::Store { .. }) | Error::NoActiveCopy(_) => Self::Refused,
            Error::Refused { status, .. } => match *status {
                Status::ETMPFAIL | Status::NOT_STORED | Status::NOT_MY_VBUCKET => Self::Refused,
                Status::EINTERNAL => Self::Lost,
                _ => Self::Final,
            },
            Error::Document(refusal) => Self::of_refusal(refusal),
            _ => Self::Final,
        }
    }

    /// This takes no account of whether a write is safe to repeat.
    pub(super) fn of_refusal(refusal: &Refusal) -> Self {
        match refusal {
            Refusal::NotFound
            | Refusal::Exists
            | Refusal::TooLarge
            | Refusal::UnknownCollection
            | Refusal::Impossible
            | Refusal::Failed(_) => Self::Final,
            // The others tell of the node's state, and not of the request.
            _ => Self::Refused,
        }
    }
}

/// Delays that start far below the time that a handover takes, and double.
#[derive(Default)]
pub(super) struct Backoff(Duration);

impl Backoff {
    const SHORTEST: Duration = Duration::from_millis(2);
    const LONGEST: Duration = Duration::from_millis(250);

    pub(super) fn next_delay(&mut self) -> Duration {
        self.0 = (2 * self.0).clamp(Self::SHORTEST, Self::LONGEST);
        self.0
    }
}
