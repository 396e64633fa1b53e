//! A write that is confirmed only once a majority has it, and so outlives its node.

mod common;

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use common::{Connection, Node, Result};
use seqfeed::{Ambiguous, DurabilityLevel, Edit, Request, Requirement, Role, Topology};

fn main() -> Result {
    let (a, b) = (
        Node::open("a", Role::Active)?,
        Node::open("b", Role::Replica)?,
    );
    a.engine.set_topology(0, Topology::new(["a", "b"])?)?;

    // With no replica connected, the write times out, and its outcome is ambiguous.
    let short_timeout =
        Requirement::new(DurabilityLevel::Majority, Some(Duration::from_millis(10)));
    let outcome = a
        .engine
        .prepare(0, Edit::put(b"balance", b"50"), short_timeout)?
        .wait();
    println!("without b: {outcome:?}");
    assert_eq!((outcome, a.get("balance")), (Err(Ambiguous::Timeout), None));

    // This write is polled and not waited for, since the same thread drives the connection.
    let edit = Edit::put(b"balance", b"100");
    let mut write = pin!(
        a.engine
            .prepare(0, edit, DurabilityLevel::PersistOnMajority)?
    );
    let mut outcome = Poll::Pending;
    Connection::open(&a, &b)?.run_until(|_, context| {
        outcome = write.as_mut().poll(context);
        outcome.is_ready()
    })?;
    println!("with b: {outcome:?}");
    assert!(matches!(outcome, Poll::Ready(Ok(_))));

    // b may never have received the commit. It has the prepare, and commits that once it is active.
    drop(a);
    b.engine.set_role(0, Role::Active)?;
    b.engine.set_topology(0, Topology::new(["b"])?)?;
    let mut feed = b.engine.subscribe(Request::from_start())?;
    while b.get("balance").is_none() {
        feed.recv_timeout(Duration::from_secs(60))?;
    }
    println!("after the failover: {:?}", b.get("balance"));
    assert_eq!(b.get("balance").as_deref(), Some("100"));
    Ok(())
}

#[test]
fn runs() -> Result {
    main()
}
