//! Each error that has a cause returns it from `source`, and leaves it out of its own message.

use std::error::Error as _;
use std::io;
use std::sync::Arc;

use seqfeed::net::{
    Client, ClientConfig, Error, Follower, FollowerConfig, Node, RemoteSubscription,
};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Engine, Request, RoleError, StoreError};
use tokio::net::TcpListener;

use crate::causes::messages;
use crate::support::run;

fn assert_chain<Cause: std::error::Error + 'static>(error: &Error, message: &str) {
    let cause = error.source().unwrap().downcast_ref::<Cause>().unwrap();
    assert_eq!(messages(error), [message, &cause.to_string()]);
}

#[test]
fn each_error_has_its_cause_as_its_source() {
    run(async {
        let engine = Engine::open(MemoryStore::new(), Config::new()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();

        let in_use = Node::builder(&engine, "a", &address).start().await;
        assert_chain::<io::Error>(&in_use.unwrap_err(), &format!("cannot listen on {address}"));

        // The listener never answers.
        let config = ClientConfig::new().connect_timeout(std::time::Duration::from_millis(1));
        let silent = Client::connect(&address, &config).await.unwrap_err();
        assert_chain::<io::Error>(&silent, &format!("cannot connect to {address}"));

        let follower = Follower::new(&engine, FollowerConfig::new("a")).unwrap();
        let active = follower.follow(&address, [0]).await.unwrap_err();
        assert_chain::<RoleError>(&active, "cannot change partition 0");
    });
    assert_chain::<io::Error>(&io::Error::other("reset").into(), "the connection failed");

    let host = Error::Host(StoreError::Failed(Arc::new(io::Error::other("full"))).into());
    assert_eq!(messages(&host), ["the store failed", "full"]);
}

#[test]
fn a_remote_subscriber_gets_each_cause_of_a_failed_store_once() {
    run(async {
        let engine = Engine::open(MemoryStore::new(), Config::new()).unwrap();
        let node = Node::builder(&engine, "a", "127.0.0.1:0")
            .start()
            .await
            .unwrap();
        let (address, config) = (node.local_addr().to_string(), ClientConfig::new());
        let request = Request::from_start().partitions([0]);
        let mut events = RemoteSubscription::connect(&address, &config, request)
            .await
            .unwrap();

        engine.fence_partition(0, "full").unwrap();
        let error = loop {
            match events.recv().await {
                Ok(event) => assert!(event.is_some(), "the stream has ended with no error"),
                Err(error) => break error,
            }
        };
        assert_eq!(messages(&error)[1..], ["the store failed", "full"]);
    });
}
