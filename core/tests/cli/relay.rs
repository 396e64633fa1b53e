//! An outside controller, which opens both ends and relays between two nodes.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex, mpsc};

use seqfeed::dcp::wire::{Frame, Opcode, Status};

use crate::support::*;

/// Marks the controller's own requests, whose replies are not passed on.
const OURS: u32 = 0xc0de_0000;

fn pass_on(mut from: Raw, to: Arc<Mutex<Raw>>, replies: mpsc::Sender<Status>) {
    while let Some(frame) = from.receive() {
        match frame.opaque {
            OURS => drop(replies.send(frame.status())),
            _ => drop(to.lock().unwrap().0.write_all(&frame.bytes)),
        }
    }
}

#[test]
fn a_controller_can_replicate_a_partition_and_then_move_it() {
    let (a, b) = (
        Node::single(),
        Node::with(&["--name", "b", "--partitions", "1"]),
    );
    a.put("before", "v");
    ok(&["topology", &a.address, "a", "b"]);
    let mut controller = Raw::connect(&b.address);
    assert_eq!(controller.set_role(0, 2), Status::SUCCESS);

    let (mut producer, mut consumer) = (Raw::connect(&a.address), Raw::connect(&b.address));
    assert_eq!(
        [producer.open(true, "relay"), consumer.open(false, "relay")],
        [Status::SUCCESS; 2]
    );
    let writer = |end: &Raw| Arc::new(Mutex::new(Raw(TcpStream::try_clone(&end.0).unwrap())));
    let ((to_producer, to_consumer), (sender, replies)) =
        ((writer(&producer), writer(&consumer)), mpsc::channel());
    let relays = [(producer, &to_consumer), (consumer, &to_producer)].map(|(from, to)| {
        let (to, sender) = (Arc::clone(to), sender.clone());
        std::thread::spawn(|| pass_on(from, to, sender))
    });
    let tell = |end: &Mutex<Raw>, opcode, extras: &[u8]| {
        end.lock().unwrap().send([Frame {
            extras,
            ..Frame::request(opcode, 0, OURS)
        }]);
        assert_eq!(
            replies.recv_timeout(DEADLINE),
            Ok(Status::SUCCESS),
            "{opcode:?}"
        );
    };

    tell(&to_consumer, Opcode::ADD_STREAM, &[0; 4]);
    ok(&[
        "put",
        &a.address,
        "durable",
        "v",
        "--durability",
        "majority",
    ]);
    tell(&to_consumer, Opcode::CLOSE_STREAM, &[]);
    tell(&to_producer, Opcode::CLOSE_STREAM, &[]);
    a.put_plainly("after", "v");
    tell(&to_consumer, Opcode::ADD_STREAM, &[0, 0, 0, 1]);
    until(|| controller.role(0) == 1);
    assert_eq!(Raw::connect(&a.address).role(0), 4);
    assert_eq!(
        Vec::from_iter(b.documents().into_keys()),
        ["after", "before", "durable"]
    );
    b.put_plainly("moved", "v");

    for end in [to_producer, to_consumer] {
        end.lock().unwrap().0.shutdown(Shutdown::Both).unwrap();
    }
    relays.into_iter().for_each(|relay| relay.join().unwrap());
}
