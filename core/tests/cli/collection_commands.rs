//! `seqfeed collections`, `create-collection` and `drop-collection`.

use seqfeed::net::{Client, ClientConfig};
use serde_json::Value;

use crate::collections::{key_in, put, split_pair};
use crate::operator::*;
use crate::support::*;

/// Returns the id of `name`, and how many of the node's partitions have it.
fn listed(node: &Node, name: &str) -> Option<(Value, Value)> {
    let mut all = json_lines(&ok(&["collections", &node.address, "--json"]));
    all.retain(|collection| collection["name"] == name);
    all.pop()
        .map(|it| (it["id"].clone(), it["partitions"].clone()))
}

fn get(node: &Node, partition: u16) -> std::process::Output {
    let key = key_in(partition);
    with_input(&["get", &node.address, &key, "--collection", "users"], b"")
}

#[test]
fn a_collection_is_created_and_dropped_in_every_partition_and_comes_back_empty() {
    let (mut a, b) = split_pair(&[], true);
    let create = ["create-collection", &a.address.clone(), "users"].map(String::from);
    let create = create.each_ref().map(String::as_str);
    assert!(ok(&create).starts_with("Created"));
    assert!(ok(&create).contains("exists already"));
    put(&a, 0, "users", "old");
    put(&b, 1, "users", "old");
    a.put(&key_in(0), "kept");
    let (first_id, count) = listed(&b, "users").unwrap();
    assert_eq!(count, 2);
    assert!(ok(&["collections", &a.address]).contains("_default"));

    fails(&["drop-collection", &a.address, "users"], "Give --yes");
    assert_eq!(printed(get(&b, 1)), "old");
    let drop = ["drop-collection", &b.address, "users", "--yes"];
    ok(&drop);
    fails(&drop, "there is no collection \"users\"");
    until(|| listed(&a, "users").is_none() && listed(&b, "users").is_none());

    ok(&create);
    assert_ne!(listed(&a, "users").unwrap().0, first_id);
    for (node, partition) in [(&a, 0), (&b, 1)] {
        until(|| error_message(get(node, partition)).contains("no such document"));
        put(node, partition, "users", "new");
    }
    a.kill();
    ok(&["promote", &b.address]);
    assert_eq!([0, 1].map(|id| printed(get(&b, id))), ["new", "new"]);
    assert_eq!(ok(&["get", &b.address, &key_in(0)]), "kept");
}

#[test]
fn a_drop_outlasts_a_crash_and_the_option_creates_the_name_afresh() {
    let mut node = Node::with(&["--partitions", "2", "--collection", "users"]);
    put(&node, 0, "users", "old");
    ok(&["drop-collection", &node.address, "users", "--yes"]);
    node.kill();
    node.start(&[]);
    assert_eq!(listed(&node, "users"), None);
    node.kill();
    node.start(&["--collection", "users"]);
    assert!(error_message(get(&node, 0)).contains("no such document"));
}

#[test]
fn a_replica_a_bad_name_and_a_missing_node_change_nothing() {
    let (a, b) = pair();
    ok(&["create-collection", &a.address, "users"]);
    for command in [
        &["create-collection", &b.address, "orders"][..],
        &["drop-collection", &b.address, "users", "--yes"],
    ] {
        fails(command, "is a replica of");
    }
    fails(&["create-collection", &a.address, "a.b"], "use 1 to 251");
    let drop_default = ["drop-collection", &a.address, "_default", "--yes"];
    fails(&drop_default, "cannot be dropped");
    // The nodes make these checks too, since any client can send the requests.
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let connect = async |node: &Node| {
            let client = Client::connect(&node.address, &ClientConfig::new()).await;
            client.unwrap()
        };
        let (mut active, mut replica) = (connect(&a).await, connect(&b).await);
        let id = active.collection_id("users").await.unwrap();
        for (outcome, cause) in [
            (active.create_collection("serve.settings").await, "1 to 251"),
            (active.drop_collection(0).await, "reserved"),
            (replica.create_collection("orders").await, "is active"),
            (replica.drop_collection(id).await, "is active"),
        ] {
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    });
    assert_eq!(listed(&a, "users").unwrap().1, 4);
    assert_eq!(listed(&a, "orders"), None);

    let (a, mut b) = split_pair(&["--collection", "users"], false);
    put(&a, 0, "users", "kept");
    b.kill();
    let drop = ["drop-collection", &a.address, "users", "--yes"];
    fails(&drop, "nothing has changed");
    assert_eq!(printed(get(&a, 0)), "kept");
}
