//! Encodes replies, and queues those that wait for the host or the engine. A session has one
//! `ReplyQueue`, which sends replies in the order of their requests and counts their memory.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;

use super::counters::ServerCounters;
use crate::change::KeySet;
use crate::dcp::wire::{Datatype, Frame, Invalid, Opcode, Status};
use crate::net::document::{Answer, Document, Key, Refusal, Write, Written, server_side};
use crate::net::hello::{self, HelloFeatures};
use crate::net::protocol::explanation;
use crate::net::socket::HIGH_WATER_BYTES;

/// What one connection's requests may cost at once. One request may overshoot it.
const BUDGET_BYTES: usize = 32 << 20;
/// What a write costs besides its key and its value.
const WRITE_BYTES: usize = 2 << 10;
const MIN_READ_BYTES: usize = 2 << 20;

/// Estimates a read's memory. The document is taken to be as large as the largest so far.
pub(super) fn read_cost_bytes(counters: &ServerCounters) -> usize {
    MIN_READ_BYTES.max(counters.longest_value_bytes.get() as usize)
}

pub(super) fn write_cost_bytes(write: &Write) -> usize {
    let content = write.content.as_ref();
    let value_bytes = content.map_or(0, |content| content.value.len());
    WRITE_BYTES + write.key.bytes.len() + value_bytes
}

/// What is needed to reply to one request.
#[derive(Clone, Copy)]
pub(super) struct Responder {
    pub(super) opcode: Opcode,
    pub(super) opaque: u32,
    pub(super) features: HelloFeatures,
}

/// The status of a refused request, and the message for the user.
pub(super) struct ErrorReply(pub(super) Status, pub(super) String);

impl From<Invalid> for ErrorReply {
    fn from(Invalid { status, reason }: Invalid) -> Self {
        Self(status, reason.to_owned())
    }
}

impl Responder {
    pub(super) fn success(self) -> Frame<'static> {
        Frame::response(self.opcode, Status::SUCCESS, self.opaque)
    }

    pub(super) fn send(self, reply: Frame<'_>, out: &mut Vec<u8>) {
        if let Err(cause) = reply.encode(out) {
            self.reply_error(ErrorReply(Status::E2BIG, cause.to_string()), out);
        }
    }

    pub(super) fn reply(self, value: &[u8], out: &mut Vec<u8>) {
        let base = self.success();
        self.send(Frame { value, ..base }, out);
    }

    pub(super) fn reply_json(self, status: Status, value: &[u8], out: &mut Vec<u8>) {
        let mut reply = Frame::response(self.opcode, status, self.opaque);
        reply.value = value;
        if self.features.has(hello::JSON) {
            reply.datatype = Datatype::JSON;
        }
        self.send(reply, out);
    }

    pub(super) fn reply_error(self, ErrorReply(status, message): ErrorReply, out: &mut Vec<u8>) {
        // Clients would read the value of `NOT_MY_VBUCKET` as a cluster config.
        if status == Status::NOT_MY_VBUCKET || message.is_empty() {
            return self.send(Frame::response(self.opcode, status, self.opaque), out);
        }
        let message = String::from_iter(message.chars().take(4096));
        self.reply_json(status, &explanation(&message), out);
    }

    fn refuse(self, refusal: Refusal, out: &mut Vec<u8>) {
        let status = refusal.status(self.features);
        let message = match refusal {
            Refusal::Failed(message) => message,
            Refusal::NoLease => refusal.to_string(),
            _ => String::new(),
        };
        self.reply_error(ErrorReply(status, message), out);
    }
}

enum RequestOutcome {
    Read(Result<Document, Refusal>),
    Wrote(Result<Written, Refusal>),
    Done(Result<(), ErrorReply>),
}

struct FinishedRequest {
    responder: Responder,
    cost_bytes: usize,
    /// The key of a synchronous write.
    held: Option<Key>,
    outcome: RequestOutcome,
}

