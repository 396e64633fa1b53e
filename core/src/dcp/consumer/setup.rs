//! Sets up a consumer's connection: sends or receives the open, and negotiates the controls. No
//! stream is requested until the producer has answered all of them.

use super::Consumer;
use super::config::{RequestedControl, V7_CONTROL};
use crate::dcp::connection::{DEFAULT_COLLECTION_CONTROL, REPORTS_CONTROL, TRANSACTIONS_CONTROL};
use crate::dcp::error::Disconnect;
use crate::dcp::node_name::node_name;
use crate::dcp::schema::{self, SCHEMA_CONTROL, SchemaMismatch};
use crate::dcp::wire::{Body, Control, DcpResponse, OpenFlags, OpenRequest, Status};
use crate::engine_records::MAX_COLLECTION_NAME_BYTES;

impl Consumer {
    pub(crate) fn open_producer(mut self) -> Self {
        let (opaque, config) = (self.fresh_opaque(), &self.config);
        let open = OpenRequest {
            flags: config.open_flags(),
            name: config.name.as_bytes(),
            json: &[],
        };
        self.connection.request(0, opaque, Body::Open(open));
        self.unanswered.push((opaque, None));
        self.is_open = true;
        self
    }

    /// Sends the controls, once. The first add stream calls this, and the open does not, because a
    /// controller may open the producer after the consumer.
    pub(super) fn send_controls(&mut self) {
        if std::mem::replace(&mut self.has_sent_controls, true) {
            return;
        }
        for requested in self.config.controls() {
            self.send_control(&requested);
        }
        self.send_control(&RequestedControl {
            name: SCHEMA_CONTROL,
            setting: schema::setting_of(self.table.schema.get().map(|schema| &**schema)),
            optional: true,
        });
    }

    /// Names the replica's default collection, once. Only the writer thread can ask the store, so
    /// this follows the other controls.
    pub(super) fn send_default_collection(&mut self, name: String) {
        if self.default_collection.is_none() {
            self.send_control(&RequestedControl {
                name: DEFAULT_COLLECTION_CONTROL,
                setting: name.clone(),
                optional: true,
            });
            self.default_collection = Some(name);
        }
    }

    fn send_control(&mut self, requested: &RequestedControl) {
        let opaque = self.fresh_opaque();
        let control = Control {
            name: requested.name.as_bytes(),
            setting: requested.setting.as_bytes(),
        };
        self.connection.request(0, opaque, Body::Control(control));
        self.unanswered
            .push((opaque, requested.optional.then_some(requested.name)));
    }

    pub(super) fn on_setup_reply(
        &mut self,
        reply: &DcpResponse<'_>,
        value: &[u8],
    ) -> Result<(), Disconnect> {
        let (opcode, status) = (reply.opcode, reply.status);
        let mut awaited = self.unanswered.iter();
        let index = awaited.position(|&(opaque, _)| opaque == reply.opaque);
        let index = index.ok_or(Disconnect::Unexpected(opcode))?;
        let (_, optional) = self.unanswered.swap_remove(index);
        match status {
            Status::SUCCESS => {
                self.v7_statuses |= optional == Some(V7_CONTROL);
                self.has_reports |= optional == Some(REPORTS_CONTROL);
                self.has_transactions |= optional == Some(TRANSACTIONS_CONTROL);
            }
            Status::KEY_EEXISTS if optional == Some(DEFAULT_COLLECTION_CONTROL) => {
                let name = &value[..value.len().min(MAX_COLLECTION_NAME_BYTES)];
                self.other_default_collection = Some(String::from_utf8_lossy(name).into_owned());
            }
            // Any other refusal is from a producer that does not know the control.
            Status::KEY_EEXISTS | Status::E2BIG if optional == Some(SCHEMA_CONTROL) => {
                let schema = self.table.schema.get().map(|schema| &**schema);
                let mismatch = SchemaMismatch::parse(schema, value);
                self.schema_mismatch =
                    Some(mismatch.ok_or(Disconnect::Refused { opcode, status })?);
            }
            _ if optional.is_some() => {}
            _ => return Err(Disconnect::Refused { opcode, status }),
        }
        (0..self.table.count()).for_each(|partition| self.request_stream(partition));
        Ok(())
    }

    pub(crate) fn on_open(&mut self, open: &OpenRequest<'_>) -> Result<(), Status> {
        if self.is_open || open.flags.contains(OpenFlags::PRODUCER) {
            return Err(Status::EINVAL);
        }
        if !open.json.is_empty() {
            self.config.name = consumer_name(open.json).ok_or(Status::EINVAL)?;
        }
        self.is_open = true;
        Ok(())
    }
}

fn consumer_name(json: &[u8]) -> Option<String> {
    const MAX_JSON_BYTES: usize = 4096;
    let object: serde_json::Map<_, _> =
        serde_json::from_slice(json.get(..json.len().min(MAX_JSON_BYTES))?).ok()?;
    let name = object.get("consumer_name").filter(|_| object.len() == 1)?;
    node_name(name.as_str()?.as_bytes())
}
