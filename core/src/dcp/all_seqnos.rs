//! Replies to `GET_ALL_SEQNOS` with each partition's high seqno. Producers, consumers and
//! `net::Server` all serve this request.

use super::wire::{DcpResponse, Opcode, ResponseBody, Status, VbucketSeqno, VbucketState};
use crate::cluster::Role;
use crate::partition::PartitionTable;

/// Appends the reply to `out`. A request for a collection gets the high seqnos of the partitions that
/// have it, since a stream that is filtered to the collection advances that far.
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
        let is_whole = seqno >= epoch.state.whole_at;
        let has = |id| table.manifest(vbucket).has_collection(id);
        (epoch.role().is_some_and(wanted) && is_whole && collection.is_none_or(has))
            .then_some(VbucketSeqno { vbucket, seqno })
    }));
    let reply = DcpResponse {
        body: ResponseBody::AllSeqnos(seqnos[..].into()),
        ..DcpResponse::empty(Opcode::GET_ALL_SEQNOS, Status::SUCCESS, opaque)
    };
    let encoded = reply.encode(out);
    debug_assert!(encoded.is_ok(), "the list is short");
}
