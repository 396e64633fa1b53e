//! What Couchbase's clients ask of a server before they stream.

use seqfeed::dcp::wire::{Frame, Opcode, Status};
use seqfeed::{Durability, Edit, Role};
use serde_json::json;

use crate::support::*;

#[test]
fn hello_grants_only_what_is_implemented_and_there_is_one_bucket() {
    run(async {
        let node = Node::with(|config| config).await;
        let mut client = node.raw();
        let granted = client.ask(request(
            Opcode::HELLO,
            b"agent",
            &[0, 0x12, 0, 0x0e, 0xff, 0xff, 0, 4],
        ));
        assert_eq!(granted.value, [0, 4, 0, 0x12]);
        assert_eq!(
            client.ask(request(Opcode::ERROR_MAP, b"", &[0, 2])).json()["version"],
            2
        );
        assert_eq!(
            client.status_of(request(Opcode::SELECT_BUCKET, b"other", b"")),
            Status::KEY_ENOENT
        );
        assert_eq!(
            client.status_of(request(Opcode::SELECT_BUCKET, b"default", b"")),
            Status::SUCCESS
        );
        assert_eq!(
            client.status_of(request(Opcode(0x05), b"counter", b"")),
            Status::UNKNOWN_COMMAND
        );
    });
}

#[test]
fn the_cluster_config_sends_clients_to_the_active_copy_and_its_revision_rises_with_a_change() {
    run(async {
        let (source, node) = (
            Node::new("a", Role::Active).await,
            Node::new("b", Role::Replica).await,
        );
        let mut client = node.raw();
        client.ask(request(Opcode::SELECT_BUCKET, b"default", b""));
        let mut config = || client.ask(request(Opcode::CLUSTER_CONFIG, b"", b"")).json();
        let first = config();
        assert_eq!(config(), first);
        node.follower.follow(&source.address, [0]).await.unwrap();
        node.engine.set_role(2, Role::Active).unwrap();
        node.engine.set_role(3, Role::Dead).unwrap();
        let second = config();
        assert!(second["rev"].as_u64().unwrap() > first["rev"].as_u64().unwrap());
        assert_eq!(
            second["vBucketServerMap"]["vBucketMap"],
            json!([[1, 0], [0, -1], [0, -1], [0, -1]])
        );
        let address =
            |node: usize| format!("127.0.0.1:{}", second["nodesExt"][node]["services"]["kv"]);
        assert_eq!([address(0), address(1)], [&*node.address, &source.address]);
        for node in second["nodesExt"].as_array().unwrap() {
            assert_eq!(node["services"]["mgmt"], node["services"]["kv"]);
        }
        // The Java client would look `$HOST` up. With no name, it uses the one that it dialled.
        assert_eq!(second["nodesExt"][0].get("hostname"), None);
        assert_eq!(second["nodesExt"][1]["hostname"], "127.0.0.1");
    });
}

#[test]
fn counters_sub_documents_and_time_to_live_are_refused_by_name() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        for (opcodes, name) in [
            ([0x05, 0x06], "no counters"),
            ([0x1c, 0x1d], "no time to live"),
            ([0xd0, 0xd1], "no sub-document commands"),
        ] {
            for opcode in opcodes.map(Opcode) {
                let refusal = node.raw().ask(request(opcode, b"key", b""));
                assert_eq!(refusal.status(), Status::UNKNOWN_COMMAND);
                assert!(refusal.json().to_string().contains(name), "{opcode:?}");
            }
        }
    });
}

#[test]
fn a_replica_that_does_not_know_a_branch_has_its_observer_try_again() {
    run(async {
        let node = Node::new("b", Role::Replica).await;
        let observe = request(Opcode::OBSERVE_SEQNO, b"", &[7; 8]);
        assert_eq!(node.raw().status_of(observe), Status::ETMPFAIL);
    });
}

