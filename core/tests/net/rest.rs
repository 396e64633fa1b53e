//! Couchbase's REST routes, which a server answers on its own port.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use seqfeed::dcp::wire::{Opcode, Status};
use seqfeed::net::{ClientConfig, ClusterClient, Credentials, RoutingConfig, Server, ServerConfig};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Engine, Role};
use serde_json::{Value, json};
use tokio_rustls::rustls;

use crate::login::tls_for;
use crate::privacy::serve_widely;
use crate::support::*;

const BUCKET: &str = "/pools/default/buckets/default";
const STREAM: &str = "/pools/default/bs/default";

fn get(path: &str, login: Option<&str>) -> String {
    let login = login.map_or(String::new(), |login| {
        format!("Authorization: Basic {}\r\n", STANDARD.encode(login))
    });
    format!("GET {path} HTTP/1.1\r\nHost: node.test:1\r\n{login}\r\n")
}

/// Returns the status code, the headers and the body.
fn exchange(mut stream: impl Read + Write, request: &str) -> (u16, String, Value) {
    let mut response = String::new();
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    assert!(head.ends_with(&format!("Content-Length: {}", body.len())));
    let code = head[9..12].parse().unwrap();
    (code, head.to_owned(), serde_json::from_str(body).unwrap())
}

fn ask(address: &str, request: &str) -> (u16, String, Value) {
    exchange(Raw::connect(address).0, request)
}

/// Returns a stream's configs, until the server ends it.
fn configs(address: &str) -> impl Iterator<Item = Value> + use<> {
    let mut stream: TcpStream = Raw::connect(address).0;
    stream.write_all(get(STREAM, None).as_bytes()).unwrap();
    let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "HTTP/1.1 200 OK");
    let configs = lines.filter(|line| line.starts_with('{'));
    configs.map(|line| serde_json::from_str(&line).unwrap())
}

fn port_of(address: &str) -> u16 {
    address.rsplit_once(':').unwrap().1.parse().unwrap()
}

#[test]
fn the_routes_give_the_version_and_the_bucket_with_the_host_that_was_dialled() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        let body = |path| {
            let (code, _, body) = ask(&node.address, &get(path, None));
            assert_eq!(code, 200, "{path}");
            body
        };
        let version = body("/pools")["implementationVersion"].clone();
        assert!(version.as_str().unwrap().starts_with("7.0.0-"));
        assert_eq!(body("/whoami"), json!({"id": ""}));

        let (bucket, port) = (body(BUCKET), port_of(&node.address));
        let address = format!("node.test:{port}");
        assert_eq!(bucket["bucketType"], "membase");
        assert_eq!(
            bucket["nodesExt"],
            json!([{"hostname": "node.test", "thisNode": true, "services": {"kv": port, "mgmt": port}}])
        );
        assert_eq!(
            bucket["nodes"],
            json!([{"hostname": address, "ports": {"direct": port}, "services": ["kv"], "version": version}])
        );
        assert_eq!(bucket["vBucketServerMap"]["serverList"], json!([address]));
        assert_eq!(body("/pools/default/buckets?v=1"), json!([bucket]));
        assert_eq!(body("/pools/default/b/default"), bucket);
        assert_eq!(
            body("/pools/default/nodeServices")["nodesExt"],
            bucket["nodesExt"]
        );

        let over_ipv6 = get(BUCKET, None).replace("node.test:1", "[::1]");
        let (_, _, bucket) = ask(&node.address, &over_ipv6);
        assert_eq!(bucket["nodesExt"][0]["hostname"], "::1");
        assert_eq!(bucket["nodes"][0]["hostname"], format!("[::1]:{port}"));
    });
}

#[test]
fn any_other_request_is_refused_with_its_reason() {
    run(async {
        let node = Node::new("a", Role::Active).await;
        let post = format!(
            "POST /pools HTTP/1.1\r\nContent-Length: 20000\r\n\r\n{:20000}",
            ""
        );
        for (request, expected, reason) in [
            (get("/metrics", None), 404, "--http"),
            (get("/pools/default/bs/other", None), 404, "only bucket"),
            (post, 405, "cannot be managed"),
            (get(&"/".repeat(9000), None), 431, "too long"),
            ("HELLO\0".to_owned(), 400, "neither HTTP nor"),
        ] {
            let (code, _, body) = ask(&node.address, &request);
            assert_eq!(code, expected, "{body}");
            assert!(body.to_string().contains(reason), "{body}");
        }
    });
}

