//! A server with a user, fed arbitrary logins, and after a successful one arbitrary requests.
//!
//! Only the right PLAIN message may get in: the fuzzer cannot make a SCRAM proof.

use std::sync::LazyLock;
use std::time::Duration;

use seqfeed::dcp::wire::{Decoder, Frame, HEADER_BYTES, Kind, Opcode, Status};
use seqfeed::net::{Credentials, Server, ServerConfig};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::{Config, Durability, Edit, Engine};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use crate::{Choices, Reached};

const RIGHT: [&[u8]; 2] = [b"\0u\0secret", b"u\0u\0secret"];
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
/// Subscribe, resume and status are the last three.
const AFTER_LOGIN: [u8; 12] = [
    0x00, 0x01, 0x10, 0x3e, 0x48, 0x50, 0x91, 0xb5, 0xbb, 0xea, 0xec, 0xed,
];

/// Made once, because hashing the password takes a thousand times as long as an input. It allows no
/// control, so no input changes it.
static NODE: LazyLock<(Engine, Server)> = LazyLock::new(|| {
    let store = MemoryStore::new();
    let engine = Engine::open(store.clone(), Config::new().partitions(2)).unwrap();
    store
        .write(
            &engine.partition(0).unwrap(),
            [Edit::put(b"key", b"value")],
            Durability::Synced,
        )
        .unwrap();
    let server = Server::new(
        &engine,
        ServerConfig::new("a").user(Credentials::new("u", "secret")),
    );
    (engine, server.unwrap())
});

pub fn run(input: &[u8]) -> Reached {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build();
    let (mut choices, (client, io)) = (Choices::new(input), tokio::io::duplex(1 << 20));
    let conversation = async {
        let (reached, _) = tokio::join!(talk(client, &mut choices), NODE.1.serve_connection(io, 1));
        reached
    };
    let finished = runtime
        .unwrap()
        .block_on(async { tokio::time::timeout(Duration::from_secs(50), conversation).await });
    finished.expect("the server neither answered nor closed")
}

async fn talk(mut client: DuplexStream, choices: &mut Choices<'_>) -> Reached {
    let (mut reached, mut challenge, mut failures) = (Reached::new(), Vec::new(), 0);
    while !choices.is_over() {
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
        let Some((status, reply)) = ask(&mut client, request).await else {
            assert!(
                failures == 4 || reached.contains("quit"),
                "closed after {failures} failures"
            );
            reached.insert("closed");
            break;
        };
        assert!(
            failures < 4
                && !reply
                    .windows(6)
                    .any(|part| part == b"secret" && !value.windows(6).any(|sent| sent == part))
        );
        failures += u32::from(status == Status::AUTH_ERROR);
        match (opcode, status) {
            (Opcode::SASL_AUTH, Status::AUTH_CONTINUE) => {
                reached.insert("challenge");
                challenge = reply;
            }
            (Opcode::SASL_AUTH | Opcode::SASL_STEP, _) => {
                let is_right =
                    opcode == Opcode::SASL_AUTH && key == "PLAIN" && RIGHT.contains(&&value[..]);
                assert_eq!(
                    status,
                    if is_right {
                        Status::SUCCESS
                    } else {
                        Status::AUTH_ERROR
                    }
                );
                if is_right {
                    reached.insert("login");
                    use_it(client, choices, &mut reached).await;
                    break;
                }
                reached.extend(
                    (opcode == Opcode::SASL_STEP && !challenge.is_empty()).then_some("wrong proof"),
                );
                challenge.clear();
            }
            (Opcode::QUIT, _) => _ = reached.insert("quit"),
            _ => assert!(HANDSHAKE.contains(&opcode) || status == Status::EACCESS),
        }
    }
    reached
}

/// Nearly what a client would send.
fn message(choices: &mut Choices<'_>, opcode: Opcode, challenge: &[u8]) -> Vec<u8> {
    let nonce = challenge
        .split(|&byte| byte == b',')
        .next()
        .unwrap_or_default();
    let proof = "A".repeat(choices.pick(&[27, 43, 86])) + choices.pick(&["=", "=="]);
    let mut message = match choices.below(4) {
        0 => choices.bytes(60).to_vec(),
        _ if opcode == Opcode::SASL_STEP => [b"c=biws,", nonce, b",p=", proof.as_bytes()].concat(),
        1 => choices.pick(&RIGHT).to_vec(),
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

async fn ask(client: &mut DuplexStream, request: Frame<'_>) -> Option<(Status, Vec<u8>)> {
    let mut bytes = Vec::new();
    request.encode(&mut bytes).unwrap();
    client.write_all(&bytes).await.ok()?;
    bytes.resize(HEADER_BYTES, 0);
    client.read_exact(&mut bytes).await.ok()?;
    bytes.resize(
        HEADER_BYTES + u32::from_be_bytes(bytes[8..12].try_into().unwrap()) as usize,
        0,
    );
    client.read_exact(&mut bytes[HEADER_BYTES..]).await.unwrap();
    let mut decoder = Decoder::new();
    let reply = decoder.next(&mut &bytes[..]).unwrap().unwrap();
    let Kind::Response { status } = reply.kind else {
        panic!("a request came before login")
    };
    assert_eq!(reply.opcode, request.opcode);
    Some((status, reply.value.to_vec()))
}

/// Whatever is asked, all that comes back is whole frames, and then the connection closes.
async fn use_it(mut client: DuplexStream, choices: &mut Choices<'_>, reached: &mut Reached) {
    let mut bytes = Vec::new();
    while !choices.is_over() {
        let opcode = choices.pick(&AFTER_LOGIN);
        let start = choices.pick(&[&b""[..], b"[0,1]", b"_default.", &[0; 6]]);
        let mut value = [start, choices.section(90)].concat();
        choices.damage(&mut value);
        let base = Frame::request(Opcode(choices.mostly(opcode)), choices.mostly(0), 0);
        let frame = Frame {
            framing: choices.mostly(&[][..]),
            extras: match opcode {
                // The version.
                0xea | 0xed if !choices.one_in(8) => &[1],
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
        if frame.kind
            == (Kind::Response {
                status: Status::SUCCESS,
            })
        {
            reached.insert(if frame.opcode == Opcode(0xea) {
                "subscription"
            } else {
                "answer"
            });
        }
    }
    assert!(!decoder.is_mid_frame());
}
