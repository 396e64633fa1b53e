//! Answers the control in which a replica names its default collection, which has no name in DCP.
//!
//! A store may get its first table at any time, and may block, so the writer thread asks it anew for
//! each control. A connection has one such question under way at most.

use std::task::{Poll, Waker};

use super::Producer;
use crate::dcp::error::{Disconnect, require};
use crate::dcp::wire::{Opcode, Status};
use crate::ready::OneshotReceiver;
use crate::store_api::{StoreError, call_host};

const MAX_NAME_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct NameCheck {
    opaque: u32,
    theirs: Vec<u8>,
    ours: OneshotReceiver<Result<Option<String>, StoreError>>,
}

impl Producer {
    pub(super) fn start_name_check(&mut self, opaque: u32, theirs: &[u8]) -> Result<(), Status> {
        require(self.name_check.is_none(), Status::EBUSY)?;
        require(theirs.len() <= MAX_NAME_BYTES, Status::E2BIG)?;
        let ours = (self.table.writer_queue)
            .submit(|_, store| call_host(|| Ok(store.default_collection_name())));
        self.name_check = Some(NameCheck {
            opaque,
            theirs: theirs.to_vec(),
            ours,
        });
        Ok(())
    }

    pub(super) fn poll_name_check(&mut self, waker: &Waker) -> Result<(), Disconnect> {
        let Some(check) = &self.name_check else {
            return Ok(());
        };
        let Poll::Ready(ours) = check.ours.poll(waker) else {
            return Ok(());
        };
        let (status, name) = match ours.ok_or(Disconnect::EngineClosed)? {
            Ok(Some(name)) if name.as_bytes() != check.theirs => (Status::KEY_EEXISTS, name),
            Ok(_) => (Status::SUCCESS, String::new()),
            Err(_) => (Status::EINTERNAL, String::new()),
        };
        self.connection
            .reply_with_text(Opcode::CONTROL, status, check.opaque, &name);
        self.name_check = None;
        Ok(())
    }
}