#[test]
fn every_route_needs_the_whole_login() {
    run(async {
        let node = Node::with(|config| config.user(Credentials::new("u:v", "p:q"))).await;
        for path in ["/", "/whoami", "/pools", BUCKET, STREAM, "/other"] {
            let (code, head, _) = ask(&node.address, &get(path, None));
            assert!(
                code == 401 && head.contains("WWW-Authenticate: Basic"),
                "{head}"
            );
        }
        assert_eq!(node.server.stats().failed_logins, 0);
        let wrong = [
            "", "u:v", "u:v:", "u:v:p", "u:v:p:qq", "u:w:p:q", "u:v;p:q", "p:q",
        ];
        for login in wrong {
            assert_eq!(
                ask(&node.address, &get(BUCKET, Some(login))).0,
                401,
                "{login}"
            );
        }
        assert_eq!(node.server.stats().failed_logins, wrong.len() as u64);

        // A connection has one try, so the right password is not read after a wrong one.
        let right = get("/whoami", Some("u:v:p:q"));
        assert_eq!(ask(&node.address, &(get("/", Some("")) + &right)).0, 401);
        assert_eq!(ask(&node.address, &right).2, json!({"id": "u:v"}));
    });
}

#[test]
fn beyond_loopback_the_routes_need_tls_or_the_option_and_are_otherwise_not_advertised() {
    run(async {
        let engine = Engine::open(MemoryStore::new(), Config::new()).unwrap();
        let address = serve_widely(&engine, ServerConfig::new("a")).await;
        let refusals = [None, Some("u:p"), Some("u:x")].map(|it| ask(&address, &get(BUCKET, it)));
        let (code, head, body) = &refusals[0];
        assert!(*code == 403 && !head.contains("WWW-Authenticate"), "{head}");
        assert!(body.to_string().contains("--allow-plain-without-tls"));
        assert!(refusals.iter().all(|refusal| *refusal == refusals[0]));

        // The config needs SCRAM here, so this reads what one of our own clients is sent.
        let proxy = Proxy::to(&address).await;
        let login = ClientConfig::new().user(Credentials::new("u", "p"));
        let routed = RoutingConfig::new([&proxy.address]).client(login);
        ClusterClient::connect(&routed).await.unwrap();
        let transcript = String::from_utf8_lossy(&proxy.transcript.lock().unwrap()).into_owned();
        assert!(transcript.contains("\"mgmtSSL\"") && !transcript.contains("\"mgmt\""));

        let address = serve_widely(&engine, ServerConfig::new("a").allow_plain_without_tls()).await;
        let (_, _, bucket) = ask(&address, &get(BUCKET, Some("u:p")));
        assert_eq!(bucket["nodesExt"][0]["services"]["mgmt"], port_of(&address));

        let (server_tls, client_tls) = tls_for("127.0.0.1");
        let address = serve_widely(&engine, ServerConfig::new("a").tls(server_tls)).await;
        let name = "127.0.0.1".try_into().unwrap();
        let tls = rustls::ClientConnection::new(Arc::new(client_tls), name).unwrap();
        let stream = rustls::StreamOwned::new(tls, Raw::connect(&address).0);
        let (_, _, bucket) = exchange(stream, &get(BUCKET, Some("u:p")));
        let port = port_of(&address);
        assert_eq!(
            bucket["nodesExt"][0]["services"],
            json!({"kvSSL": port, "mgmtSSL": port})
        );
    });
}

#[test]
fn a_stream_has_each_new_config_and_ends_with_its_client() {
    run(async {
        let node = Node::new("a", Role::Replica).await;
        let mut configs = configs(&node.address);
        let first = configs.next().unwrap();
        node.engine.set_role(2, Role::Active).unwrap();
        let second = configs.next().unwrap();
        for field in ["rev", "revEpoch"] {
            assert!(second[field].as_u64().unwrap() > first[field].as_u64().unwrap());
        }
        drop(configs);
        until(|| node.server.stats().connections == 0).await;
    });
}

#[test]
fn at_the_limit_on_connections_an_unfinished_request_gives_way_and_a_stream_does_not() {
    run(async {
        let node = Node::with(|config| config.max_connections(1)).await;
        let mut unfinished = Raw::connect(&node.address).0;
        unfinished.write_all(b"GET / HT").unwrap();
        until(|| node.server.stats().connections == 1).await;
        let mut configs = configs(&node.address);
        assert!(configs.next().is_some());

        let (code, _, body) = ask(&node.address, &get(STREAM, None));
        assert!(
            code == 503 && body.to_string().contains("limit on connections"),
            "{body}"
        );
        let ping = request(Opcode::PING, b"", b"");
        assert_eq!(node.raw().status_of(ping), Status::EBUSY);
        node.engine.set_role(2, Role::Replica).unwrap();
        assert!(configs.next().is_some());
    });
}

#[tokio::test(start_paused = true)]
async fn a_request_that_never_ends_and_a_stream_that_is_not_read_are_given_up() {
    let engine = Engine::open(MemoryStore::new(), Config::new()).unwrap();
    let server = Server::new(&engine, ServerConfig::new("a")).unwrap();
    for (request, is_whole) in [("GET / HT".to_owned(), false), (get(STREAM, None), true)] {
        let (mut client, io) = tokio::io::duplex(128);
        let sent = tokio::io::AsyncWriteExt::write_all(&mut client, request.as_bytes());
        sent.await.unwrap();
        let served = tokio::time::timeout(10 * DEADLINE, server.serve_connection(io, 1)).await;
        assert_eq!(served.unwrap().is_ok(), is_whole);
    }
}
