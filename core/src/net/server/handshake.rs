//! What a client may ask before it has logged in, and its choice of bucket.

use super::replies::{Asked, Denial};
use super::shared::Shared;
use crate::dcp::wire::{Frame, Opcode, Status};
use crate::net::error::Error;
use crate::net::hello::{Agreed, BUCKET};
use crate::net::login::Gate;

/// Clients know all our statuses already. The Python SDK aborts if a field is missing.
const ERROR_MAP: &str = r#"{"version":2,"revision":1,"errors":{}}"#;
const OLD_ERROR_MAP: &str = r#"{"version":1,"revision":1,"errors":{}}"#;

pub(super) struct Handshake {
    gate: Gate,
    pub(super) agreed: Agreed,
    /// There is only one bucket, so this matters only to the cluster config.
    pub(super) has_bucket: bool,
}

impl Handshake {
    pub(super) fn new(shared: &Shared, takes_plain: bool) -> Self {
        Self {
            gate: Gate::new(shared.account.clone(), takes_plain),
            agreed: Agreed::default(),
            has_bucket: false,
        }
    }

    pub(super) fn is_logged_in(&self) -> bool {
        self.gate.is_open()
    }

    /// Whether it has answered the request, as it does every one before login.
    pub(super) fn hear(
        &mut self,
        shared: &Shared,
        frame: &Frame<'_>,
        asked: Asked,
        has_feed: bool,
        out: &mut Vec<u8>,
    ) -> Result<bool, Error> {
        let mut deny = |status, message: &str| asked.deny(Denial(status, message.to_owned()), out);
        match frame.opcode {
            Opcode::HELLO if has_feed => deny(Status::EINVAL, "a feed's features cannot change"),
            Opcode::HELLO => match Agreed::parse(frame.value) {
                Some(agreed) => {
                    self.agreed = agreed;
                    asked.reply(&agreed.to_bytes(), out);
                }
                None => deny(Status::EINVAL, "each feature takes two bytes"),
            },
            Opcode::ERROR_MAP => match frame.value.try_into().map(u16::from_be_bytes) {
                Ok(1) => asked.reply(OLD_ERROR_MAP.as_bytes(), out),
                Ok(2..) => asked.reply(ERROR_MAP.as_bytes(), out),
                _ => deny(Status::EINVAL, "the value must be a version"),
            },
            Opcode::SASL_MECHANISMS => asked.reply(self.gate.mechanisms().as_bytes(), out),
            Opcode::SASL_AUTH | Opcode::SASL_STEP => self.log_in(shared, frame, asked, out)?,
            Opcode::QUIT => {
                asked.reply(&[], out);
                return Err(Error::Closed);
            }
            _ if !self.is_logged_in() => deny(Status::EACCESS, "log in first"),
            Opcode::SELECT_BUCKET if frame.key == BUCKET.as_bytes() => {
                self.has_bucket = true;
                asked.reply(&[], out);
            }
            Opcode::SELECT_BUCKET => deny(Status::KEY_ENOENT, "the only bucket is \"default\""),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn log_in(
        &mut self,
        shared: &Shared,
        frame: &Frame<'_>,
        asked: Asked,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let (status, message) = match frame.opcode {
            Opcode::SASL_AUTH => self.gate.start(frame.key, frame.value),
            _ => self.gate.step(frame.value),
        };
        asked.send(
            Frame {
                value: message.as_bytes(),
                ..Frame::response(asked.opcode, status, asked.opaque)
            },
            out,
        );
        if status == Status::AUTH_ERROR {
            // Nothing of the request is logged: a password can end up in any of its fields.
            tracing::warn!("a login has failed");
            shared.counters.failed_logins.add(1);
        }
        match self.gate.has_had_enough() {
            true => Err(Error::Login("the client has failed too often")),
            false => Ok(()),
        }
    }
}
