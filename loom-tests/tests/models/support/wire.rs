//! Encodes and decodes DCP frames for the scripted peers, on partition 0 and with collections off.

use seqfeed_loom::Seqno;
use seqfeed_loom::dcp::wire::{
    Body, DcpDocument, DcpRequest, Decoder, Frame, StreamEndReason, VbucketState,
};

use super::Row;

/// A producer's message, with what the models assert about it.
#[derive(Debug, PartialEq, Eq)]
pub enum Message {
    Mutation(Row),
    Prepare(Row),
    /// A commit and an abort each carry the seqno of their prepare.
    Commit(Seqno),
    Abort(Seqno),
    SetState(VbucketState),
    End(StreamEndReason),
    Report,
    Subscribers,
}

impl From<Body<'_>> for Message {
    fn from(body: Body<'_>) -> Self {
        let row = |document: DcpDocument<'_>| Row {
            seqno: document.seqno,
            key: document.key.to_vec(),
            value: document.value.to_vec(),
        };
        match body {
            Body::Mutation(document) => Self::Mutation(row(document)),
            Body::Prepare { document, .. } => Self::Prepare(row(document)),
            Body::Commit(commit) => Self::Commit(commit.prepared),
            Body::Abort(abort) => Self::Abort(abort.prepared),
            Body::SetVbucketState(state) => Self::SetState(state),
            Body::StreamEnd(reason) => Self::End(reason),
            Body::Report { .. } => Self::Report,
            Body::Subscribers(_) => Self::Subscribers,
            other => panic!("unexpected {other:?}"),
        }
    }
}

pub(super) fn encode_request(opaque: u32, body: Body<'_>) -> Vec<u8> {
    let request = DcpRequest {
        vbucket: 0,
        opaque,
        stream_id: None,
        body,
    };
    let mut bytes = Vec::new();
    request.encode(false, &mut bytes).unwrap();
    bytes
}

pub(super) fn for_each_frame(mut bytes: &[u8], mut visit: impl FnMut(&Frame<'_>)) {
    let mut decoder = Decoder::new();
    while let Some(frame) = decoder.next(&mut bytes).unwrap() {
        visit(&frame);
    }
    assert!(!decoder.is_mid_frame());
}
