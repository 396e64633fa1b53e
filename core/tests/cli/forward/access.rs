//! The broker's login and TLS.

use std::fs;

use super::Forwarder;
use super::broker::Broker;
use crate::support::*;

#[test]
#[ignore = "it needs nats-server"]
fn it_logs_in_over_tls_and_never_shows_the_password() {
    let (node, mut broker) = (Node::single(), Broker::new());
    let host = broker.address.split_once(':').unwrap().0.to_owned();
    let [[cert, key], [other_cert, _]] = ["broker", "other"].map(|name| {
        let made = rcgen::generate_simple_self_signed([host.clone()]).unwrap();
        let paths = ["cert", "key"].map(|kind| broker.path(&format!("{name}.{kind}")));
        fs::write(&paths[0], made.cert.pem()).unwrap();
        fs::write(&paths[1], made.signing_key.serialize_pem()).unwrap();
        paths
    });
    let address = broker.address.clone();
    let with_login =
        |login| Forwarder::new(&node.address, &format!("nats://{login}@{address}"), false);
    let (right, wrong) = (with_login("me:secret%2F"), with_login("me:secret"));
    let trust = ["--nats-tls-ca", text(&cert)];
    let identity = ["--nats-tls-cert", text(&cert), "--nats-tls-key", text(&key)];
    let options = [&trust[..], &identity].concat();
    node.put("k", "v");

    let mut running = right.start(&[&options[..], &["--to-now"]].concat());
    right.until_it_says(&mut running, &format!("cannot connect to nats://{address}"));
    broker.start(&format!(
        "authorization {{ user: me, password: \"secret/\" }}\n\
         tls {{ cert_file: {cert:?}, key_file: {key:?}, ca_file: {cert:?}, verify: true }}"
    ));
    right.assert_exits(running, 0);
    let mut said = right.log();
    said += &wrong.fails(&options, "authorization violation");
    said += &right.fails(&["--nats-tls-ca", text(&other_cert)], "certificate");
    said += &right.fails(&trust, "cannot connect");
    said += &with_login("me:secret/").fails(&options, "percent-encoded");
    said += &Forwarder::new(&format!("nats://me:secret@{address}"), &address, false)
        .fails(&[], "HOST:PORT");
    let mut help = command(&["forward", "--help"]);
    said += &printed(Running::start(help.env("SEQFEED_NATS", "secret@host")).finish());
    assert!(!said.contains("secret"), "{said}");

    broker.kill();
    broker.start("");
    right.fails(&trust, "cannot connect");
    broker.replay().assert_equals(&node);
}
