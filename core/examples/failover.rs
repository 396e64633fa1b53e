//! A replica takes over from a lost node, which later comes back as its replica.

mod common;

use common::{Connection, Node, Result};
use seqfeed::{Event, Request, Role};

fn main() -> Result {
    let (a, b) = (
        Node::open("a", Role::Active)?,
        Node::open("b", Role::Replica)?,
    );
    a.put("stock", "10")?;
    Connection::open(&a, &b)?.catch_up(&a, &b)?;
    let safe = a.engine.subscribe(Request::from_now())?.positions();

    // The connection is gone, and this write never reaches b. A subscriber of a has seen it.
    a.put("stock", "9")?;
    let ahead = a.engine.subscribe(Request::from_now())?.positions();

    // A coordinator has stopped a from accepting writes, and promotes b.
    a.engine.set_role(0, Role::Dead)?;
    b.engine.set_role(0, Role::Active)?;
    b.put("price", "3")?;
    println!("b is active, with stock {:?}", b.get("stock"));

    let mut feed = b.engine.subscribe(ahead)?;
    let Some(Event::Rollback(rollback)) = feed.recv()? else {
        return Err("the subscriber holds a write that was lost".into());
    };
    println!(
        "the subscriber must roll back to seqno {}",
        rollback.bound()
    );
    let position = safe.get(0).ok_or("partition 0 has no position")?;
    feed.resume(position.clone())?;

    a.engine.set_role(0, Role::Replica)?;
    Connection::open(&b, &a)?.catch_up(&b, &a)?;
    println!(
        "a follows b, with stock {:?} and price {:?}",
        a.get("stock"),
        a.get("price")
    );
    assert_eq!(
        [a.get("stock"), a.get("price")],
        [Some("10".into()), Some("3".into())]
    );
    Ok(())
}

#[test]
fn runs() -> Result {
    main()
}
