//! The requests that set a connection up: HELLO, the error map, login and the choice of bucket. A
//! session offers each request here first. Before login, every other request is refused.

use super::replies::{ErrorReply, Responder};
use super::state::ServerState;
use crate::dcp::wire::{Frame, Opcode, Status};
use crate::net::error::Error;
use crate::net::hello::{BUCKET, HelloFeatures};
use crate::net::login::Authenticator;

/// Clients know all our statuses already. The Python SDK aborts if a field is missing.
const ERROR_MAP: &str = r#"{"version":2,"revision":1,"errors":{}}"#;
const OLD_ERROR_MAP: &str = r#"{"version":1,"revision":1,"errors":{}}"#;

pub(super) struct Handshake {
    login: Authenticator,
    pub(super) features: HelloFeatures,
    /// There is only one bucket, so this matters only to the cluster config.
    pub(super) has_bucket: bool,
}

impl Handshake {
    pub(super) fn new(server: &ServerState, allows_plain: bool) -> Self {
        Self {
            login: Authenticator::new(server.account.clone(), allows_plain),
            features: HelloFeatures::default(),
            has_bucket: false,
        }
    }

    pub(super) fn is_logged_in(&self) -> bool {
        self.login.is_logged_in()
    }

    /// Returns whether it has answered the request. Before login it answers every request.
    pub(super) fn handle_frame(
        &mut self,
        server: &ServerState,
        frame: &Frame<'_>,
        responder: Responder,
        has_feed: bool,
        out: &mut Vec<u8>,
    ) -> Result<bool, Error> {
        let mut reply_error = |status, message: &str| {
            responder.reply_error(ErrorReply(status, message.to_owned()), out)
        };
        match frame.opcode {
            Opcode::HELLO if has_feed => {
                reply_error(Status::EINVAL, "a feed's features cannot change")
            }
            Opcode::HELLO => match HelloFeatures::parse(frame.value) {
                Some(features) => {
                    self.features = features;
                    responder.reply(&features.to_bytes(), out);
                }
                None => reply_error(Status::EINVAL, "each feature takes two bytes"),
            },
            Opcode::ERROR_MAP => match frame.value.try_into().map(u16::from_be_bytes) {
                Ok(1) => responder.reply(OLD_ERROR_MAP.as_bytes(), out),
                Ok(2..) => responder.reply(ERROR_MAP.as_bytes(), out),
                _ => reply_error(Status::EINVAL, "the value must be a version"),
            },
            Opcode::SASL_MECHANISMS => responder.reply(self.login.mechanisms().as_bytes(), out),
            Opcode::SASL_AUTH | Opcode::SASL_STEP => self.log_in(server, frame, responder, out)?,
            Opcode::QUIT => {
                responder.reply(&[], out);
                return Err(Error::Closed);
            }
            _ if !self.is_logged_in() => reply_error(Status::EACCESS, "log in first"),
            Opcode::SELECT_BUCKET if frame.key == BUCKET.as_bytes() => {
                self.has_bucket = true;
                responder.reply(&[], out);
            }
            Opcode::SELECT_BUCKET => {
                reply_error(Status::KEY_ENOENT, "the only bucket is \"default\"")
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn log_in(
        &mut self,
        server: &ServerState,
        frame: &Frame<'_>,
        responder: Responder,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let (status, message) = match frame.opcode {
            Opcode::SASL_AUTH => self.login.start(frame.key, frame.value),
            _ => self.login.step(frame.value),
        };
        let mut reply = Frame::response(responder.opcode, status, responder.opaque);
        reply.value = message.as_bytes();
        responder.send(reply, out);
        if status == Status::AUTH_ERROR {
            server.count_failed_login();
        }
        match self.login.has_failed_too_often() {
            true => Err(Error::Login("the client has failed too often")),
            false => Ok(()),
        }
    }
}
