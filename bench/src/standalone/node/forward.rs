//! The row `forward_vs_publisher`: `seqfeed forward` against a bare publisher of the same messages.
//!
//! Our time is that of the whole process, which reads a restarted node's store and saves its position.
//! The publisher gets the messages that we have just sent. It runs on one thread and then on two, and
//! the faster counts.

use std::time::Instant;

use anyhow::{Result, ensure};
use async_nats::Message;
use tokio::runtime::Builder;

use super::load::RunningLoad;
use super::served::{ServedNode, command};
use super::{NodeRowResult, NodeRun};
use crate::peers::nats::{Nats, STREAM, checksum};
use crate::standalone::Measurement;
use crate::tcp::runtime;

const TARGET: f64 = 0.7;

/// Returns the checksum of the messages that the node's documents must make.
fn expected_checksum(run: &NodeRun, node: &ServedNode, documents: u64) -> Result<u64> {
    let tail = command(&run.program, &["tail", &node.address, "--to-now"]).output()?;
    let mut messages = Vec::new();
    for line in str::from_utf8(&tail.stdout)?.lines() {
        let fields: serde_json::Value = serde_json::from_str(line)?;
        messages.push((format!("{STREAM}.{}", fields["partition"]), line));
    }
    ensure!(
        messages.len() as u64 == documents,
        "the node has other changes"
    );
    Ok(checksum(
        messages
            .iter()
            .map(|(subject, line)| (&**subject, line.as_bytes())),
    ))
}

pub fn against_publisher(run: &NodeRun) -> NodeRowResult {
    let Some(nats) = Nats::start()? else {
        return Ok(Err("nats-server is not installed"));
    };
    let documents = if run.brief { 2000 } else { 400_000 };
    let mut node = ServedNode::start(&run.program, &[])?;
    RunningLoad::start(run, &node, 0..documents, &[])?.finish()?;
    node.stop()?;
    node.restart()?;
    node.usage_at_rest()?;
    let expected = expected_checksum(run, &node, documents)?;
    let one_thread = runtime()?;
    let two_threads = (Builder::new_multi_thread().worker_threads(1).enable_all()).build()?;
    let take_verified = || -> Result<Vec<Message>> {
        let messages = one_thread.block_on(nats.take_stream())?;
        let found = checksum(
            messages
                .iter()
                .map(|it| (it.subject.as_str(), &*it.payload)),
        );
        ensure!(found == expected, "the stream has other messages");
        Ok(messages)
    };
    let round = || {
        let folder = tempfile::tempdir()?;
        let mut forward = command(&run.program, &["forward", &node.address, "--to-now"]);
        forward.args(["--nats", &nats.address, "--subject", STREAM, "--position"]);
        forward.arg(folder.path().join("position"));
        one_thread.block_on(nats.create_stream())?;
        let start = Instant::now();
        let output = forward.output()?;
        let ours = documents as f64 / start.elapsed().as_secs_f64();
        ensure!(output.status.success(), "{}", output.stderr.escape_ascii());
        let (messages, mut theirs) = (take_verified()?, 0.0_f64);
        for runtime in [&one_thread, &two_threads] {
            runtime.block_on(nats.create_stream())?;
            let time = runtime.block_on(nats.publish(&messages))?;
            theirs = theirs.max(documents as f64 / time.as_secs_f64());
            take_verified()?;
        }
        Ok(Measurement::all([
            ("ratio", ours / theirs),
            ("target", TARGET),
            ("seqfeed_per_second", ours),
            ("peer_per_second", theirs),
        ]))
    };
    // The first round warms both sides.
    let rounds = (0..=run.rounds)
        .map(|_| round())
        .collect::<Result<Vec<_>>>()?;
    Ok(Ok(Measurement::medians(&rounds[1..])))
}
