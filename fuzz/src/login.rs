//! The `login` target. A server with one user receives arbitrary logins over an in-memory pipe, and
//! after a successful login, arbitrary requests.
//!
//! Only the right PLAIN message may succeed, since the fuzzer cannot make a SCRAM proof.

use std::sync::LazyLock;
use std::time::Duration;

use seqfeed::dcp::wire::{Decoder, Frame, FrameKind, HEADER_BYTES, Opcode, Status};
use seqfeed::net::{Credentials, Server, ServerConfig};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Durability, Edit, Engine};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use crate::{Choices, Milestones};

const VALID_LOGINS: [&[u8]; 2] = [b"\0u\0secret", b"u\0u\0secret"];
const MECHANISMS: [&str; 5] = [
    "PLAIN",
    "SCRAM-SHA512",
    "SCRAM-SHA256",
    "SCRAM-SHA1",
    "OTHER",
];
const HANDSHAKE: [Opcode; 6] = [
    Opcode::SASL_AUTH,
    Opcode::SASL_STEP,
    Opcode::HELLO,
    Opcode::SASL_MECHANISMS,
    Opcode::ERROR_MAP,
    Opcode::QUIT,
];
/// The opcodes to send after a login. The last three are subscribe, resume and status.
const AFTER_LOGIN: [u8; 12] = [
    0x00, 0x01, 0x10, 0x3e, 0x48, 0x50, 0x91, 0xb5, 0xbb, 0xea, 0xec, 0xed,
];

/// A subscribe request with a heartbeat every second, for all partitions from the start.
const SUBSCRIBE_TO_ALL: &[u8] = &[0, 0, 0x03, 0xe8, 0, 0, 0, 0, 0, 0];

/// The server is built once, because hashing the password takes a thousand times as long as an
/// input. It allows no admin requests, so no input changes it.
static NODE: LazyLock<(Engine, Server)> = LazyLock::new(|| {
    let store = MemoryStore::new();
    let engine = Engine::open(store.clone(), Config::new().partitions(2)).unwrap();
    let (partition, edits) = (engine.partition(0).unwrap(), [Edit::put(b"key", b"value")]);
    store.write(&partition, edits, Durability::Synced).unwrap();
    let config = ServerConfig::new("a").user(Credentials::new("u", "secret"));
    let server = Server::new(&engine, config).unwrap();
    (engine, server)
});

pub fn run(input: &[u8]) -> Milestones {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build();
    let (mut choices, (client, io)) = (Choices::new(input), tokio::io::duplex(1 << 20));
    let conversation = async {
        let (reached, _) = tokio::join!(
            try_logins(client, &mut choices),
            NODE.1.serve_connection(io, 1)
        );
        reached
    };
    let finished = runtime
        .unwrap()
        .block_on(async { tokio::time::timeout(Duration::from_secs(50), conversation).await });
    finished.expect("the server neither answered nor closed")
}

async fn try_logins(mut client: DuplexStream, choices: &mut Choices<'_>) -> Milestones {
    let (mut reached, mut challenge, mut failures) = (Milestones::new(), Vec::new(), 0);
    while !choices.is_exhausted() {
        let opcode = match choices.below(8) {
            ..=4 => HANDSHAKE[usize::from(!challenge.is_empty())],
            5 => choices.pick(&HANDSHAKE),
            _ => Opcode(choices.any()),
        };
        let (key, value) = (
            choices.pick(&MECHANISMS),
            message(choices, opcode, &challenge),
        );
        let request = Frame {
            key: key.as_bytes(),
            value: &value,
            ..Frame::request(opcode, 0, 0)
        };
        let Some((status, reply)) = round_trip(&mut client, request).await else {
            assert!(
                failures == 4 || reached.contains("quit"),
                "closed after {failures} failures"
            );
            reached.insert("closed");
            break;
        };
        let has_password = |bytes: &[u8]| bytes.windows(6).any(|part| part == b"secret");
        assert!(failures < 4);
        assert!(!has_password(&reply) || has_password(&value));
        failures += u32::from(status == Status::AUTH_ERROR);
        match (opcode, status) {
            (Opcode::SASL_AUTH, Status::AUTH_CONTINUE) => {
                reached.insert("challenge");
                challenge = reply;
            }
            (Opcode::SASL_AUTH | Opcode::SASL_STEP, _) => {
                let is_right = opcode == Opcode::SASL_AUTH
                    && key == "PLAIN"
                    && VALID_LOGINS.contains(&&value[..]);
                if is_right {
                    assert_eq!(status, Status::SUCCESS);
                    reached.insert("login");
                    send_requests(client, choices, &mut reached).await;
                    break;
                }
                assert_eq!(status, Status::AUTH_ERROR);
                if opcode == Opcode::SASL_STEP && !challenge.is_empty() {
                    reached.insert("wrong proof");
                }
                challenge.clear();
            }
            (Opcode::QUIT, _) => _ = reached.insert("quit"),
            _ => assert!(HANDSHAKE.contains(&opcode) || status == Status::EACCESS),
        }
    }
    reached
}

