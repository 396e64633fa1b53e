//! crossbeam-channel: a bounded channel for each subscriber.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, Sender, bounded};

use super::{LARGE, SMALL};
use crate::pacing::Pace;
use crate::workload::{Size, Tally, Workload};

/// A message is one allocation, which several subscribers share.
pub fn round(work: &Workload) -> Result<Duration> {
    match work.subscribers {
        1 => run(work, |first, _| work.packed(first), read),
        _ => run(work, |first, scratch| work.shared(first, scratch), read),
    }
}

pub fn paced(work: &Workload) -> Result<Duration> {
    run(work, |first, _| work.packed(first), read_paced)
}

pub fn fixed_size(work: &Workload) -> Result<Duration> {
    fn inline<const BYTES: usize>(work: &Workload) -> Result<Duration> {
        let message = |index, _: &mut _| {
            let mut bytes = [0; BYTES];
            work.fill(index, &mut bytes);
            bytes
        };
        run(work, message, read)
    }
    match work.size {
        Size::Small => inline::<SMALL>(work),
        Size::Large => inline::<LARGE>(work),
    }
}

fn run<M: Clone + Send>(
    work: &Workload,
    message: impl Fn(u64, &mut Vec<u8>) -> M + Send,
    read: impl FnOnce(&Workload, &[Receiver<M>], &mut [Tally]) -> Result<()> + Send,
) -> Result<Duration> {
    let capacity = (work.size.window() / work.per_publish) as usize;
    let (senders, receivers): (Vec<Sender<M>>, Vec<_>) =
        (0..work.subscribers).map(|_| bounded(capacity)).unzip();
    let write = move || {
        let gone = |_| anyhow!("the reader has gone");
        let (last, others) = senders.split_last().context("no subscriber")?;
        let mut scratch = Vec::new();
        for first in work.publishes() {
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
    work: &Workload,
    receivers: &[Receiver<M>],
    tallies: &mut [Tally],
) -> Result<()> {
    let messages_per_turn = (256 / work.per_publish).max(1);
    while tallies.iter().any(|tally| tally.changes < work.changes) {
        for (receiver, tally) in receivers.iter().zip(&mut *tallies) {
            for _ in 0..messages_per_turn {
                work.unpack(receiver.recv()?.as_ref(), tally);
            }
        }
    }
    Ok(())
}

fn read_paced(
    work: &Workload,
    receivers: &[Receiver<Vec<u8>>],
    tallies: &mut [Tally],
) -> Result<()> {
    let (receiver, tally, mut pace) = (&receivers[0], &mut tallies[0], Pace::start());
    while tally.changes < work.changes {
        pace.wait();
        for _ in 0..receiver.len().max(1) {
            work.unpack(&receiver.recv()?, tally);
        }
    }
    Ok(())
}
