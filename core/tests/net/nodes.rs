//! Whole nodes in the library: their start, their rejoin and their health.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use seqfeed::dcp::wire::Opcode;
use seqfeed::net::{Client, ClientConfig, Credentials, Error, Node, NodeBuilder, Severity};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Durability, DurabilityLevel, Edit, Engine, Role, RoleError, Topology};

use crate::causes::with_causes;
use crate::support::{Raw, is_refused, request, run, until};

/// A machine with one partition. It keeps its port while it is down, so no other test can get that.
struct Host {
    name: &'static str,
    listener: TcpListener,
    address: String,
    store: MemoryStore,
    node: Option<Node>,
    /// This task closes every connection while no node is running.
    doorman: Option<tokio::task::JoinHandle<()>>,
    engine: Engine,
}

impl Host {
    fn new(name: &'static str, role: Role) -> Self {
        let (listener, store) = (
            TcpListener::bind("127.0.0.1:0").unwrap(),
            MemoryStore::new(),
        );
        listener.set_nonblocking(true).unwrap();
        Self {
            name,
            address: listener.local_addr().unwrap().to_string(),
            listener,
            engine: Engine::open(store.clone(), Config::new().partitions(1).role(role)).unwrap(),
            store,
            node: None,
            doorman: None,
        }
    }

    fn listener(&self) -> tokio::net::TcpListener {
        self.listener.try_clone().unwrap().try_into().unwrap()
    }

    async fn start(
        &mut self,
        adjust: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_>,
    ) -> Result<(), Error> {
        let builder = Node::builder(&self.engine, self.name, &self.address);
        if let Some(doorman) = self.doorman.take() {
            doorman.abort();
            let _ = doorman.await;
        }
        self.node = Some(adjust(builder.listener(self.listener())).start().await?);
        Ok(())
    }

    /// Leaves the engine open again, as a replica's host would open it, and no node running.
    async fn crash(&mut self) {
        self.node.take().unwrap().stop().await;
        self.engine.close();
        self.store = self.store.after_crash();
        let config = Config::new().partitions(1).role(Role::Replica);
        self.engine = Engine::open(self.store.clone(), config).unwrap();
        let listener = self.listener();
        self.doorman = Some(tokio::spawn(async move {
            while listener.accept().await.is_ok() {}
        }));
    }

    fn node(&self) -> &Node {
        self.node.as_ref().unwrap()
    }

    fn role(&self) -> Option<Role> {
        self.engine.partition(0).unwrap().info().role
    }

    /// Returns whether the write was accepted.
    fn put(&self, key: &str) -> bool {
        let (partition, edits) = (
            self.engine.partition(0).unwrap(),
            [Edit::put(key.as_bytes(), b"")],
        );
        self.store
            .write(&partition, edits, Durability::Synced)
            .is_ok()
    }

    fn keys(&self) -> Vec<String> {
        let mut keys = Vec::new();
        self.store.for_each(0, |change| {
            keys.push(change.key().escape_ascii().to_string())
        });
        keys.sort();
        keys
    }

    async fn until_it_has(&self, keys: &[&str]) {
        until(|| {
            let info = self.engine.partition(0).unwrap().info();
            self.keys() == keys && info.is_whole() && info.durable_seqno == info.high_seqno
        })
        .await;
    }

    fn cluster_config(&self) -> serde_json::Value {
        let mut client = Raw::connect(&self.address);
        client.ask(request(Opcode::SELECT_BUCKET, b"default", b""));
        client.ask(request(Opcode::CLUSTER_CONFIG, b"", b"")).json()
    }

    /// Returns the epoch of its cluster config, and the addresses in the partition's chain. Those
    /// are all the nodes that the config lists. A vacant place is empty.
    fn client_map(&self) -> (u64, Vec<String>) {
        let config = self.cluster_config();
        let map = &config["vBucketServerMap"];
        let servers: Vec<String> = serde_json::from_value(map["serverList"].clone()).unwrap();
        let chain: Vec<i32> = serde_json::from_value(map["vBucketMap"][0].clone()).unwrap();
        assert_eq!(map["numReplicas"], chain.len() - 1);
        assert_eq!(
            chain.iter().filter(|&&node| node >= 0).count(),
            servers.len()
        );
        let address = |&node: &i32| match usize::try_from(node) {
            Ok(node) => servers[node].replace("$HOST", "127.0.0.1"),
            Err(_) => String::new(),
        };
        (
            config["revEpoch"].as_u64().unwrap(),
            chain.iter().map(address).collect(),
        )
    }

    async fn until_it_lists(&self, chain: &[&str]) -> u64 {
        until(|| self.client_map().1 == chain).await;
        self.client_map().0
    }

    async fn until_health(&self, severity: Option<Severity>, problem: &str) {
        until(|| {
            let health = self.node().health();
            health.severity == severity && health.problems.concat().contains(problem)
        })
        .await;
    }
}

