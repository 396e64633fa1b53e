//! Unary gRPC calls over HTTP/2, and as much of Protocol Buffers as etcd's messages need.
//!
//! A connection calls one method, and has one call under way. A call is one write, and its headers
//! are indexed, so etcd is not charged for a heavy client. A reply's headers are not decoded: a
//! call that fails has no message.

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GO_AWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
/// The server may send this much before the first window update, which is never sent.
const WINDOW_BYTES: u32 = 1 << 30;
/// `:method: POST` and `:scheme: http`, from the static table.
const STATIC_HEADERS: [u8; 2] = [0x83, 0x86];
/// The four headers that the first call has added to the dynamic table, in the same order.
const INDEXED_HEADERS: [u8; 4] = [0x80 | 65, 0x80 | 64, 0x80 | 63, 0x80 | 62];

#[derive(Debug)]
pub struct Method {
    socket: BufReader<TcpStream>,
    headers: Vec<u8>,
    next_stream: u32,
    unsent: Vec<u8>,
}

fn push_frame(out: &mut Vec<u8>, (kind, flags, stream): (u8, u8, u32), payload: &[u8]) {
    out.extend(&(payload.len() as u32).to_be_bytes()[1..]);
    out.extend([kind, flags]);
    out.extend(stream.to_be_bytes());
    out.extend(payload);
}

impl Method {
    pub async fn connect(address: &str, path: &str) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let mut unsent = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        push_frame(&mut unsent, (SETTINGS, 0, 0), &[]);
        push_frame(
            &mut unsent,
            (WINDOW_UPDATE, 0, 0),
            &WINDOW_BYTES.to_be_bytes(),
        );
        let mut headers = STATIC_HEADERS.to_vec();
        for (name, value) in [
            (":path", path),
            (":authority", address),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ] {
            // This is a literal that is added to the table. Each length fits in seven bits.
            headers.push(0x40);
            for text in [name, value] {
                headers.push(text.len() as u8);
                headers.extend(text.bytes());
            }
        }
        let mut method = Self {
            socket: BufReader::new(socket),
            headers,
            next_stream: 1,
            unsent,
        };
        // etcd reads the first frames to choose between gRPC and HTTP, and answers the settings.
        method.flush().await?;
        Ok(method)
    }

    async fn flush(&mut self) -> Result<()> {
        self.socket.write_all(&self.unsent).await?;
        self.unsent.clear();
        Ok(())
    }

    /// `request` must be small, since the server's window is not tracked.
    pub async fn call(&mut self, request: &[u8]) -> Result<Vec<u8>> {
        let stream = self.next_stream;
        self.next_stream += 2;
        push_frame(
            &mut self.unsent,
            (HEADERS, END_HEADERS, stream),
            &self.headers,
        );
        self.headers.splice(STATIC_HEADERS.len().., INDEXED_HEADERS);
        let message = [&[0][..], &(request.len() as u32).to_be_bytes(), request].concat();
        push_frame(&mut self.unsent, (DATA, END_STREAM, stream), &message);
        self.flush().await?;
        let (mut reply, mut payload) = (Vec::new(), Vec::new());
        loop {
            let mut header = [0; 9];
            self.socket.read_exact(&mut header).await?;
            let [high, middle, low, kind, flags, ..] = header;
            payload.resize(u32::from_be_bytes([0, high, middle, low]) as usize, 0);
            self.socket.read_exact(&mut payload).await?;
            match kind {
                DATA => reply.extend(&payload),
                HEADERS if flags & END_STREAM != 0 => break,
                // These answers go out with the next call.
                SETTINGS if flags & ACK == 0 => {
                    push_frame(&mut self.unsent, (SETTINGS, ACK, 0), &[])
                }
                PING if flags & ACK == 0 => push_frame(&mut self.unsent, (PING, ACK, 0), &payload),
                RESET_STREAM | GO_AWAY => bail!("etcd ended the call: {}", payload.escape_ascii()),
                _ => {}
            }
        }
        ensure!(
            reply.len() >= 5,
            "etcd refused the call: {}",
            payload.escape_ascii()
        );
        Ok(reply.split_off(5))
    }
}

/// Appends a field of bytes, whose number is below 16.
pub fn push_bytes(message: &mut Vec<u8>, field: u8, bytes: &[u8]) {
    message.push(field << 3 | 2);
    let mut len = bytes.len();
    while len >= 0x80 {
        message.push(len as u8 | 0x80);
        len >>= 7;
    }
    message.push(len as u8);
    message.extend(bytes);
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().position(|byte| byte & 0x80 == 0)? + 1;
    let groups = bytes.split_off(..len)?.iter().rev();
    Some(groups.fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

/// Returns the number that `path` leads to, through the fields of nested messages. For a field of
/// bytes, that is their count.
pub fn number_at(mut message: &[u8], path: &[u64]) -> Result<u64> {
    while let Some((tag, number)) = take_varint(&mut message).zip(take_varint(&mut message)) {
        let is_wanted = path.first() == Some(&(tag >> 3));
        match tag & 7 {
            0 if is_wanted => return Ok(number),
            0 => {}
            2 if is_wanted && path.len() == 1 => return Ok(number),
            2 => {
                let inner = message
                    .split_off(..number as usize)
                    .context("a field is cut short")?;
                if is_wanted {
                    return number_at(inner, &path[1..]);
                }
            }
            _ => break,
        }
    }
    bail!("etcd's reply lacks a field")
}

#[test]
fn a_number_is_found_past_other_fields_and_inside_messages() {
    let mut message = Vec::new();
    push_bytes(&mut message, 2, &[7; 200]);
    push_bytes(&mut message, 1, &[0x08, 5, 0x18, 0xac, 0x02]);
    assert_eq!(message[..3], [0x12, 0xc8, 0x01]);
    assert_eq!(number_at(&message, &[1, 3]).unwrap(), 300);
    assert_eq!(number_at(&message, &[2]).unwrap(), 200);
    assert!(number_at(&message, &[1, 2]).is_err());
}
