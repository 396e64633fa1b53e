//! Who can read a node's data, on its disk and over the network.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::*;

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

/// Writes a new certificate to `cert.pem` and `key.pem`, and a copy of the first to `trusted`.
fn renew_certificate(node: &Node, trusted: &str) {
    let (host, _) = node.address.split_once(':').unwrap();
    let made = rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
    fs::write(node.path("cert.pem"), made.cert.pem()).unwrap();
    fs::write(node.path(trusted), made.cert.pem()).unwrap();
    fs::write(node.path("key.pem"), made.signing_key.serialize_pem()).unwrap();
}

fn start_with_tls(node: &mut Node) {
    renew_certificate(node, "first.pem");
    let mut command = node.serve_command(&["--partitions", "1"]);
    command.arg("--tls-cert").arg(node.path("cert.pem"));
    node.start_as(command.arg("--tls-key").arg(node.path("key.pem")));
}

#[test]
fn a_nodes_files_are_private_in_a_folder_that_is_not() {
    let mut node = Node::new();
    let (data, store, rollback) = (
        node.path("data"),
        node.path(DATA),
        node.path("data/rollback"),
    );
    fs::create_dir(&data).unwrap();
    set_mode(&data, 0o755);
    node.start(&["--partitions", "1"]);
    assert_eq!((mode(&data), mode(&store)), (0o755, 0o600));
    assert_eq!(fs::read_dir(&data).unwrap().count(), 1);
    node.stop();

    fs::create_dir(&rollback).unwrap();
    set_mode(&rollback, 0o755);
    set_mode(&store, 0o664);
    node.start(&[]);
    assert_eq!((mode(&store), mode(&rollback)), (0o600, 0o700));
}

#[test]
fn a_node_that_had_a_user_starts_without_one_only_if_told_to() {
    let mut node = Node::new();
    let mut command = node.serve_command(&["--partitions", "1", "--user", "admin"]);
    node.start_as(command.env("SEQFEED_PASSWORD", "s3cret"));
    node.kill();
    assert!(node.refuses_to_start(&[]).contains("--drop-user"));
    // A start that fails drops nothing.
    node.refuses_to_start(&["--drop-user", "--partitions", "2"]);
    assert!(
        node.refuses_to_start(&["--drop-tls"])
            .contains("had a user")
    );
    node.start(&["--drop-user"]);
    node.stop();
    node.start(&[]);
    node.put("k", "v");
}

#[test]
fn a_start_that_is_refused_does_not_give_a_node_a_user() {
    let mut node = Node::single();
    node.stop();
    let mut refused = node.serve_command(&["--partitions", "2", "--user", "admin"]);
    error_message(refused.env("SEQFEED_PASSWORD", "s3cret").output().unwrap());
    node.start(&[]);
}

#[test]
fn a_node_that_had_tls_starts_without_it_only_if_told_to() {
    let mut node = Node::new();
    start_with_tls(&mut node);
    node.stop();
    assert!(node.refuses_to_start(&[]).contains("--drop-tls"));
    node.start(&["--drop-tls"]);
    node.stop();
    node.start(&[]);
    node.put("k", "v");
}

#[test]
fn a_hangup_reloads_the_certificate_unless_the_new_one_is_bad() {
    let mut node = Node::new();
    start_with_tls(&mut node);
    let is_trusted_by = |name| {
        let file = node.path(name);
        let status = with_input(&["status", &node.address, "--tls-ca", text(&file)], b"");
        status.status.success()
    };
    fs::write(node.path("key.pem"), "half written").unwrap();
    node.process().signal("HUP");
    until(|| node.log().contains("the old certificate stays in use"));
    let mut expired = rcgen::CertificateParams::default();
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let key = rcgen::KeyPair::generate().unwrap();
    fs::write(
        node.path("cert.pem"),
        expired.self_signed(&key).unwrap().pem(),
    )
    .unwrap();
    fs::write(node.path("key.pem"), key.serialize_pem()).unwrap();
    node.process().signal("HUP");
    until(|| node.log().contains("would refuse the new one"));
    fails(&["status", &node.address], "connect with TLS");
    renew_certificate(&node, "second.pem");
    assert!(is_trusted_by("first.pem") && !is_trusted_by("second.pem"));

    node.process().signal("HUP");
    until(|| node.log().contains("has been reloaded"));
    assert!(is_trusted_by("second.pem") && !is_trusted_by("first.pem"));
    node.stop();
}

#[test]
fn a_hangup_does_not_end_a_node_that_has_no_certificate() {
    let mut node = Node::single();
    node.process().signal("HUP");
    until(|| node.log().contains("no certificate to reload"));
    node.put("k", "v");
    node.stop();
}

#[test]
fn health_and_metrics_show_no_key_or_value_even_of_a_node_that_has_failed() {
    let (a, b) = Node::pair("1");
    a.put("secret-key", "secret-value");
    fails(&["get", &a.address, "secret-missing"], "no such document");
    b.until_caught_up_with(&a);
    fs::remove_file(a.path(DATA)).unwrap();
    let put = ["put", &a.address, "secret-key", "secret-too"];
    error_message(with_input(
        &[&put[..], &["--durability", "none"]].concat(),
        b"",
    ));
    a.until_health("failing", "has been removed");
    for (node, path) in [&a, &b]
        .into_iter()
        .flat_map(|node| [(node, "/health"), (node, "/metrics")])
    {
        let (_, body) = node.http_get(path);
        assert!(!body.contains("secret"), "{body}");
    }
}
