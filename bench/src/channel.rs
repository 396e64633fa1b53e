//! crossbeam-channel's round: a bounded channel for each subscriber.
//!
//! A message is one allocation that holds all its keys and values, the cheapest way for a channel
//! to own borrowed bytes of any length. With several subscribers they share it behind an `Arc`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, Sender, bounded};

use crate::work::{KEY_BYTES, Tally, VALUE_BYTES, WINDOW_CHANGES, Work};

pub fn round(work: &Work) -> Result<Duration> {
    if work.subscribers == 1 {
        return run(work, |first, _| {
            let mut bytes =
                Vec::with_capacity(work.per_publish as usize * (KEY_BYTES + VALUE_BYTES));
            pack(work, first, &mut bytes);
            bytes
        });
    }
    run(work, |first, scratch| {
        scratch.clear();
        pack(work, first, scratch);
        Arc::<[u8]>::from(&scratch[..])
    })
}

/// One change to a message, with no allocation. Only changes of one fixed size can be sent so.
pub fn round_inline(work: &Work) -> Result<Duration> {
    run(work, |index, _| {
        let (mut bytes, (key, value)) = ([0; KEY_BYTES + VALUE_BYTES], work.change(index));
        bytes[..KEY_BYTES].copy_from_slice(key);
        bytes[KEY_BYTES..].copy_from_slice(value);
        bytes
    })
}

#[inline]
fn pack(work: &Work, first: u64, bytes: &mut Vec<u8>) {
    for index in first..first + work.per_publish {
        let (key, value) = work.change(index);
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(value);
    }
}

fn run<M>(work: &Work, message: impl Fn(u64, &mut Vec<u8>) -> M + Send) -> Result<Duration>
where
    M: Clone + AsRef<[u8]> + Send,
{
    let capacity = (WINDOW_CHANGES / work.per_publish) as usize;
    let (senders, receivers): (Vec<Sender<M>>, Vec<_>) =
        (0..work.subscribers).map(|_| bounded(capacity)).unzip();
    let write = move || {
        let gone = |_| anyhow!("the reader has gone");
        let (last, others) = senders
            .split_last()
            .ok_or_else(|| anyhow!("no subscriber"))?;
        let mut scratch = Vec::new();
        for first in (0..work.changes).step_by(work.per_publish as usize) {
            let message = message(first, &mut scratch);
            for sender in others {
                sender.send(message.clone()).map_err(gone)?;
            }
            last.send(message).map_err(gone)?;
        }
        Ok(())
    };
    work.time(write, move |tallies| read(work, &receivers, tallies))
}

/// Takes a run of messages from each channel in turn.
fn read<M: AsRef<[u8]>>(
    work: &Work,
    receivers: &[Receiver<M>],
    tallies: &mut [Tally],
) -> Result<()> {
    let messages_per_turn = (256 / work.per_publish).max(1);
    while tallies.iter().any(|tally| tally.changes < work.changes) {
        for (receiver, tally) in receivers.iter().zip(&mut *tallies) {
            for _ in 0..messages_per_turn {
                for change in receiver
                    .recv()?
                    .as_ref()
                    .chunks_exact(KEY_BYTES + VALUE_BYTES)
                {
                    let (key, value) = change.split_at(KEY_BYTES);
                    tally.add(key, value);
                }
            }
        }
    }
    Ok(())
}
