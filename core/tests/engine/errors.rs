//! Each error that has a cause returns it from `source`, and leaves it out of its own message.

use std::error::Error;
use std::io;

use seqfeed::{Config, DecodeError, Engine, OpenError, Request, Store, StoreError};

use crate::support::causes::messages;
use crate::support::*;

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}

#[test]
fn the_hosts_own_error_can_be_downcast_from_a_fence_and_from_a_stream() {
    let host = TestHost::threaded(Config::new());
    let mut feed = host.subscribe(Request::from_start());
    let full = io::Error::new(io::ErrorKind::StorageFull, "the disk is full");
    host.engine.fence_partition(0, full).unwrap();

    let fenced = host.partition(0).begin().unwrap_err();
    let ended = feed.recv_timeout(DEADLINE).unwrap_err();
    let cases: [(&(dyn Error + 'static), _); 2] = [
        (
            &fenced,
            "partition 0 is fenced until you mend the store and reopen the partition",
        ),
        (
            &ended,
            "the stream of partition 0 has ended (subscribe again from its position)",
        ),
    ];
    for (error, message) in cases {
        assert_eq!(
            messages(error),
            [message, "the store failed", "the disk is full"]
        );
        assert!(error.source().unwrap().is::<StoreError>());
        let cause = root_cause(error).downcast_ref::<io::Error>();
        assert_eq!(cause.unwrap().kind(), io::ErrorKind::StorageFull);
    }
}

#[test]
fn an_open_that_fails_has_its_cause() {
    let store = SpyStore::default();
    store.save_state(&[(0, b"not a state".to_vec())]).unwrap();
    let damaged = Engine::open(store, Config::new()).unwrap_err();
    let cause = damaged.source().unwrap().downcast_ref::<DecodeError>();
    assert_eq!(
        messages(&damaged),
        [
            "the state of partition 0 cannot be read",
            &cause.unwrap().to_string()
        ]
    );

    let refused = OpenError::System(io::Error::other("no threads"));
    assert_eq!(
        messages(&refused),
        ["the system refused a thread or a random seed", "no threads"]
    );
}
