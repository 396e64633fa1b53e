//! Logging in, and TLS.

use std::io::Write;

use seqfeed::dcp::wire::{Frame, Opcode, Status};
use seqfeed::net::{
    Client, ClientConfig, ClientTls, Credentials, Error, Follower, FollowerConfig,
    RemoteSubscription, ServerConfig, ServerTls,
};
use seqfeed::{Event, Request, Role};
use tokio_rustls::rustls::{self, pki_types::PrivateKeyDer};

use crate::support::*;

const PASSWORD: &str = "correct horse";

fn guarded(config: ServerConfig) -> ServerConfig {
    config
        .user(Credentials::new("admin", PASSWORD))
        .allow_control()
}

fn as_user(user: &str, password: &str) -> ClientConfig {
    ClientConfig::new().user(Credentials::new(user, password))
}

fn plain(message: &str) -> Frame<'_> {
    request(Opcode::SASL_AUTH, b"PLAIN", message.as_bytes())
}

#[test]
fn only_the_right_user_and_password_get_in_and_the_password_is_never_sent() {
    run(async {
        let node = Node::with(guarded).await;
        let proxy = Proxy::to(&node.address).await;
        assert_eq!(
            Client::connect(&proxy.address, &as_user("admin", PASSWORD))
                .await
                .unwrap()
                .name(),
            "a"
        );
        for config in [
            as_user("admin", "wrong"),
            as_user("other", PASSWORD),
            ClientConfig::new(),
        ] {
            let refused = Client::connect(&proxy.address, &config).await;
            assert!(matches!(refused, Err(Error::Login(_))), "{refused:?}");
        }
        assert_eq!(node.server.stats().failed_logins, 2);
        let transcript = String::from_utf8_lossy(&proxy.transcript.lock().unwrap()).into_owned();
        assert!(transcript.contains("SCRAM-SHA512") && !transcript.contains(PASSWORD));
        let debugged = format!("{:?} {:?}", node.server, as_user("admin", PASSWORD));
        assert!(debugged.contains("admin") && !debugged.contains(PASSWORD));
    });
}

#[test]
fn a_client_with_a_password_does_not_trust_a_server_without_one() {
    run(async {
        let node = Node::with(|config| config).await;
        let refused = Client::connect(&node.address, &as_user("admin", PASSWORD)).await;
        assert!(matches!(refused, Err(Error::Login(_))), "{refused:?}");
        assert_eq!(
            node.raw().status_of(plain("\0anyone\0anything")),
            Status::SUCCESS
        );
    });
}

#[test]
fn nothing_but_the_handshake_works_before_login() {
    run(async {
        let node = Node::with(guarded).await;
        let handshake = [
            Opcode::HELLO,
            Opcode::ERROR_MAP,
            Opcode::SASL_MECHANISMS,
            Opcode::SASL_AUTH,
            Opcode::SASL_STEP,
            Opcode::QUIT,
        ];
        let mut client = node.raw();
        // Half way through a login is not logged in.
        let first = request(Opcode::SASL_AUTH, b"SCRAM-SHA1", b"n,,n=admin,r=abc");
        assert_eq!(client.status_of(first), Status::AUTH_CONTINUE);
        for opcode in (0..=255)
            .map(Opcode)
            .filter(|opcode| !handshake.contains(opcode))
        {
            assert_eq!(
                client.status_of(request(opcode, b"default", b"")),
                Status::EACCESS,
                "{opcode:?}"
            );
        }
        let offered = client.ask(request(Opcode::SASL_MECHANISMS, b"", b"")).value;
        assert_eq!(offered, b"SCRAM-SHA512 SCRAM-SHA256 SCRAM-SHA1 PLAIN");
        assert_eq!(
            client.status_of(plain("\0admin\0correct horse")),
            Status::SUCCESS
        );
        assert_eq!(
            client.status_of(request(Opcode::PING, b"", b"")),
            Status::SUCCESS
        );
    });
}

