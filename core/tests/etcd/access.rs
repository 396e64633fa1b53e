//! An etcd with TLS, client certificates and users.

use std::fs;
use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
};

use crate::cluster::*;
use crate::etcd::Etcd;
use crate::operator::free_address;
use crate::support::*;

/// Writes `ca.pem`, and `NAME.pem` and `NAME.key` for each of `etcd`, `node` and `named`.
fn write_certificates(folder: &Path, host: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let key = KeyPair::generate().unwrap();
    fs::write(
        folder.join("ca.pem"),
        authority.self_signed(&key).unwrap().pem(),
    )
    .unwrap();
    let issuer = Issuer::new(authority, key);
    // With logins on, etcd's gateway refuses a certificate that has a common name.
    let (plain, common) = (DnType::OrganizationName, DnType::CommonName);
    for (name, field) in [("etcd", &plain), ("node", &plain), ("named", &common)] {
        let mut params = CertificateParams::new([host.to_owned()]).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(field.clone(), name);
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &issuer).unwrap();
        fs::write(folder.join(format!("{name}.pem")), certificate.pem()).unwrap();
        fs::write(folder.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}

/// Adds the user "seqfeed", who may use only the keys of the cluster "test".
fn require_logins(etcd: &mut Etcd) {
    for arguments in [
        "user add root:secret",
        "user grant-role root root",
        "user add seqfeed:right",
        "role add nodes",
        "role grant-permission nodes --prefix readwrite /seqfeed/test/",
        "user grant-role seqfeed nodes",
        "auth enable",
    ] {
        etcd.control(&Vec::from_iter(arguments.split(' ')));
    }
    etcd.control_options.push("--user=root:secret".to_owned());
}

fn login(folder: &Path, password: &str) -> [String; 2] {
    let file = folder.join(password);
    fs::write(&file, password).unwrap();
    let file = format!("--etcd-password-file={}", text(&file));
    ["--etcd-user=seqfeed".to_owned(), file]
}

#[test]
#[ignore = "needs etcd"]
fn a_cluster_runs_on_an_etcd_with_tls_client_certificates_and_a_user() {
    let (mut etcd, folder) = (Etcd::new(), tempfile::tempdir().unwrap());
    write_certificates(folder.path(), etcd.address.split(':').next().unwrap());
    let file = |option, name: &str| format!("--{option}={}", text(&folder.path().join(name)));
    etcd.scheme = "https";
    etcd.options.extend([
        file("cert-file", "etcd.pem"),
        file("key-file", "etcd.key"),
        file("trusted-ca-file", "ca.pem"),
        "--client-cert-auth".to_owned(),
    ]);
    etcd.control_options = vec![
        file("cacert", "ca.pem"),
        file("cert", "node.pem"),
        file("key", "node.key"),
    ];
    etcd.start();
    require_logins(&mut etcd);

    let base = Cluster::on(&etcd, LONG_LEASE).with(&login(folder.path(), "right"));
    let trusting = base.with(&[file("etcd-ca", "ca.pem")]);
    let showing = |name| {
        let [chain, key] = ["pem", "key"].map(|kind| format!("{name}.{kind}"));
        trusting.with(&[file("etcd-cert", &chain), file("etcd-key", &key)])
    };
    let [mut a, b, _c] = showing("node").form(["a", "b", "c"]);
    a.load(0..20);
    // No token outlasts a restart of etcd.
    etcd.kill();
    etcd.start();
    a.stop();
    b.load(20..40);
    b.until_holding(0..40);

    Node::new().refuses(&showing("named"), "CommonName");
    Node::new().refuses(&base, "needs the certificates to trust");
    Node::new().refuses(&trusting, "received fatal alert");
    Node::new().refuses(&base.with(&[file("etcd-ca", "node.pem")]), "certificate");
}

#[test]
#[ignore = "needs etcd"]
fn a_login_that_etcd_refuses_ends_the_start() {
    let (mut etcd, folder) = (Etcd::started(), tempfile::tempdir().unwrap());
    let [right, wrong] = ["right", "wrong"].map(|password| login(folder.path(), password));
    let cluster = Cluster::on(&etcd, LONG_LEASE).with(&["--copies", "1"]);
    // A node that has a user can be started before etcd asks for one.
    let [mut a] = cluster.with(&right).form(["a"]);
    require_logins(&mut etcd);
    let b = cluster.with(&right).node("b");
    b.until_shares(&["a", "b"], 3, 3);
    a.stop();

    let with_a_dead_url = format!("{},http://{}", etcd.url(), free_address());
    for node in [&a, &Node::new()] {
        node.refuses(&cluster, "user name is empty");
        for urls in [&etcd.url(), &with_a_dead_url] {
            let cluster = Cluster::at(urls, LONG_LEASE).with(&wrong);
            node.refuses(&cluster, "invalid user ID or password");
        }
    }
    let other = [
        "--etcd",
        &etcd.url(),
        "--cluster",
        "other",
        &right[0],
        &right[1],
    ];
    assert!(
        Node::new()
            .refuses_to_start(&other)
            .contains("permission denied")
    );
}
