//! Replies to `GET_ALL_SEQNOS` with each partition's high seqno. Producers, consumers and
//! `net::Server` all serve this request.

use super::wire::{DcpResponse, Opcode, ResponseBody, Status, VbucketSeqno, VbucketState};
use crate::cluster::Role;
use crate::partition::PartitionTable;

/// Appends the reply to `out`. Seqnos are not kept by collection, so a request for one is refused.
pub(crate) fn reply_all_seqnos(
    table: &PartitionTable,
    opaque: u32,
    state: Option<VbucketState>,
    collection: Option<u32>,
    out: &mut Vec<u8>,
) {
    let wanted = |role: Role| state.map_or(role != Role::Dead, |state| state == role.into());
    let seqnos = Vec::from_iter((0..table.count()).filter_map(|vbucket| {
        let (epoch, seqno) = table.within_epoch(vbucket, |_, head| head.high());
        // A client would take the seqno of a replica that is not whole for the partition's end.
        (epoch.role().is_some_and(wanted) && seqno >= epoch.state.whole_at)
            .then_some(VbucketSeqno { vbucket, seqno })
    }));
    let reply = |status| DcpResponse::empty(Opcode::GET_ALL_SEQNOS, status, opaque);
    let reply = match collection {
        Some(_) => reply(Status::NOT_SUPPORTED),
        None => DcpResponse {
            body: ResponseBody::AllSeqnos(seqnos[..].into()),
            ..reply(Status::SUCCESS)
        },
    };
    let encoded = reply.encode(out);
    debug_assert!(encoded.is_ok(), "the list is short");
}
