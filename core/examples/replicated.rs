//! A replicated redb table: `replicated FILE NAME ADDRESS [SOURCE]`. Each input line is a key.

use redb::{Database, TableDefinition};
use seqfeed::stores::redb::{Options, RedbFeed};
use seqfeed::{BoxError, Config, Role, net::Node};

const LINES: TableDefinition<&[u8], &[u8]> = TableDefinition::new("lines");

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // A node that cannot follow its source still starts, and logs why.
    tracing_subscriber::fmt::init();
    let arguments = Vec::from_iter(std::env::args());
    let [_, file, name, address, source @ ..] = &arguments[..] else {
        return Err("usage: replicated FILE NAME ADDRESS [SOURCE]".into());
    };
    let role = source.first().map_or(Role::Active, |_| Role::Replica);
    let options = Options::new(Config::new().role(role)).table(LINES);
    let feed = RedbFeed::attach(Database::create(file)?, options)?;
    let mut node = Node::builder(&feed, name, address);
    for source in source {
        node = node.replica_of(source);
    }
    let _node = node.start().await?;
    for line in std::io::stdin().lines() {
        let (line, txn) = (line?, feed.begin_write()?);
        txn.open_table(LINES)?.insert(line.as_bytes(), b"")?;
        txn.commit()?;
    }
    Ok(feed.close()?)
}
