//! Which writes a `ClusterClient` repeats, and where it sends them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use seqfeed::Seqno;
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
            let [a, b] = [&a, &b].map(|node| Coordinated::to(&node.address));
            let nodes = [&*a.address, &b.address];
            a.set_map("c", 1, &nodes, &[0; 4]);
            let routing = RoutingConfig::new([&a.address]);
            let mut cluster = ClusterClient::connect(&routing).await.unwrap();
            old.answer([None]);
            let writing = tokio::spawn(async move {
                let outcome = cluster.write(&set_if(condition)).await;
                (outcome, cluster.get(&"k".into()).await)
            });
            until(|| old.writes() == 1).await;
            b.set_map("c", 2, &nodes, &[1; 4]);
            let (outcome, read) = writing.await.unwrap();
            assert_eq!((refusal(outcome), new.writes()), (expected, repeats));
            assert_eq!(read.unwrap(), None);
        }
    });
}