/// "a" and its replica "b", which both have the key "1".
async fn pair() -> (Host, Host) {
    let (mut a, mut b) = (Host::new("a", Role::Active), Host::new("b", Role::Replica));
    a.start(|it| it).await.unwrap();
    b.start(|it| it.replica_of(&a.address)).await.unwrap();
    assert!(a.put("1"));
    b.until_it_has(&["1"]).await;
    (a, b)
}

/// "a" is down, and alone has the key "lost". "b" has been promoted, and has written "2".
async fn replaced() -> (Host, Host) {
    let (mut a, mut b) = pair().await;
    b.crash().await;
    assert!(a.put("lost"));
    a.crash().await;
    b.start(|it| it).await.unwrap();
    assert_eq!(b.node().promote([0], &[]).await.unwrap(), [0]);
    assert!(b.put("2"));
    (a, b)
}

#[test]
fn the_cluster_config_has_the_replicas_that_are_up_and_the_best_informed_node_outranks_the_others()
{
    run(async {
        let (a, b) = pair().await;
        let [mut c, mut d] = ["c", "d"].map(|name| Host::new(name, Role::Replica));
        c.start(|it| it.replica_of(&a.address)).await.unwrap();
        d.start(|it| it.replica_of(&b.address)).await.unwrap();
        c.until_it_has(&["1"]).await;
        d.until_it_has(&["1"]).await;
        let of_active = a
            .until_it_lists(&[&a.address, &b.address, &c.address])
            .await;
        let (of_replica, of_cascade) = (c.client_map(), d.client_map());
        assert_eq!(of_replica.1[..2], [a.address.as_str(), &c.address]);
        assert!(of_active > of_replica.0 && of_replica.0 > of_cascade.0);

        let topology = Topology::new([Some("a"), Some("c")]).unwrap();
        a.engine.set_topology(0, topology).unwrap();
        assert_eq!(a.until_it_lists(&[&a.address, &c.address]).await, of_active);
        c.until_it_lists(&[&a.address, &c.address]).await;
        c.crash().await;
        assert_eq!(a.until_it_lists(&[&a.address, ""]).await, of_active);
    });
}

#[test]
fn a_promoted_node_outranks_its_old_source_in_the_cluster_config_and_leaves_it_out() {
    run(async {
        let (mut a, b) = pair().await;
        let before = a.until_it_lists(&[&a.address, &b.address]).await;
        a.crash().await;
        b.node().promote([0], &[]).await.unwrap();
        assert!(b.until_it_lists(&[&b.address, ""]).await > before);
    });
}

#[test]
fn a_node_beyond_loopback_does_not_send_its_clients_to_a_replica_on_loopback() {
    run(async {
        let (a, mut b) = (Host::new("a", Role::Active), Host::new("b", Role::Replica));
        let builder = Node::builder(&a.engine, a.name, "0.0.0.0:0");
        let _node = builder.listener(a.listener()).start().await.unwrap();
        b.start(|it| it.replica_of(&a.address)).await.unwrap();
        assert!(a.put("1"));
        b.until_it_has(&["1"]).await;
        assert_eq!(a.client_map().1, [a.address.as_str(), ""]);
    });
}

#[test]
fn a_node_on_loopback_does_not_have_its_clients_send_their_password_to_a_node_beyond_it() {
    run(async {
        let mut a = Host::new("a", Role::Active);
        a.start(|it| it).await.unwrap();
        // This reaches `a` on loopback, but is no loopback address.
        let source = a.address.replace("127.0.0.1", "0.0.0.0");
        for (name, is_allowed) in [("b", false), ("c", true)] {
            let mut replica = Host::new(name, Role::Replica);
            let started = replica.start(|it| {
                it.replica_of(&source).server(|config| match is_allowed {
                    true => config.allow_plain_without_tls(),
                    false => config,
                })
            });
            started.await.unwrap();
            let nodes = &replica.cluster_config()["nodesExt"];
            assert_eq!(nodes[1]["hostname"], "0.0.0.0");
            let has_http = [0, 1].map(|node| nodes[node]["services"].get("mgmt").is_some());
            assert_eq!(has_http, [true, is_allowed]);
        }
    });
}

#[test]
fn a_replica_is_incomplete_until_its_source_starts_and_follows_it_again_after_a_restart() {
    run(async {
        let (mut a, mut b) = (Host::new("a", Role::Active), Host::new("b", Role::Replica));
        b.start(|it| it.replica_of(&a.address)).await.unwrap();
        assert_eq!(b.node().health().severity, Some(Severity::Incomplete));
        assert!(a.put("1"));
        a.start(|it| it).await.unwrap();
        b.until_health(None, "").await;
        assert_eq!(b.keys(), ["1"]);

        b.crash().await;
        assert!(a.put("2"));
        b.start(|it| it).await.unwrap();
        b.until_it_has(&["1", "2"]).await;
    });
}

