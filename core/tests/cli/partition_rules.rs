//! A node that follows an embedded feed with a partition rule.

use redb::TableDefinition;
use redb::backends::InMemoryBackend;
use seqfeed::Config;
use seqfeed::stores::redb::{Options, PartitionRule, RedbFeed};

use crate::support::*;

const DOCUMENTS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("_default");

#[test]
fn a_new_replica_takes_its_sources_rule_and_keeps_it() {
    let database = redb::Builder::new().create_with_backend(InMemoryBackend::new());
    let options = Options::new(Config::new().partitions(8)).table(DOCUMENTS);
    let options = options.partition_by(PartitionRule::Delimiter(b'/'));
    let feed = RedbFeed::attach(database.unwrap(), options).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let source = seqfeed::net::Node::builder(&feed, "a", "127.0.0.1:0").start();
    let source = runtime.block_on(source).unwrap();
    let address = source.local_addr().to_string();

    let mut written = 0;
    let mut follows = |replica: &Node| {
        let txn = feed.begin_write().unwrap();
        let key = format!("order/{written}");
        (txn.open_table(DOCUMENTS)
            .unwrap()
            .insert(key.as_bytes(), b"1"))
        .unwrap();
        txn.commit().unwrap();
        written += 1;
        let seqnos = || replica.each("high_seqno").into_iter();
        until(|| seqnos().filter_map(|seqno| seqno.as_u64()).sum::<u64>() == written);
    };
    let mut replica = Node::with(&["--name", "b", "--replica-of", &address]);
    follows(&replica);
    replica.stop();
    replica.start(&[]);
    follows(&replica);
    follows(&Node::with(&[
        "--name",
        "c",
        "--partitions",
        "8",
        "--replica-of",
        &address,
    ]));
    runtime.block_on(source.stop());
}
