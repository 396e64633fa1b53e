//! Starting, guarding, watching and stopping a node.

use std::collections::BTreeSet;

use seqfeed::dcp::wire::Status;

use crate::support::*;

#[test]
fn a_node_listens_beyond_loopback_only_with_a_user_and_a_password() {
    let folder = tempfile::tempdir().unwrap();
    let data = folder.path().join("data");
    let serve = ["serve", "--data", text(&data)];
    for option in ["--listen", "--http"] {
        fails(
            &[&serve[..], &[option, "0.0.0.0:0"]].concat(),
            "is not a loopback address",
        );
    }
    fails(
        &[&serve[..], &["--user", "admin"]].concat(),
        "needs a password",
    );
    fails(
        &[&serve[..], &["--partitions", "1025"]].concat(),
        "1..=1024",
    );
    assert!(!data.exists());
}

#[test]
fn the_password_comes_from_a_file_or_the_environment_and_is_never_logged() {
    let mut node = Node::new();
    let file = node.path("password");
    std::fs::write(&file, "\u{feff}s3cret pass\r\n").unwrap();
    node.start(&[
        "--partitions",
        "1",
        "--user",
        "admin",
        "--password-file",
        text(&file),
        "--log",
        "trace",
    ]);
    let put = |password| {
        Running::start(
            command(&["put", &node.address, "k", "v", "--user", "admin"])
                .env("SEQFEED_PASSWORD", password),
        )
        .finish()
    };
    printed(put("s3cret pass"));
    assert!(error_message(put("s3cret")).contains("the user or the password is wrong"));
    fails(&["get", &node.address, "k"], "needs a user and a password");
    let misplaced = request(
        seqfeed::dcp::wire::Opcode::SASL_AUTH,
        b"PLAIN",
        b"\0s3cret pass\0admin",
    );
    assert_eq!(
        Raw::connect(&node.address).status_of(misplaced),
        Status::AUTH_ERROR
    );
    node.stop();
    assert!(node.log().contains("a login has failed") && !node.log().contains("s3cret"));
}

#[test]
fn nodes_and_tools_can_use_tls() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let hosts = [&a, &b].map(|node| node.address.trim_end_matches(":0").to_owned());
    let made = rcgen::generate_simple_self_signed(hosts).unwrap();
    let (cert, key) = (a.path("cert.pem"), a.path("key.pem"));
    std::fs::write(&cert, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let tls = [
        "--tls-ca",
        text(&cert),
        "--tls-cert",
        text(&cert),
        "--tls-key",
        text(&key),
    ];
    a.start(&[&tls[..], &["--partitions", "2"]].concat());
    b.start(&[&tls[..], &["--replica-of", &a.address]].concat());
    let securely = |arguments: &[&str]| ok(&[arguments, &tls[..2]].concat());
    securely(&["put", &a.address, "k", "v"]);
    securely(&["move", &a.address, &b.address]);
    assert_eq!(securely(&["get", &b.address, "k"]), "v");
    fails(&["get", &b.address, "k"], "seqfeed: ");
}

#[test]
fn a_folder_has_one_process_and_keeps_its_partitions_and_its_name() {
    let mut node = Node::with(&["--partitions", "3", "--name", "first"]);
    node.put("k", "v");
    fails(
        &[
            "serve",
            "--data",
            text(&node.path("data")),
            "--listen",
            "127.0.0.1:0",
        ],
        "another process is using",
    );
    node.stop();
    let other_count = Running::start(&mut node.serve_command(&["--partitions", "4"])).finish();
    assert!(error_message(other_count).contains("has 3 partitions"));
    node.start(&[]);
    assert!(ok(&["status", &node.address]).starts_with("Node \"first\", with 3 partitions\n"));
    assert_eq!(ok(&["get", &node.address, "k"]), "v");
}

#[test]
fn a_file_that_is_not_a_store_is_refused_untouched() {
    let node = Node::new();
    let file = node.path("data/seqfeed.redb");
    std::fs::create_dir(node.path("data")).unwrap();
    std::fs::write(&file, "my notes\n".repeat(1000)).unwrap();
    assert!(
        error_message(Running::start(&mut node.serve_command(&[])).finish())
            .contains("cannot open")
    );
    assert_eq!(
        std::fs::read_to_string(file).unwrap(),
        "my notes\n".repeat(1000)
    );
}