#[test]
fn the_source_that_is_given_at_every_start_undoes_no_move() {
    run(async {
        let (mut a, mut b) = pair().await;
        b.node()
            .follower()
            .take_over(&a.address, [0], Some(&b.address))
            .await
            .unwrap();
        b.crash().await;
        b.start(|it| it.replica_of(&a.address)).await.unwrap();
        a.crash().await;
        a.start(|it| it).await.unwrap();
        assert!(b.put("2") && !a.put("3"));
        a.until_it_has(&["1", "2"]).await;
    });
}

#[test]
fn a_promotion_is_refused_while_the_active_node_answers_and_then_the_old_one_follows_by_itself() {
    run(async {
        let (mut a, b) = pair().await;
        let refused = b.node().promote([0], &[]).await;
        assert!(is_refused(
            &refused,
            &[0],
            &RoleError::ActiveElsewhere("a".into())
        ));
        a.crash().await;
        b.until_health(Some(Severity::Degraded), "no stream").await;
        assert_eq!(b.node().promote([0], &[]).await.unwrap(), [0]);
        assert_eq!(b.node().promote([0], &[]).await.unwrap(), [0; 0]);
        assert!(b.put("2"));
        a.start(|it| it).await.unwrap();
        assert!(!a.put("3"));
        a.until_it_has(&["1", "2"]).await;
    });
}

#[test]
fn a_node_with_replicas_in_its_topology_takes_writes_after_a_restart_once_it_is_confirmed() {
    run(async {
        let (mut a, mut b) = pair().await;
        a.engine
            .set_topology(0, Topology::new(["a", "b"]).unwrap())
            .unwrap();
        a.crash().await;
        a.start(|it| it).await.unwrap();
        assert!(!a.put("early"));
        a.until_health(Some(Severity::Failing), "waiting to be confirmed")
            .await;
        assert_eq!(a.node().confirm([0]).await.unwrap(), [0]);
        let write = a
            .engine
            .prepare(0, Edit::put(b"2", b""), DurabilityLevel::Majority);
        write.unwrap().await.unwrap();
        b.until_it_has(&["1", "2"]).await;
        a.until_health(None, "").await;
        b.crash().await;
        a.until_health(Some(Severity::Degraded), "\"b\" has no stream")
            .await;
    });
}

#[test]
fn a_former_active_node_that_is_told_to_follow_is_told_to_rejoin_and_hands_over_its_writes() {
    run(async {
        let (mut a, b) = replaced().await;
        let discarded = Arc::new(Mutex::new(Vec::new()));
        let saved = Arc::clone(&discarded);
        let started = a.start(|it| {
            it.on_discard(move |discarded| {
                assert!(discarded.was_active());
                discarded.for_each(|change| {
                    saved.lock().unwrap().push(change.key().to_vec());
                    Ok(())
                })
            })
        });
        started.await.unwrap();
        assert!(!a.put("3"));
        a.until_health(Some(Severity::Failing), "replaced by \"b\"")
            .await;
        assert!(a.node().confirm([0]).await.is_err());

        let refused = a.node().follower().follow(&b.address, [0]).await;
        assert!(is_refused(&refused, &[0], &RoleError::NotAReplica));
        assert!(with_causes(&refused.unwrap_err()).contains("use `rejoin`"));
        assert_eq!(a.keys(), ["1", "lost"]);
        assert_eq!(
            a.node().follower().rejoin(&b.address, [0]).await.unwrap(),
            [0]
        );
        a.until_it_has(&["1", "2"]).await;
        assert_eq!(*discarded.lock().unwrap(), [b"lost"]);
    });
}

#[test]
fn with_no_handler_a_former_active_node_keeps_its_writes() {
    run(async {
        let (mut a, b) = replaced().await;
        a.start(|it| it.rejoin(&b.address)).await.unwrap();
        a.until_health(Some(Severity::Degraded), "`on_discard`")
            .await;
        assert_eq!(
            (a.role(), a.keys()),
            (Some(Role::Replica), vec!["1".into(), "lost".into()])
        );
        // A read to now would end with a write that is about to be discarded.
        let read_to_now = || {
            a.engine
                .subscribe(seqfeed::Request::from_start().until_now())
        };
        assert!(matches!(
            read_to_now(),
            Err(seqfeed::SubscribeError::Incomplete(0))
        ));
        a.engine.on_discard(|_| Ok(()));
        a.until_it_has(&["1", "2"]).await;
        until(|| read_to_now().is_ok()).await;
    });
}

