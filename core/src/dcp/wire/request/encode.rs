//! Encodes a request. The larger messages encode their own sections, and the rest are written here.

use super::{ANY_LIVE_STATE, Body, DcpRequest, OSO_END, OSO_START};
use crate::dcp::wire::error::EncodeError;
use crate::dcp::wire::fields::Packed;
use crate::dcp::wire::frame::Frame;
use crate::dcp::wire::framing::stream_id_framing;
use crate::dcp::wire::setup::Control;

impl DcpRequest<'_> {
    /// Appends the request to `out` and returns its length. On an error, `out` is unchanged.
    ///
    /// With `collections`, the keys of documents get their collection as a prefix. This checks
    /// that everything fits in a frame, not that a peer will accept it: a seqno of zero is sent.
    pub fn encode(&self, collections: bool, out: &mut Vec<u8>) -> Result<usize, EncodeError> {
        let opcode = self.body.opcode();
        let framing = self.stream_id.map(stream_id_framing);
        let mut base = Frame::request(opcode, self.vbucket, self.opaque);
        if let Some(framing) = &framing {
            if !opcode.takes_stream_id() {
                return Err(EncodeError::StreamId(opcode));
            }
            base.framing = framing;
        }
        let mut only_extras = |extras: &[u8]| Frame { extras, ..base }.encode(out);
        match &self.body {
            Body::Mutation(document) => {
                document.encode(&base, &document.mutation_extras(), collections, out)
            }
            Body::Deletion { document, version } => {
                document.encode(&base, &document.deletion_extras(*version), collections, out)
            }
            Body::Expiration(document) => {
                document.encode(&base, &document.expiration_extras(), collections, out)
            }
            Body::Prepare {
                document,
                deleted,
                level,
            } => {
                let extras = document.prepare_extras(*deleted, *level);
                document.encode(&base, &extras, collections, out)
            }
            Body::Commit(resolution) | Body::Abort(resolution) => {
                resolution.encode(base, collections, out)
            }
            Body::Marker(marker) => marker.encode(base, out),
            Body::SystemEvent(event) => event.encode(base, out),
            Body::Open(open) => open.encode(base, out),
            Body::StreamRequest(request) => request.encode(base, out),
            &Body::Control(Control {
                name: key,
                setting: value,
            })
            | &Body::Report {
                address: key,
                report: value,
            } => Frame { key, value, ..base }.encode(out),
            &Body::Repair(value) | &Body::Subscribers(value) => Frame { value, ..base }.encode(out),
            Body::CloseStream
            | Body::FailoverLog
            | Body::Noop
            | Body::GetAllSeqnos {
                state: None,
                collection: None,
            } => only_extras(&[]),
            Body::GetAllSeqnos { state, collection } => {
                let extras = Packed::new().u32(state.map_or(ANY_LIVE_STATE, |state| state as u32));
                only_extras(&collection.map_or(extras, |collection| extras.u32(collection)))
            }
            Body::AddStream(flags) => only_extras(&flags.bits().to_be_bytes()),
            Body::StreamEnd(reason) => only_extras(&reason.0.to_be_bytes()),
            Body::SetVbucketState(state) => only_extras(&[*state as u8]),
            Body::BufferAck { bytes } => only_extras(&bytes.to_be_bytes()),
            Body::SeqnoAck(seqno) | Body::SeqnoAdvanced(seqno) => {
                only_extras(&seqno.0.to_be_bytes())
            }
            Body::OsoStart => only_extras(&OSO_START.to_be_bytes()),
            Body::OsoEnd => only_extras(&OSO_END.to_be_bytes()),
        }
    }
}
