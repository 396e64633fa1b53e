//! Which writes a `ClusterClient` repeats, and where it sends them.

use std::collections::VecDeque;
use std::io::{self, Write as _};
use std::net::{Shutdown, TcpListener};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use seqfeed::Seqno;
use seqfeed::dcp::wire::Opcode;
use seqfeed::net::{
    Answer, ClusterClient, Condition, Content, Document, Documents, Error, Key, Refusal,
    RoutingConfig, Write, Written,
};

use crate::coordinated::Coordinated;
use crate::support::*;

#[derive(Default)]
struct Script {
    /// The answers to the next writes, where `None` is silence. Later writes are accepted.
    answers: VecDeque<Option<Refusal>>,
    writes: usize,
}

#[derive(Clone, Default)]
struct ScriptedHost(Arc<Mutex<Script>>);

impl ScriptedHost {
    async fn start() -> (Self, Node) {
        let host = Self::default();
        (
            host.clone(),
            Node::with(|config| config.documents(host)).await,
        )
    }

    fn answer(&self, answers: impl IntoIterator<Item = Option<Refusal>>) {
        *self.0.lock().unwrap() = Script {
            answers: answers.into_iter().collect(),
            writes: 0,
        };
    }

    fn writes(&self) -> usize {
        self.0.lock().unwrap().writes
    }
}

impl Documents for ScriptedHost {
    fn get(&self, _: Key) -> Answer<Document> {
        let refusal = self.0.lock().unwrap().answers.pop_front().flatten();
        Box::pin(async { Err(refusal.unwrap_or(Refusal::NotFound)) })
    }

    fn write(&self, _: Write) -> Answer<Written> {
        let mut script = self.0.lock().unwrap();
        script.writes += 1;
        match script.answers.pop_front() {
            None => Box::pin(async { Ok(Written::new(1, Seqno(1), 1)) }),
            Some(Some(refusal)) => Box::pin(async { Err(refusal) }),
            Some(None) => Box::pin(std::future::pending()),
        }
    }
}

fn set_if(condition: Condition) -> Write {
    let mut write = Write::set("k", Content::new("v"));
    write.condition = condition;
    write
}

fn refusal(outcome: Result<Written, Error>) -> Option<Refusal> {
    outcome.err().map(|cause| match cause {
        Error::Document(refusal) => refusal,
        other => panic!("{other:?}"),
    })
}

#[test]
fn only_a_set_with_no_condition_is_repeated_when_its_outcome_is_unknown() {
    use Refusal::{Ambiguous, Busy, Exists, InProgress, NotActive, Recommitting, TooLarge};
    run(async {
        let (host, node) = ScriptedHost::start().await;
        let routing = RoutingConfig::new([&node.address]);
        let mut cluster = ClusterClient::connect(&routing).await.unwrap();
        let (set, cas) = (set_if(Condition::Always), set_if(Condition::Cas(7)));
        for (write, answers, expected, tries) in [
            (
                &cas,
                &[Busy, InProgress, Recommitting, NotActive][..],
                None,
                5,
            ),
            (&cas, &[Busy, Exists], Some(Exists), 2),
            (&cas, &[Ambiguous], Some(Ambiguous), 1),
            (&set_if(Condition::Absent), &[Ambiguous], Some(Ambiguous), 1),
            (&Write::delete("k"), &[Ambiguous], Some(Ambiguous), 1),
            (&set, &[Ambiguous], None, 2),
            (&set, &[Ambiguous, TooLarge], Some(Ambiguous), 2),
        ] {
            host.answer(answers.iter().cloned().map(Some));
            let outcome = refusal(cluster.write(write).await);
            assert_eq!((outcome, host.writes()), (expected, tries), "{answers:?}");
        }
        host.answer([Busy, NotActive].map(Some));
        assert_eq!(cluster.get(&"k".into()).await.unwrap(), None);
    });
}