#[test]
fn a_node_rejoins_only_one_that_has_taken_its_place() {
    run(async {
        let ((mut a, b), mut stranger) = (pair().await, Host::new("c", Role::Active));
        stranger.start(|it| it).await.unwrap();
        let refused = a.node().follower().rejoin(&stranger.address, [0]).await;
        assert!(is_refused(&refused, &[0], &RoleError::Unrelated));
        assert_eq!(
            a.node().follower().rejoin(&b.address, [0]).await.unwrap(),
            [0; 0]
        );
        a.crash().await;
        for (source, cause) in [
            (&b, RoleError::NotReplaced),
            (&stranger, RoleError::Unrelated),
        ] {
            let refused = a.start(|it| it.rejoin(&source.address)).await;
            assert!(is_refused(&refused, &[0], &cause), "{refused:?}");
        }
        a.start(|it| it.replica_of(&b.address)).await.unwrap();
        assert!(a.put("2"));
        b.until_it_has(&["1", "2"]).await;
    });
}

#[test]
fn a_node_that_listens_beyond_loopback_needs_a_user_before_it_dials_anything() {
    run(async {
        let (source, node) = (Host::new("a", Role::Active), Host::new("b", Role::Active));
        let builder = Node::builder(&node.engine, "b", "0.0.0.0:0");
        let refused = builder.rejoin(&source.address).start().await.unwrap_err();
        assert!(refused.to_string().contains("needs a user"), "{refused}");
        assert_eq!(
            source.listener.accept().unwrap_err().kind(),
            ErrorKind::WouldBlock
        );
        assert_eq!(node.role(), Some(Role::Active));
    });
}

#[test]
fn nodes_log_in_to_each_other_and_one_that_is_refused_promotes_nothing() {
    run(async {
        let user = |password| Credentials::new("user", password);
        let (mut a, mut b) = (Host::new("a", Role::Active), Host::new("b", Role::Replica));
        a.start(|it| it.user(user("right"))).await.unwrap();
        b.start(|it| it.user(user("right")).replica_of(&a.address))
            .await
            .unwrap();
        assert!(a.put("1"));
        b.until_it_has(&["1"]).await;
        b.crash().await;
        b.start(|it| it.user(user("wrong"))).await.unwrap();
        let refused = b.node().promote([0], &[]).await.unwrap_err();
        assert!(with_causes(&refused).contains("cannot log in"), "{refused}");
        assert_eq!(b.role(), Some(Role::Replica));
    });
}

#[test]
fn a_client_waits_until_a_node_has_started() {
    run(async {
        let (mut a, mut b) = (Host::new("a", Role::Active), Host::new("b", Role::Replica));
        a.start(|it| it).await.unwrap();
        b.start(|it| it.replica_of(&a.address)).await.unwrap();
        assert!(a.put("1"));
        b.until_it_has(&["1"]).await;
        // Its port stays open and silent, which holds up the start of the other.
        b.node.take().unwrap().stop().await;
        a.crash().await;
        a.doorman.take().unwrap().abort();

        let address = a.address.clone();
        let role = async {
            let client = Client::connect(&address, &ClientConfig::new()).await;
            client.unwrap().status([0]).await.unwrap()[0].info.role
        };
        let (started, role) = tokio::join!(a.start(|it| it), role);
        started.unwrap();
        assert_eq!(role, Some(Role::Active));
    });
}

#[test]
fn a_replica_of_a_replica_is_found_by_the_copy_that_it_has_replaced() {
    run(async {
        let (mut a, mut b) = pair().await;
        let mut c = Host::new("c", Role::Replica);
        c.start(|it| it.replica_of(&b.address)).await.unwrap();
        c.until_it_has(&["1"]).await;
        // Each change of the topology sends the source's peers along.
        a.engine
            .set_topology(0, Topology::new(["a"]).unwrap())
            .unwrap();
        a.engine.set_topology(0, None).unwrap();
        assert!(a.put("2"));
        b.until_it_has(&["1", "2"]).await;
        c.until_it_has(&["1", "2"]).await;
        a.crash().await;
        b.crash().await;
        assert_eq!(c.node().promote([0], &[]).await.unwrap(), [0]);

        b.start(|it| it).await.unwrap();
        a.start(|it| it).await.unwrap();
        assert!(c.put("3") && !a.put("4"));
    });
}

#[test]
fn a_new_replica_is_not_promoted_while_it_waits_for_its_source() {
    run(async {
        // The source's port is open and silent.
        let (a, mut b) = (Host::new("a", Role::Active), Host::new("b", Role::Replica));
        let address = b.address.clone();
        let promotion = async {
            let client = Client::connect(&address, &ClientConfig::new()).await;
            client.unwrap().promote([0], &[]).await
        };
        let (started, promoted) = tokio::join!(b.start(|it| it.rejoin(&a.address)), promotion);
        started.unwrap();
        assert!(is_refused(&promoted, &[0], &RoleError::Incomplete));
    });
}