/// Returns a SASL message that is close to what a real client would send.
fn message(choices: &mut Choices<'_>, opcode: Opcode, challenge: &[u8]) -> Vec<u8> {
    let nonce = challenge
        .split(|&byte| byte == b',')
        .next()
        .unwrap_or_default();
    let proof = "A".repeat(choices.pick(&[27, 43, 86])) + choices.pick(&["=", "=="]);
    let mut message = match choices.below(4) {
        0 => choices.bytes(60).to_vec(),
        _ if opcode == Opcode::SASL_STEP => [b"c=biws,", nonce, b",p=", proof.as_bytes()].concat(),
        1 => choices.pick(&VALID_LOGINS).to_vec(),
        _ => choices
            .pick(&["n,,n=u,r=abc", "y,a=u,n=u,r=abc,x=y", "n,,n=other,r=abc"])
            .into(),
    };
    if choices.one_in(4) {
        let start = choices.below(message.len() + 1);
        let end = message.len().min(start + choices.below(4));
        message.splice(start..end, choices.bytes(4).iter().copied());
    }
    message
}

/// Sends a request, and returns the response's status and value, or `None` if the server closed.
async fn round_trip(client: &mut DuplexStream, request: Frame<'_>) -> Option<(Status, Vec<u8>)> {
    let mut bytes = Vec::new();
    request.encode(&mut bytes).unwrap();
    client.write_all(&bytes).await.ok()?;
    bytes.resize(HEADER_BYTES, 0);
    client.read_exact(&mut bytes).await.ok()?;
    let body_len = u32::from_be_bytes(bytes[8..12].try_into().unwrap());
    bytes.resize(HEADER_BYTES + body_len as usize, 0);
    client.read_exact(&mut bytes[HEADER_BYTES..]).await.unwrap();
    let mut decoder = Decoder::new();
    let reply = decoder.next(&mut &bytes[..]).unwrap().unwrap();
    let FrameKind::Response { status } = reply.kind else {
        panic!("a request came before login")
    };
    assert_eq!(reply.opcode, request.opcode);
    Some((status, reply.value.to_vec()))
}

/// Sends arbitrary requests. The server must send back only whole frames, and then close.
async fn send_requests(
    mut client: DuplexStream,
    choices: &mut Choices<'_>,
    reached: &mut Milestones,
) {
    let mut bytes = Vec::new();
    while !choices.is_exhausted() {
        let opcode = choices.pick(&AFTER_LOGIN);
        let start = choices.pick(&[&b""[..], b"[0,1]", b"_default.", SUBSCRIBE_TO_ALL]);
        let mut value = [start, choices.section(90)].concat();
        choices.damage(&mut value);
        let base = Frame::request(Opcode(choices.mostly(opcode)), choices.mostly(0), 0);
        let frame = Frame {
            framing: choices.mostly(&[][..]),
            extras: match opcode {
                // Subscribe and status carry a version in their extras.
                0xea | 0xed if !choices.one_in(8) => &[2],
                _ => choices.section(8),
            },
            key: choices.section(16),
            value: &value,
            ..base
        };
        let _ = frame.encode(&mut bytes);
    }
    let _ = client.write_all(&bytes).await;
    let _ = client.shutdown().await;
    bytes.clear();
    client.read_to_end(&mut bytes).await.unwrap();
    let (mut decoder, mut rest) = (Decoder::new(), &bytes[..]);
    while let Some(frame) = decoder.next(&mut rest).unwrap() {
        if matches!(frame.kind, FrameKind::Response { status } if status == Status::SUCCESS) {
            reached.insert(match frame.opcode {
                Opcode(0xea) => "subscription",
                _ => "answer",
            });
        }
    }
    assert!(!decoder.is_mid_frame());
}
