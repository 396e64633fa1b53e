//! `seqfeed forward`: runs the event loop of `tail`, with a NATS JetStream stream as its reader.
//!
//! `address` and `broker` reach the broker, and `stream` finds or creates the stream. `resume`
//! compares it with the `record` that the last run left in its `record_store`, and with the `nodes`.
//! `output` then turns lines into `message`s, and `publisher` sends them and reads each `answer`.
//! Where answers were lost, `unanswered` finds how far the broker has got.
//!
//! Three rules make the stream replay to the store, however a run or the broker ends:
//!
//! 1. The broker stores a message only directly after the one that was sent before it.
//! 2. A line is saved as possibly published before it is sent, and as delivered once it is acknowledged.
//! 3. Nothing is published until the stream is seen to hold the last acknowledged message, and to end
//!    in a message that the record accounts for.

mod address;
mod answer;
mod broker;
mod message;
mod nodes;
mod output;
mod publisher;
mod record;
mod record_store;
mod resume;
mod stream;
mod unanswered;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use seqfeed::net;

use crate::signals::StopSignals;
use crate::tail::{self, SourceArguments, SourceName};
use address::BrokerArguments;
use broker::Broker;
use nodes::NodeHistory;
use stream::SubjectPrefix;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("resume").required(true))]
pub struct ForwardArguments {
    /// Publish each partition's changes on the subject PREFIX.PARTITION
    #[arg(long, value_name = "PREFIX")]
    subject: SubjectPrefix,
    /// Resume from this file if it exists, and keep it up to date
    #[arg(long, value_name = "FILE", group = "resume")]
    position: Option<PathBuf>,
    /// Read under this name, so that the node keeps what has not been forwarded. The broker keeps the position
    #[arg(long, value_name = "NAME", group = "resume")]
    subscriber: Option<String>,
    /// If the stream does not match the position, publish a rollback of each partition and then everything again
    #[arg(long)]
    start_over: bool,
    /// Accept a stream that is in memory, or that discards messages which no consumer has read
    #[arg(long)]
    allow_discard: bool,
    #[command(flatten)]
    broker: BrokerArguments,
    #[command(flatten)]
    source: SourceArguments,
}

/// Why a run cannot go on, though the broker answers.
#[derive(Clone, Debug, thiserror::Error)]
enum Failure {
    #[error(
        "{0}; if that is no mistake, --start-over makes consumers forget each partition, and publishes everything again"
    )]
    Mismatch(String),
    #[error("another `forward` or another program is publishing to the stream {0}")]
    OtherPublisher(String),
    /// The stream has changed in a way that a new run can account for. For example, what a killed run
    /// had sent may reach the broker after the next run has looked.
    #[error("the run must start again")]
    MustRestart,
    #[error("{0}")]
    Other(String),
}

pub async fn run(arguments: ForwardArguments) -> Result<()> {
    let address = arguments.broker.address()?;
    let nodes = arguments.source.nodes.as_slice();
    ensure!(
        !nodes.iter().any(|node| node.contains(['@', '/'])),
        "give each node as HOST:PORT, and the broker's URL after --nats"
    );
    let name = arguments.subscriber.clone().map(|name| SourceName {
        name,
        from_now: false,
    });
    let mut source = arguments.source.source(name).await?;
    let history = NodeHistory::read(nodes, &source).await;
    if nodes.len() > 1 || history.as_ref().is_ok_and(|it| it.is_on_etcd) {
        source.origin.start_retrying();
    }
    let history = match history {
        // The subscription waits for the nodes, or reports why it cannot.
        Err(_) if source.origin.retries() => None,
        history => Some(history?),
    };
    let mut stop_signals = StopSignals::catch()?;
    loop {
        let opening = async {
            let file = arguments.position.as_deref().map(record_store::open_file);
            let (file, broker) = (file.transpose()?, Broker::connect(&address).await?);
            resume::open(&arguments, &source, history.as_ref(), broker, file).await
        };
        let opened = tokio::select! {
            opened = opening => opened,
            () = stop_signals.next() => return tail::interrupted(&source),
        };
        let outcome = match opened {
            Ok(printer) => tail::print(&source, printer, &mut stop_signals, false).await,
            Err(cause) => Err(cause),
        };
        match outcome {
            Err(cause) if matches!(cause.downcast_ref(), Some(Failure::MustRestart)) => {}
            Err(cause) if cause.is::<net::Error>() => {
                return Err(cause.context("cannot read from the node"));
            }
            outcome => return outcome,
        }
    }
}