#[test]
fn a_connection_is_closed_at_its_fourth_failed_login() {
    run(async {
        let node = Node::with(guarded).await;
        let mut client = node.raw();
        let step = request(Opcode::SASL_STEP, b"SCRAM-SHA1", b"c=biws,r=,p=");
        for attempt in [
            plain("\0admin\0correct hors"),
            plain("other\0admin\0correct horse"),
            plain("\0admin\0"),
            step,
        ] {
            assert_eq!(client.status_of(attempt), Status::AUTH_ERROR);
        }
        assert_eq!(client.receive(), None);
    });
}

#[test]
fn a_frame_before_login_has_at_most_4_kib() {
    run(async {
        let node = Node::with(guarded).await;
        let (mut client, mut bytes) = (node.raw(), Vec::new());
        assert_eq!(
            client.status_of(request(Opcode::HELLO, b"", &[0; 4072])),
            Status::SUCCESS
        );
        request(Opcode::HELLO, b"", &[0; 4074])
            .encode(&mut bytes)
            .unwrap();
        client.0.write_all(&bytes[..24]).unwrap();
        assert_eq!(client.receive(), None);
    });
}

#[allow(deprecated, reason = "ring is the provider that the command uses")]
pub fn tls_for(host: &str) -> (rustls::ServerConfig, rustls::ClientConfig) {
    let provider = std::sync::Arc::new(rustls::crypto::ring::default_provider());
    let made = rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    let server = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap();
    let client = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap();
    (
        server
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], key)
            .unwrap(),
        client.with_root_certificates(roots).with_no_client_auth(),
    )
}

#[test]
fn a_replica_and_a_subscriber_work_over_tls_and_nothing_is_in_the_clear() {
    run(async {
        let (server_tls, client_tls) = tls_for("127.0.0.1");
        let (source, replica) = (
            Node::with(|config| guarded(config).tls(server_tls)).await,
            Node::new("b", Role::Replica).await,
        );
        let (proxy, config) = (
            Proxy::to(&source.address).await,
            as_user("admin", PASSWORD).tls(client_tls),
        );
        source.put(0, "secret", &"value".repeat(100_000));
        let follower = Follower::new(
            &replica.engine,
            FollowerConfig::new("b").client(config.clone()),
        )
        .unwrap();
        follower.follow(&proxy.address, [0]).await.unwrap();
        replica.until_equal_to(&source).await;
        let mut feed = RemoteSubscription::connect(&proxy.address, &config, Request::from_start())
            .await
            .unwrap();
        assert!(
            matches!(feed.recv().await, Ok(Some(Event::Batch(batch))) if batch.changes().count() == 1)
        );
        assert!(!String::from_utf8_lossy(&proxy.transcript.lock().unwrap()).contains("secret"));

        let stranger = as_user("admin", PASSWORD).tls(tls_for("127.0.0.1").1);
        assert!(matches!(
            Client::connect(&source.address, &stranger).await,
            Err(Error::Connect { .. })
        ));
        assert!(
            Client::connect(&source.address, &as_user("admin", PASSWORD))
                .await
                .is_err()
        );
    });
}

#[test]
fn pem_that_cannot_be_used_is_refused_without_quoting_the_key() {
    let [(certificate, key), (_, other_key)] = [(); 2].map(|()| {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        (made.cert.pem(), made.signing_key.serialize_pem())
    });
    let server = |chain: &str, key: &str| ServerTls::from_pem(chain.as_bytes(), key.as_bytes());
    assert_eq!(
        format!("{:?}", server(&certificate, &key).unwrap()),
        "ServerTls { .. }"
    );
    let run_together = key.replace(['\r', '\n'], "x");
    for (chain, key, cause) in [
        (&*certificate, &*other_key, "cannot be used"),
        (&certificate, &run_together, "no valid PEM private key"),
        (&run_together, &key, "not valid PEM"),
        (&key, &key, "no PEM certificate"),
    ] {
        let message = server(chain, key).unwrap_err().to_string();
        assert!(
            message.contains(cause) && !message.contains("BEGIN"),
            "{message}"
        );
    }
    assert!(ClientTls::from_pem(certificate.as_bytes()).is_ok());
    assert!(matches!(ClientTls::from_pem(b""), Err(Error::Tls(_))));
}