/// Dashboards depend on these, so none may go or change.
const METRICS: [&str; 22] = [
    "backfills_total counter",
    "changes_total counter",
    "failed_logins_total counter",
    "holes_total counter",
    "reads_total counter",
    "received_bytes_total counter",
    "refusals_total counter",
    "refused_connections_total counter",
    "rollbacks_total counter",
    "sent_bytes_total counter",
    "source_connections_total counter",
    "syncs_total counter",
    "writes_total counter",
    "connections gauge",
    "memory_bytes gauge",
    "open_prepares gauge",
    "partitions gauge",
    "pinned_memory_bytes gauge",
    "source_waiting_partitions gauge",
    "stream_lag_seqnos gauge",
    "streams gauge",
    "subscriptions gauge",
];

#[test]
fn metrics_count_what_has_happened_and_keep_a_name_as_text() {
    let node = Node::with(&["--name", "a", "--partitions", "1"]);
    let replica = Node::with(&["--name", "b\"} 1\nevil{\\", "--replica-of", &node.address]);
    node.put("k", "v");
    ok(&["get", &node.address, "k"]);
    fails(&["get", &node.address, "missing"], "no such document");
    replica.until_caught_up_with(&node);
    let (code, metrics) = node.http_get("/metrics");
    assert_eq!(code, 200);
    for line in [
        "writes_total 1",
        "reads_total 1",
        "refusals_total 1",
        "changes_total 1",
        "open_prepares 0",
        "rollbacks_total 0",
        "partitions{role=\"active\"} 1",
    ] {
        assert!(
            metrics.contains(&format!("\nseqfeed_{line}\n")),
            "{line} in {metrics}"
        );
    }
    assert!(
        metrics.contains(r#"name="b\"} 1\\nevil{\\",partition="0"} 0"#),
        "{metrics}"
    );
    assert!(
        metrics
            .lines()
            .all(|line| line.starts_with("# ") || line.starts_with("seqfeed_"))
    );
    let of_both = metrics + &replica.http_get("/metrics").1;
    let names = (of_both.lines()).filter_map(|line| line.strip_prefix("# TYPE seqfeed_"));
    assert_eq!(BTreeSet::from_iter(names), BTreeSet::from(METRICS));
    assert_eq!(ok(&["status", &replica.address]).lines().count(), 3);
    assert_eq!(node.http_get("/pools").0, 404);
}

#[test]
fn health_tells_a_lost_source_from_a_node_that_needs_its_operator() {
    let (mut a, b) = Node::pair("2");
    let health = |node: &Node| {
        let (code, body) = node.http_get("/health");
        format!(
            "{code} {}",
            json_lines(&body)[0]["status"].as_str().unwrap()
        )
    };
    until(|| health(&a) == "200 ok" && health(&b) == "200 ok");
    a.stop();
    until(|| health(&b) == "200 degraded");
    a.start(&[]);
    assert_eq!(health(&a), "503 failing");
    fails(
        &["put", &a.address, "k", "v"],
        "waits for `seqfeed confirm`",
    );
    assert_eq!(ok(&["confirm", &a.address]), "Confirmed 2 partitions.\n");
    ok(&["put", &a.address, "k", "v", "--durability", "majority"]);
    until(|| health(&a) == "200 ok" && health(&b) == "200 ok");
}

#[test]
fn a_node_that_is_told_to_stop_first_answers_the_durable_write_under_way() {
    let (mut a, b) = Node::pair("1");
    b.until_caught_up_with(&a);
    b.pause();
    let put = Running::start(&mut command(&[
        "put",
        &a.address,
        "k",
        "v",
        "--durability",
        "majority",
    ]));
    until(|| a.all_are("open_prepares", 1));
    a.process().signal("TERM");
    until(|| std::net::TcpStream::connect(&a.address).is_err());
    b.process().signal("CONT");
    printed(put.finish());
    a.stop();
}
