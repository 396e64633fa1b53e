//! A partition moves to another node while a writer goes on, and no write is lost.

mod common;

use std::thread;

use common::{Connection, Node, Result};
use seqfeed::dcp::{ConsumerEvent, finish_move};
use seqfeed::stores::memory::WriteError;
use seqfeed::{Role, Unavailable};

fn main() -> Result {
    let (a, b) = (
        Node::open("a", Role::Active)?,
        Node::open("b", Role::Replica)?,
    );
    let mut connection = Connection::open(&a, &b)?;

    let written = thread::scope(|scope| {
        let writer = scope.spawn(|| write_until_refused(&a));
        let moved = (|| {
            connection.run_until(|_, _| b.partition.high_seqno().0 >= 1000)?;
            connection.consumer.take_over(0)?;
            let ended = |event: &_| matches!(event, ConsumerEvent::StreamEnded { .. });
            connection.run_until(|connection, _| connection.events.iter().any(ended))?;
            // This checks that b really is active, with all that a had.
            Result::Ok(finish_move(&a.engine, &b.engine, b.name, 0)?)
        })();
        let moved = moved.inspect_err(|_| a.engine.close());
        moved.and(writer.join().map_err(|_| "the writer panicked")?)
    })?;

    println!("a acknowledged {written} writes before it was fenced");
    assert!((0..written).all(|number| b.get(&format!("order:{number}")).is_some()));
    b.put("order:next", "written on b")?;
    Connection::open(&b, &a)?.catch_up(&b, &a)?;
    println!(
        "b has them all, and a is its replica: {:?}",
        a.get("order:next")
    );
    assert!(a.get("order:next").is_some());
    Ok(())
}

/// Returns how many writes succeeded. A real host would then send its clients to the new node.
fn write_until_refused(node: &Node) -> Result<u64> {
    let mut written = 0;
    loop {
        match node.put(&format!("order:{written}"), "two coffees") {
            Ok(_) => written += 1,
            Err(WriteError::Unavailable(Unavailable::NotActive { .. })) => return Ok(written),
            Err(other) => return Err(other.into()),
        }
    }
}

#[test]
fn runs() -> Result {
    main()
}