#[test]
fn a_write_that_is_unanswered_at_its_deadline_is_ambiguous_and_the_client_goes_on() {
    run(async {
        let (host, node) = ScriptedHost::start().await;
        let routing = RoutingConfig::new([&node.address]).retry_timeout(Duration::from_secs(2));
        let mut cluster = ClusterClient::connect(&routing).await.unwrap();
        host.answer([None]);
        let write = set_if(Condition::Always);
        assert_eq!(
            refusal(cluster.write(&write).await),
            Some(Refusal::Ambiguous)
        );
        assert_eq!(refusal(cluster.write(&write).await), None);
    });
}

#[test]
fn a_write_leaves_a_silent_node_once_the_map_has_replaced_it() {
    run(async {
        for (condition, expected, repeats) in [
            (Condition::Always, None, 1),
            (Condition::Absent, Some(Refusal::Ambiguous), 0),
        ] {
            let ((old, a), (new, b)) = (ScriptedHost::start().await, ScriptedHost::start().await);
            let [a, b] = [&a, &b].map(|node| Coordinated::to("c", &node.address));
            let nodes = [&*a.address, &b.address];
            a.set_map(1, &nodes, &[0; 4]);
            let routing = RoutingConfig::new([&a.address]);
            let mut cluster = ClusterClient::connect(&routing).await.unwrap();
            old.answer([None]);
            let writing = tokio::spawn(async move {
                let outcome = cluster.write(&set_if(condition)).await;
                (outcome, cluster.get(&"k".into()).await)
            });
            until(|| old.writes() == 1).await;
            b.set_map(2, &nodes, &[1; 4]);
            let (outcome, read) = writing.await.unwrap();
            assert_eq!((refusal(outcome), new.writes()), (expected, repeats));
            assert_eq!(read.unwrap(), None);
        }
    });
}

/// Returns the address of a proxy that withholds the first write and cuts its client off. The function
/// passes that write on, and returns once the node has answered it or closed the connection.
fn delaying_proxy(target: String) -> (String, impl FnOnce()) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (sender, withheld) = mpsc::channel();
    let first = Arc::new(Mutex::new(Some(sender)));
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let (mut near, mut far) = (Raw(near), Raw::connect(&target).0);
            let (mut from, mut to) = (far.try_clone().unwrap(), near.0.try_clone().unwrap());
            let replies = thread::spawn(move || drop(io::copy(&mut from, &mut to)));
            let first = Arc::clone(&first);
            thread::spawn(move || {
                while let Some(frame) = near.receive() {
                    let is_write = frame.opcode == Opcode::SET;
                    if let Some(sender) = first.lock().unwrap().take_if(|_| is_write) {
                        near.0.shutdown(Shutdown::Both).unwrap();
                        return sender.send((far, frame.bytes, replies)).unwrap();
                    }
                    let _ = far.write_all(&frame.bytes);
                }
            });
        }
    });
    let deliver = move || {
        let (mut far, write, replies) = withheld.recv_timeout(DEADLINE).unwrap();
        far.write_all(&write).unwrap();
        replies.join().unwrap();
    };
    (address, deliver)
}

#[test]
fn a_write_that_arrives_late_on_a_replaced_connection_takes_no_effect() {
    run(async {
        let (host, node) = ScriptedHost::start().await;
        let (address, deliver) = delaying_proxy(node.address.clone());
        let routing = RoutingConfig::new([address]);
        let mut cluster = ClusterClient::connect(&routing).await.unwrap();
        let mut other = ClusterClient::connect(&routing).await.unwrap();
        let set = |value| Write::set("k", Content::new(value));
        cluster.write(&set("older")).await.unwrap();
        cluster.write(&set("newer")).await.unwrap();
        deliver();
        assert_eq!(host.writes(), 2);

        // Neither another writer nor a read replaces the connection.
        other.write(&set("other")).await.unwrap();
        cluster.get(&"k".into()).await.unwrap();
        cluster.write(&set_if(Condition::Absent)).await.unwrap();
    });
}
