//! The replies that a connection owes, in the order of their requests.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;

use super::counters::Counters;
use crate::change::KeySet;
use crate::dcp::wire::{Datatype, Frame, Invalid, Opcode, Status};
use crate::net::control::explanation;
use crate::net::document::{Answer, Document, Key, Refusal, Write, Written, server_side};
use crate::net::hello::{self, Agreed};
use crate::net::socket::FULL_BYTES;

/// What one connection's requests may cost at once. One request may overshoot it.
const BUDGET_BYTES: usize = 32 << 20;
/// Besides its key and its value.
const WRITE_BYTES: usize = 2 << 10;
const MIN_READ_BYTES: usize = 2 << 20;

/// How large the document is cannot be known, so it is taken to be as large as any so far.
pub(super) fn read_cost_bytes(counters: &Counters) -> usize {
    MIN_READ_BYTES.max(counters.longest_value_bytes.get() as usize)
}

pub(super) fn write_cost_bytes(write: &Write) -> usize {
    let value_bytes = write
        .content
        .as_ref()
        .map_or(0, |content| content.value.len());
    WRITE_BYTES + write.key.bytes.len() + value_bytes
}

/// A request, for answering.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    pub(super) opcode: Opcode,
    pub(super) opaque: u32,
    pub(super) agreed: Agreed,
}

/// A refusal, and what to tell the user.
pub(super) struct Denial(pub(super) Status, pub(super) String);

impl From<Invalid> for Denial {
    fn from(Invalid { status, reason }: Invalid) -> Self {
        Self(status, reason.to_owned())
    }
}

impl Asked {
    pub(super) fn success(self) -> Frame<'static> {
        Frame::response(self.opcode, Status::SUCCESS, self.opaque)
    }

    pub(super) fn send(self, reply: Frame<'_>, out: &mut Vec<u8>) {
        if let Err(cause) = reply.encode(out) {
            self.deny(Denial(Status::E2BIG, cause.to_string()), out);
        }
    }

    pub(super) fn reply(self, value: &[u8], out: &mut Vec<u8>) {
        self.send(
            Frame {
                value,
                ..self.success()
            },
            out,
        );
    }

    pub(super) fn reply_json(self, status: Status, value: &[u8], out: &mut Vec<u8>) {
        let datatype = if self.agreed.has(hello::JSON) {
            Datatype::JSON
        } else {
            Datatype::empty()
        };
        self.send(
            Frame {
                datatype,
                value,
                ..Frame::response(self.opcode, status, self.opaque)
            },
            out,
        );
    }

    pub(super) fn deny(self, Denial(status, message): Denial, out: &mut Vec<u8>) {
        // Clients read the value of this one as a cluster config.
        if status == Status::NOT_MY_VBUCKET || message.is_empty() {
            return self.send(Frame::response(self.opcode, status, self.opaque), out);
        }
        let message = String::from_iter(message.chars().take(4096));
        self.reply_json(status, &explanation(&message), out);
    }

    fn refuse(self, refusal: Refusal, out: &mut Vec<u8>) {
        let status = refusal.status(self.agreed);
        let message = if let Refusal::Failed(message) = refusal {
            message
        } else {
            String::new()
        };
        self.deny(Denial(status, message), out);
    }
}

enum Outcome {
    Read(Result<Document, Refusal>),
    Wrote(Result<Written, Refusal>),
    Done(Result<(), Denial>),
}

struct Reply {
    asked: Asked,
    cost_bytes: usize,
    /// The key of a synchronous write.
    held: Option<Key>,
    outcome: Outcome,
}

#[derive(Default)]
pub(super) struct Replies {
    owed: FuturesOrdered<Pin<Box<dyn Future<Output = Reply> + Send>>>,
    cost_bytes: usize,
    held: KeySet,
}

impl Replies {
    pub(super) fn is_empty(&self) -> bool {
        self.owed.is_empty()
    }

    pub(super) fn cost_bytes(&self) -> usize {
        self.cost_bytes
    }

    pub(super) fn has_room(&self) -> bool {
        self.cost_bytes < BUDGET_BYTES
    }

    /// A synchronous write takes effect only later, so a request that follows it must wait.
    pub(super) fn holds(&self, key: &Key) -> bool {
        self.held.contains(key.collection, &key.bytes)
    }

    fn owe(
        &mut self,
        asked: Asked,
        cost_bytes: usize,
        held: Option<Key>,
        outcome: impl Future<Output = Outcome> + Send + 'static,
    ) {
        self.cost_bytes += cost_bytes;
        if let Some(key) = &held {
            self.held.insert(key.collection, &key.bytes);
        }
        self.owed.push_back(Box::pin(async move {
            Reply {
                asked,
                cost_bytes,
                held,
                outcome: outcome.await,
            }
        }));
    }

    pub(super) fn owe_read(&mut self, asked: Asked, cost_bytes: usize, answer: Answer<Document>) {
        self.owe(asked, cost_bytes, None, async {
            Outcome::Read(answer.await)
        });
    }

    pub(super) fn owe_write(
        &mut self,
        asked: Asked,
        write: Write,
        start: impl FnOnce(Write) -> Answer<Written>,
    ) {
        let cost_bytes = write_cost_bytes(&write);
        let (held, answer) = (write.durability.map(|_| write.key.clone()), start(write));
        self.owe(asked, cost_bytes, held, async {
            Outcome::Wrote(answer.await)
        });
    }

    pub(super) fn owe_outcome(
        &mut self,
        asked: Asked,
        done: impl Future<Output = Result<(), Denial>> + Send + 'static,
    ) {
        self.owe(asked, WRITE_BYTES, None, async {
            Outcome::Done(done.await)
        });
    }

    /// Appends those that are ready. If it appends none, the task is woken when one is.
    pub(super) fn talk(
        &mut self,
        context: &mut Context<'_>,
        counters: &Counters,
        out: &mut Vec<u8>,
    ) {
        let enough = out.len() + FULL_BYTES;
        while out.len() < enough
            && let Poll::Ready(Some(Reply {
                asked,
                cost_bytes,
                held,
                outcome,
            })) = self.owed.poll_next_unpin(context)
        {
            self.cost_bytes -= cost_bytes;
            if let Some(key) = held {
                self.held.remove(key.collection, &key.bytes);
            }
            if let Outcome::Read(Ok(document)) = &outcome {
                counters.note_value(document.content.value.len());
            }
            let (counter, encoded) = match outcome {
                Outcome::Read(Ok(document)) => (
                    &counters.reads,
                    server_side::reply_document(asked.success(), &document, asked.agreed, out),
                ),
                Outcome::Wrote(Ok(written)) => (
                    &counters.writes,
                    server_side::reply_written(asked.success(), &written, asked.agreed, out),
                ),
                Outcome::Read(Err(refusal)) | Outcome::Wrote(Err(refusal)) => {
                    asked.refuse(refusal, out);
                    (&counters.refusals, Ok(0))
                }
                Outcome::Done(done) => {
                    match done {
                        Ok(()) => asked.reply(&[], out),
                        Err(denial) => asked.deny(denial, out),
                    }
                    continue;
                }
            };
            counter.add(1);
            if encoded.is_err() {
                asked.refuse(Refusal::TooLarge, out);
            }
        }
    }
}
