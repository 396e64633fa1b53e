//! Answers the DCP `CONTROL` message in which a replica names its default collection, which has no
//! name in DCP.
//!
//! A store may get its first table at any time, and may block, so the writer thread asks it anew for
//! each control. A connection has one such question under way at most. If the store has no name yet, it
//! is asked once more at the first change in that collection, which waits in the outbox for the answer.

use std::task::{Poll, Waker};

use super::Producer;
use crate::batch::Batch;
use crate::change::EntryKind;
use crate::dcp::error::{Disconnect, require};
use crate::dcp::wire::{Opcode, Status};
use crate::ready::OneshotReceiver;
use crate::store_api::{StoreError, call_host};

const MAX_NAME_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct NameCheck {
    /// The control to answer. The second check has none.
    opaque: Option<u32>,
    theirs: Vec<u8>,
    ours: OneshotReceiver<Result<Option<String>, StoreError>>,
}

impl Producer {
    pub(super) fn start_name_check(&mut self, opaque: u32, theirs: &[u8]) -> Result<(), Status> {
        require(self.name_check.is_none(), Status::EBUSY)?;
        require(theirs.len() <= MAX_NAME_BYTES, Status::E2BIG)?;
        self.ask_for_name(Some(opaque), theirs.to_vec());
        Ok(())
    }

    /// Starts the second check, if one is due before `batch` is sent.
    pub(super) fn recheck_name_before(&mut self, batch: &Batch) {
        let is_due = |_: &mut _| {
            batch
                .entries()
                .any(|entry| entry.collection() == 0 && entry.kind != EntryKind::Advance)
        };
        if let Some(theirs) = self.unchecked_name.take_if(is_due) {
            self.ask_for_name(None, theirs);
        }
    }

    pub(super) fn is_rechecking_name(&self) -> bool {
        (self.name_check.as_ref()).is_some_and(|check| check.opaque.is_none())
    }

    fn ask_for_name(&mut self, opaque: Option<u32>, theirs: Vec<u8>) {
        self.unchecked_name = None;
        let ours = (self.table.writer_queue)
            .submit(|_, store| call_host(|| Ok(store.default_collection_name())));
        self.name_check = Some(NameCheck {
            opaque,
            theirs,
            ours,
        });
    }

    pub(super) fn poll_name_check(&mut self, waker: &Waker) -> Result<(), Disconnect> {
        let Some(check) = &self.name_check else {
            return Ok(());
        };
        let Poll::Ready(ours) = check.ours.poll(waker) else {
            return Ok(());
        };
        let ours = ours.ok_or(Disconnect::EngineClosed)?;
        let (status, name) = match &ours {
            Ok(Some(name)) if name.as_bytes() != check.theirs => (Status::KEY_EEXISTS, &**name),
            Ok(_) => (Status::SUCCESS, ""),
            Err(_) => (Status::EINTERNAL, ""),
        };
        match check.opaque {
            Some(opaque) => {
                self.connection
                    .reply_with_text(Opcode::CONTROL, status, opaque, name);
                self.unchecked_name = (!matches!(ours, Ok(Some(_)))).then(|| check.theirs.clone());
            }
            None => require(
                status == Status::SUCCESS,
                Disconnect::OtherDefaultCollection,
            )?,
        }
        self.name_check = None;
        Ok(())
    }
}
