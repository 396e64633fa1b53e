//! Handles the peer's responses to what a producer has sent, for `Producer::on_response`.
//!
//! A refused message ends its stream and drops the unsent rest, so nothing is sent past a gap.

use super::Producer;
use crate::dcp::error::Disconnect;
use crate::dcp::wire::{Opcode, Status, StreamEndReason};

impl Producer {
    pub(super) fn handle_response(
        &mut self,
        opcode: Opcode,
        opaque: u32,
        status: Status,
    ) -> Result<(), Disconnect> {
        let is_plain = matches!(
            opcode,
            Opcode::MUTATION
                | Opcode::DELETION
                | Opcode::EXPIRATION
                | Opcode::SYSTEM_EVENT
                | Opcode::SEQNO_ADVANCED
        );
        let is_sync_write = matches!(opcode, Opcode::PREPARE | Opcode::COMMIT | Opcode::ABORT);
        let expects_ack = matches!(opcode, Opcode::SNAPSHOT_MARKER | Opcode::SET_VBUCKET_STATE);
        match (opcode, status) {
            // The peer has lost track of a synchronous write, or cannot make sense of one.
            (_, Status::KEY_ENOENT | Status::EINVAL) if is_sync_write => {
                return Err(Disconnect::Refused { opcode, status });
            }
            (_, Status::SUCCESS) if is_plain || is_sync_write => {}
            (_, Status::SUCCESS) if expects_ack => {
                self.with_opaque(opaque, |producer, slot| {
                    producer.on_takeover_ack(slot.partition, opcode)
                });
            }
            // These refusals include `KEY_EEXISTS` for a stale opaque, `ETMPFAIL` and `ENOMEM`.
            _ if is_plain || is_sync_write || expects_ack => {
                self.refuse_deferred_with(opaque);
                self.with_opaque(opaque, |producer, slot| {
                    // A replica answers so whenever it is sealed, or is given another source.
                    if status != Status::NOT_MY_VBUCKET {
                        tracing::warn!(
                            partition = slot.partition,
                            ?opcode,
                            ?status,
                            "the peer refused a message, so its stream ends"
                        );
                    }
                    producer.abort_stream(slot, StreamEndReason::STATE_CHANGED);
                });
            }
            (Opcode::STREAM_END, _) => {}
            (Opcode::SUBSCRIBERS, _) if self.settings.has_reports => {
                self.on_subscribers_answered(opaque, status)
            }
            (Opcode::NOOP, _) if opaque == self.noop_opaque && self.last_noop.is_some() => {
                self.noop_unanswered = false;
            }
            (Opcode::NOOP, _) => {
                return Err(Disconnect::Protocol(
                    "it answered a noop that was not the last one sent",
                ));
            }
            (_, Status::SUCCESS) => return Err(Disconnect::Unexpected(opcode)),
            _ => return Err(Disconnect::Refused { opcode, status }),
        }
        Ok(())
    }
}
