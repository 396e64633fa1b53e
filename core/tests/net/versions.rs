//! Every version and old values, for a remote subscriber.

use redb::backends::InMemoryBackend;
use redb::{Database, TableDefinition};
use seqfeed::dcp::Status;
use seqfeed::net::{ClientConfig, Error, RemoteSubscription, Server, ServerConfig};
use seqfeed::stores::redb::{Options, RedbFeed, Retention};
use seqfeed::{Config, Event, OldValue, RecvError, Request, Role, Seqno};

use crate::support::*;

const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");

fn commit(feed: &RedbFeed, rows: &[(&[u8], &[u8])]) {
    let txn = feed.begin_write().unwrap();
    let mut table = txn.open_table(ROWS).unwrap();
    for &(key, value) in rows {
        table.insert(key, value).unwrap();
    }
    drop(table);
    txn.commit().unwrap();
    feed.compact().unwrap();
}

#[test]
fn a_remote_reader_must_accept_missing_versions_and_then_gets_the_rest() {
    run(async {
        let database = Database::builder().create_with_backend(InMemoryBackend::new());
        let options = Options::new(Config::new())
            .table(ROWS)
            .keep_history(Retention::Bytes(1))
            .keep_old_values(true);
        let feed = RedbFeed::attach(database.unwrap(), options).unwrap();
        // A value of this size takes a frame of its own.
        let (long, longer) = (vec![1; 300_000], vec![2; 400_000]);
        commit(&feed, &[(b"a", &long), (b"b", b"")]);
        commit(&feed, &[(b"a", &longer), (b"c", b""), (b"c", b"x")]);
        let (listener, address) = listen().await;
        let server = Server::new(feed.engine(), ServerConfig::new("a")).unwrap();
        tokio::spawn(server.serve(listener));

        let (request, config) = (Request::from_start().until_now(), ClientConfig::new());
        let request = request.every_version().old_values();
        let mut reader = RemoteSubscription::connect(&address, &config, request)
            .await
            .unwrap();
        let Some(Event::MissingVersions(missing)) = reader.recv().await.unwrap() else {
            panic!("the reader was not told");
        };
        assert_eq!((missing.after(), missing.through()), (Seqno(0), Seqno(2)));
        let ignored = reader.recv().await.unwrap_err();
        assert!(matches!(ignored, Error::Recv(RecvError::MissingVersions(m)) if m == missing));
        reader.accept_missing_versions();

        let mut batches = Vec::new();
        while let Some(Event::Batch(batch)) = reader.recv().await.unwrap() {
            batches.push(batch);
        }
        let versions = batches.iter().flat_map(|batch| batch.versions());
        let seen = versions.map(|v| (v.change().value(), v.old_value(), v.ends_transaction()));
        let expected: [(&[u8], _, _); 4] = [
            (b"", OldValue::Unknown, false),
            (&longer, OldValue::Value(&long), false),
            (b"", OldValue::Absent, false),
            (b"x", OldValue::Value(b""), true),
        ];
        assert!(seen.eq(expected));
    });
}

#[test]
fn a_server_that_keeps_no_history_says_so() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        let (request, config) = (Request::from_start().every_version(), ClientConfig::new());
        let refusal = RemoteSubscription::connect(&node.address, &config, request)
            .await
            .unwrap_err();
        assert!(matches!(
            refusal,
            Error::Refused {
                status: Status::NOT_SUPPORTED,
                ..
            }
        ));
        assert!(refusal.to_string().contains("--keep-history"), "{refusal}");
    });
}
