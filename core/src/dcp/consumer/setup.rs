//! What comes before a consumer's streams: the opens, and the controls.

use super::Consumer;
use super::config::V7_CONTROL;
use crate::dcp::error::Disconnect;
use crate::dcp::link::REPORTS_CONTROL;
use crate::dcp::name::node_name;
use crate::dcp::wire::{Body, Control, DcpResponse, OpenFlags, OpenRequest, Status};

impl Consumer {
    pub(crate) fn opening_its_producer(mut self) -> Self {
        let (opaque, config) = (self.fresh_opaque(), &self.config);
        let open = OpenRequest {
            flags: config.open_flags(),
            name: config.name.as_bytes(),
            json: &[],
        };
        self.link.request(0, opaque, Body::Open(open));
        self.unanswered.push((opaque, None));
        self.is_open = true;
        self
    }

    /// Not before the first add stream, since a controller may open the producer after us.
    pub(super) fn send_wishes(&mut self) {
        if std::mem::replace(&mut self.has_sent_wishes, true) {
            return;
        }
        for wish in self.config.wishes() {
            let opaque = self.fresh_opaque();
            let control = Control {
                name: wish.name.as_bytes(),
                setting: wish.setting.as_bytes(),
            };
            self.link.request(0, opaque, Body::Control(control));
            self.unanswered
                .push((opaque, wish.optional.then_some(wish.name)));
        }
    }

    pub(super) fn on_setup_reply(
        &mut self,
        &DcpResponse {
            opcode,
            status,
            opaque,
            ..
        }: &DcpResponse<'_>,
    ) -> Result<(), Disconnect> {
        let index = self
            .unanswered
            .iter()
            .position(|&(awaited, _)| awaited == opaque);
        let (_, optional) = self
            .unanswered
            .swap_remove(index.ok_or(Disconnect::Unexpected(opcode))?);
        match status {
            Status::SUCCESS => {
                self.v7_statuses |= optional == Some(V7_CONTROL);
                self.has_reports |= optional == Some(REPORTS_CONTROL);
            }
            _ if optional.is_some() => {}
            _ => return Err(Disconnect::Refused { opcode, status }),
        }
        (0..self.table.count()).for_each(|partition| self.request(partition));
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
    node_name(
        object
            .get("consumer_name")
            .filter(|_| object.len() == 1)?
            .as_str()?
            .as_bytes(),
    )
}