#[derive(Default)]
pub(super) struct ReplyQueue {
    pending: FuturesOrdered<Pin<Box<dyn Future<Output = FinishedRequest> + Send>>>,
    cost_bytes: usize,
    /// The keys of the synchronous writes that are under way.
    held: KeySet,
}

impl ReplyQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub(super) fn cost_bytes(&self) -> usize {
        self.cost_bytes
    }

    pub(super) fn has_room(&self) -> bool {
        self.cost_bytes < BUDGET_BYTES
    }

    /// Returns whether `key` has a synchronous write under way, which a later request must wait
    /// for.
    pub(super) fn holds(&self, key: &Key) -> bool {
        self.held.contains(key.collection, &key.bytes)
    }

    fn push(
        &mut self,
        responder: Responder,
        cost_bytes: usize,
        held: Option<Key>,
        outcome: impl Future<Output = RequestOutcome> + Send + 'static,
    ) {
        self.cost_bytes += cost_bytes;
        if let Some(key) = &held {
            self.held.insert(key.collection, &key.bytes);
        }
        self.pending.push_back(Box::pin(async move {
            FinishedRequest {
                responder,
                cost_bytes,
                held,
                outcome: outcome.await,
            }
        }));
    }

    pub(super) fn push_read(
        &mut self,
        responder: Responder,
        cost_bytes: usize,
        answer: Answer<Document>,
    ) {
        self.push(responder, cost_bytes, None, async {
            RequestOutcome::Read(answer.await)
        });
    }

    pub(super) fn push_write(
        &mut self,
        responder: Responder,
        write: Write,
        start: impl FnOnce(Write) -> Answer<Written>,
    ) {
        let cost_bytes = write_cost_bytes(&write);
        let (held, answer) = (write.durability.map(|_| write.key.clone()), start(write));
        self.push(responder, cost_bytes, held, async {
            RequestOutcome::Wrote(answer.await)
        });
    }

    pub(super) fn push_outcome(
        &mut self,
        responder: Responder,
        done: impl Future<Output = Result<(), ErrorReply>> + Send + 'static,
    ) {
        self.push(responder, WRITE_BYTES, None, async {
            RequestOutcome::Done(done.await)
        });
    }

    /// Appends the replies that are ready. If it appends none, the task is woken when one is.
    pub(super) fn produce(
        &mut self,
        context: &mut Context<'_>,
        counters: &ServerCounters,
        out: &mut Vec<u8>,
    ) {
        let enough = out.len() + HIGH_WATER_BYTES;
        while out.len() < enough
            && let Poll::Ready(Some(FinishedRequest {
                responder,
                cost_bytes,
                held,
                outcome,
            })) = self.pending.poll_next_unpin(context)
        {
            self.cost_bytes -= cost_bytes;
            if let Some(key) = held {
                self.held.remove(key.collection, &key.bytes);
            }
            let (base, features) = (responder.success(), responder.features);
            let (counter, encoded) = match outcome {
                RequestOutcome::Read(Ok(document)) => {
                    counters.note_value(document.content.value.len());
                    let encoded = server_side::reply_document(base, &document, features, out);
                    (&counters.reads, encoded)
                }
                RequestOutcome::Wrote(Ok(written)) => {
                    let encoded = server_side::reply_written(base, &written, features, out);
                    (&counters.writes, encoded)
                }
                RequestOutcome::Read(Err(refusal)) | RequestOutcome::Wrote(Err(refusal)) => {
                    responder.refuse(refusal, out);
                    (&counters.refusals, Ok(0))
                }
                RequestOutcome::Done(done) => {
                    match done {
                        Ok(()) => responder.reply(&[], out),
                        Err(error) => responder.reply_error(error, out),
                    }
                    continue;
                }
            };
            counter.add(1);
            if encoded.is_err() {
                responder.refuse(Refusal::TooLarge, out);
            }
        }
    }
}