#[test]
fn seqnos_are_reported_as_stats_as_a_list_and_by_branch() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        node.put(1, "a", "");
        let old = node.info(1).failover_log[0].uuid;
        let node = node.restarted("a").await;
        node.put(1, "b", "");
        node.write(1, [Edit::put(b"c", b"")], Durability::Buffered);
        let (new, mut client) = (node.info(1).failover_log[0].uuid, node.raw());

        let mut observe = |uuid: u64| {
            client.ask(Frame {
                value: &uuid.to_be_bytes(),
                ..Frame::request(Opcode::OBSERVE_SEQNO, 1, 0)
            })
        };
        let fields = |format, fields: &[u64]| {
            Vec::from_iter(
                [format, 0, 1]
                    .into_iter()
                    .chain(fields.iter().flat_map(|field| field.to_be_bytes())),
            )
        };
        assert_eq!(observe(new).value, fields(0, &[new, 2, 3]));
        assert_eq!(observe(old).value, fields(1, &[new, 2, 3, old, 1]));
        assert_eq!(observe(0).status(), Status::KEY_ENOENT);

        let all = client.ask(request(Opcode::GET_ALL_SEQNOS, b"", b"")).value;
        assert_eq!(
            (all.len(), &all[10..20]),
            (40, &[0, 1, 0, 0, 0, 0, 0, 0, 0, 3][..])
        );

        client.send([request(Opcode::STAT, b"vbucket-seqno", b"")]);
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let stats = std::iter::from_fn(|| client.receive()).take_while(|stat| !stat.key.is_empty());
        let stats = std::collections::BTreeMap::from_iter(
            stats.map(|stat| (text(stat.key), text(stat.value))),
        );
        assert_eq!(
            [
                &stats["vb_1:high_seqno"],
                &stats["vb_1:uuid"],
                &stats["vb_3:high_seqno"]
            ],
            ["3", &new.to_string(), "0"]
        );
        assert_eq!(
            client.status_of(request(Opcode::STAT, b"vbucket-seqno 4", b"")),
            Status::NOT_MY_VBUCKET
        );
        assert_eq!(
            client.status_of(request(Opcode::STAT, b"", b"")),
            Status::KEY_ENOENT
        );
    });
}

#[test]
fn collections_are_listed_and_found_by_name() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        node.engine.create_collection(8, "gone").unwrap();
        node.engine.create_collection(200, "or\"ders").unwrap();
        node.engine.drop_collection(8).unwrap();
        let mut client = node.raw();
        let collections =
            json!([{"uid": "0", "name": "_default"}, {"uid": "c8", "name": "or\"ders"}]);
        let manifest = json!({"uid": "3", "scopes": [{"uid": "0", "name": "_default", "collections": collections}]});
        assert_eq!(
            client.ask(request(Opcode::MANIFEST, b"", b"")).json(),
            manifest
        );
        let mut find =
            |path: &str| client.ask(request(Opcode::COLLECTION_ID, b"", path.as_bytes()));
        assert_eq!(
            find("_default.or\"ders").extras,
            [0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 200]
        );
        assert_eq!(
            [find(".gone").status(), find("other.x").status()],
            [Status::UNKNOWN_COLLECTION, Status::UNKNOWN_SCOPE]
        );
    });
}

#[test]
fn a_role_is_set_with_its_topology_and_a_bad_request_changes_nothing() {
    run(async {
        let node = Node::new("a", Role::Replica).await;
        let mut client = node.raw();
        assert_eq!(
            [client.set_role(0, 9), client.set_role(4, 1)],
            [Status::EINVAL, Status::NOT_MY_VBUCKET]
        );
        let activate = |json: &'static str| Frame {
            extras: &[1],
            ..request(Opcode::SET_ROLE, b"", json.as_bytes())
        };
        for bad in [
            r#"{"topology":[["b","a"]]}"#,
            r#"{"topology":[[]]}"#,
            r#"{"other":1}"#,
        ] {
            assert_eq!(client.status_of(activate(bad)), Status::EINVAL, "{bad}");
        }
        assert_eq!(client.role(0), 2);
        client.send([
            activate(r#"{"topology":[["a",null]]}"#),
            Frame::request(Opcode::GET_ROLE, 0, 0),
        ]);
        assert_eq!(client.receive().unwrap().status(), Status::SUCCESS);
        assert_eq!(client.receive().unwrap().value, [0, 0, 0, 1]);
        assert_eq!(
            node.info(0).topology,
            seqfeed::Topology::new([Some("a"), None]).ok()
        );
        assert_eq!(
            node.client().await.status([0]).await.unwrap()[0].info,
            node.info(0)
        );
    });
}
