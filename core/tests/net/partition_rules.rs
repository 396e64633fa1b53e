//! A client of a feed that has a partition rule.

#![cfg(feature = "redb")]

use std::future::ready;

use redb::backends::InMemoryBackend;
use seqfeed::dcp::wire::{Frame, FrameKind, Opcode, Status};
use seqfeed::net::{Answer, Client, ClientConfig, Content, Document, Documents, Key, Refusal};
use seqfeed::net::{Server, ServerConfig, Write, Written};
use seqfeed::stores::redb::{Options, PartitionRule, RedbFeed};
use seqfeed::{Role, Seqno, partition_of};

use crate::support::*;

struct Host;

impl Documents for Host {
    fn get(&self, _: Key) -> Answer<Document> {
        Box::pin(ready(Err(Refusal::NotFound)))
    }

    fn write(&self, _: Write) -> Answer<Written> {
        Box::pin(ready(Ok(Written::new(1, Seqno(1), 1))))
    }
}

#[test]
fn our_client_learns_the_rule_and_one_that_hashes_whole_keys_is_told_why_it_is_refused() {
    run(async {
        let database = redb::Builder::new().create_with_backend(InMemoryBackend::new());
        let options = Options::new(config(Role::Active)).partition_by(PartitionRule::Prefix(1));
        let feed = RedbFeed::attach(database.unwrap(), options).unwrap();
        let server = Server::new(feed.engine(), ServerConfig::new("a").documents(Host)).unwrap();
        let (listener, address) = listen().await;
        tokio::spawn(server.serve(listener));

        let partition = partition_of(b"k", PARTITIONS);
        let mut keys = (0..).map(|byte| vec![b'k', byte]);
        let key = keys.find(|key| partition_of(key, PARTITIONS) != partition);
        let key = Key::new(0, key.unwrap());
        let mut client = Client::connect(&address, &ClientConfig::new())
            .await
            .unwrap();
        assert_eq!(client.partition_of(&key.bytes), partition);
        assert!(client.get(&key).await.unwrap().is_none());
        let written = client
            .write([&Write::set(key.clone(), Content::new("v"))])
            .await;
        assert!(written.unwrap()[0].is_ok());

        let vbucket = partition_of(&key.bytes, PARTITIONS);
        let get = Frame {
            kind: FrameKind::Request { vbucket },
            ..request(Opcode::GET, &key.bytes, b"")
        };
        assert_eq!(Raw::connect(&address).status_of(get), Status::EINVAL);
    });
}
