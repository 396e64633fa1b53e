//! What a server keeps to itself by default, and what a client is told about its certificate.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use seqfeed::dcp::wire::{Frame, HEADER_BYTES, Opcode, Status};
use seqfeed::net::{Client, ClientConfig, ClientTls, Credentials, Server, ServerConfig, ServerTls};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Engine};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsConnector, rustls};

use crate::causes::with_causes;
use crate::login::tls_for;
use crate::support::*;

fn user() -> Credentials {
    Credentials::new("u", "p")
}

fn plain() -> Frame<'static> {
    request(Opcode::SASL_AUTH, b"PLAIN", b"\0u\0p")
}

/// Serves every address, and returns the one on loopback.
pub async fn serve_widely(engine: &Engine, config: ServerConfig) -> String {
    let listener = TcpListener::bind("0.0.0.0:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let server = Server::new(engine, config.user(user())).unwrap();
    tokio::spawn(server.serve(listener));
    format!("127.0.0.1:{port}")
}

/// The first reply over TLS: its status, and its body.
async fn ask_over_tls(
    address: &str,
    tls: rustls::ClientConfig,
    frame: Frame<'_>,
) -> (Status, Vec<u8>) {
    let stream = TcpStream::connect(address).await.unwrap();
    let connecting =
        TlsConnector::from(Arc::new(tls)).connect("127.0.0.1".try_into().unwrap(), stream);
    let (mut stream, mut bytes) = (connecting.await.unwrap(), Vec::new());
    frame.encode(&mut bytes).unwrap();
    stream.write_all(&bytes).await.unwrap();
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header).await.unwrap();
    let mut body = vec![0; u32::from_be_bytes(header[8..12].try_into().unwrap()) as usize];
    stream.read_exact(&mut body).await.unwrap();
    (Status(u16::from_be_bytes([header[6], header[7]])), body)
}

#[test]
fn a_server_with_no_user_refuses_a_listener_beyond_loopback() {
    run(async {
        let engine = Engine::open(MemoryStore::new(), Config::new()).unwrap();
        let server = Server::new(&engine, ServerConfig::new("a")).unwrap();
        let listener = TcpListener::bind("0.0.0.0:0").await.unwrap();
        let refused = server.serve(listener).await.unwrap_err();
        assert!(refused.to_string().contains("needs a user"), "{refused}");
    });
}

#[test]
fn beyond_loopback_plain_needs_tls_or_the_option() {
    run(async {
        let engine = Engine::open(MemoryStore::new(), Config::new()).unwrap();
        let address = serve_widely(&engine, ServerConfig::new("a")).await;
        let mut client = Raw::connect(&address);
        let offered = client.ask(request(Opcode::SASL_MECHANISMS, b"", b""));
        assert_eq!(offered.value, b"SCRAM-SHA512 SCRAM-SHA256 SCRAM-SHA1");
        let refused = client.ask(plain());
        assert_eq!(refused.status(), Status::AUTH_ERROR);
        assert!(refused.value.starts_with(b"PLAIN needs TLS"));
        assert_eq!(
            client.status_of(request(Opcode::PING, b"", b"")),
            Status::EACCESS
        );
        Client::connect(&address, &ClientConfig::new().user(user()))
            .await
            .unwrap();

        let address = serve_widely(&engine, ServerConfig::new("a").allow_plain_without_tls()).await;
        assert_eq!(Raw::connect(&address).status_of(plain()), Status::SUCCESS);

        let (server_tls, client_tls) = tls_for("127.0.0.1");
        let address = serve_widely(&engine, ServerConfig::new("a").tls(server_tls)).await;
        assert_eq!(
            ask_over_tls(&address, client_tls, plain()).await.0,
            Status::SUCCESS
        );
    });
}

#[test]
fn the_cluster_map_gives_a_plain_port_as_plain() {
    run(async {
        let (server_tls, client_tls) = tls_for("127.0.0.1");
        let node = Node::with(|config| config.tls(server_tls).http_port(80)).await;
        let asked = request(Opcode::CLUSTER_CONFIG, b"", b"");
        let (_, map) = ask_over_tls(&node.address, client_tls, asked).await;
        let map: serde_json::Value = serde_json::from_slice(&map).unwrap();
        let port: u16 = node.address.rsplit_once(':').unwrap().1.parse().unwrap();
        assert_eq!(
            map["nodesExt"][0]["services"],
            serde_json::json!({"kvSSL": port, "mgmt": 80})
        );
    });
}

#[test]
fn a_certificate_that_will_not_do_is_refused_with_what_to_change() {
    let connect = async |is_ca, names: &[&str]| {
        let names = Vec::from_iter(names.iter().map(|&name| name.to_owned()));
        let (mut params, key) = (
            CertificateParams::new(names).unwrap(),
            KeyPair::generate().unwrap(),
        );
        params.is_ca = is_ca;
        let pem = params.self_signed(&key).unwrap().pem();
        let tls = ServerTls::from_pem(pem.as_bytes(), key.serialize_pem().as_bytes()).unwrap();
        let node = Node::with(|config| config.tls(tls)).await;
        let config = ClientConfig::new().tls(ClientTls::from_pem(pem.as_bytes()).unwrap());
        Client::connect(&node.address, &config).await.map(drop)
    };
    run(async {
        // The first is what a plain `openssl req -x509` makes.
        for is_ca in [
            IsCa::Ca(BasicConstraints::Unconstrained),
            IsCa::ExplicitNoCa,
        ] {
            let message = with_causes(&connect(is_ca, &[]).await.unwrap_err());
            let advice = "CA:FALSE -addext subjectAltName=IP:127.0.0.1";
            assert!(message.contains(advice), "{message}");
        }
        connect(IsCa::ExplicitNoCa, &["127.0.0.1"]).await.unwrap();
    });
}
