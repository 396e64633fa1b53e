//! A blocking client that sends whatever frames a test makes.

#![allow(dead_code, reason = "several test programs share it")]

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use seqfeed::dcp::wire::{Decoder, Frame, FrameKind, HEADER_BYTES, Opcode, Status};

pub const DEADLINE: Duration = Duration::from_secs(120);

pub struct Raw(pub TcpStream);

/// The bytes of one frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceivedFrame {
    pub bytes: Vec<u8>,
    pub opcode: Opcode,
    pub kind: FrameKind,
    pub opaque: u32,
    pub cas: u64,
    pub extras: Vec<u8>,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

impl ReceivedFrame {
    pub fn status(&self) -> Status {
        match self.kind {
            FrameKind::Response { status } => status,
            FrameKind::Request { .. } => panic!("{self:?} is a request"),
        }
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.value).unwrap()
    }
}

pub fn request<'a>(opcode: Opcode, key: &'a [u8], value: &'a [u8]) -> Frame<'a> {
    Frame {
        key,
        value,
        ..Frame::request(opcode, 0, 7)
    }
}

impl Raw {
    pub fn connect(address: &str) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    pub fn hello(mut self, features: &[u16]) -> Self {
        let features = Vec::from_iter(features.iter().flat_map(|code| code.to_be_bytes()));
        assert_eq!(
            self.status_of(request(Opcode::HELLO, b"test", &features)),
            Status::SUCCESS
        );
        self
    }

    /// Sends the frames in one write.
    pub fn send<'a>(&mut self, frames: impl IntoIterator<Item = Frame<'a>>) {
        let mut bytes = Vec::new();
        for frame in frames {
            frame.encode(&mut bytes).unwrap();
        }
        self.0.write_all(&bytes).unwrap();
    }

    /// Returns the next frame, or `None` if the peer has closed the connection.
    pub fn receive(&mut self) -> Option<ReceivedFrame> {
        use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
        let mut bytes = vec![0; HEADER_BYTES];
        match self.0.read_exact(&mut bytes) {
            Err(error) if [UnexpectedEof, ConnectionReset].contains(&error.kind()) => return None,
            read => read.unwrap(),
        }
        let body = u32::from_be_bytes(bytes[8..12].try_into().unwrap());
        bytes.resize(HEADER_BYTES + body as usize, 0);
        self.0.read_exact(&mut bytes[HEADER_BYTES..]).ok()?;
        let mut decoder = Decoder::new();
        let frame = decoder.next(&mut &bytes[..]).unwrap().unwrap();
        Some(ReceivedFrame {
            opcode: frame.opcode,
            kind: frame.kind,
            opaque: frame.opaque,
            cas: frame.cas,
            extras: frame.extras.to_vec(),
            key: frame.key.to_vec(),
            value: frame.value.to_vec(),
            bytes: bytes.clone(),
        })
    }

    pub fn ask(&mut self, frame: Frame<'_>) -> ReceivedFrame {
        self.send([frame]);
        let reply = self.receive().expect("the server closed the connection");
        assert_eq!((reply.opcode, reply.opaque), (frame.opcode, frame.opaque));
        reply
    }

    pub fn status_of(&mut self, frame: Frame<'_>) -> Status {
        self.ask(frame).status()
    }

    pub fn open(&mut self, is_producer: bool, name: &str) -> Status {
        let extras = [0, 0, 0, 0, 0, 0, 0, is_producer.into()];
        self.status_of(Frame {
            extras: &extras,
            ..request(Opcode::OPEN, name.as_bytes(), b"")
        })
    }

    pub fn set_role(&mut self, vbucket: u16, state: u8) -> Status {
        self.status_of(Frame {
            extras: &[state],
            ..Frame::request(Opcode::SET_ROLE, vbucket, 7)
        })
    }

    pub fn role(&mut self, vbucket: u16) -> u32 {
        let reply = self.ask(Frame::request(Opcode::GET_ROLE, vbucket, 7));
        u32::from_be_bytes(reply.value.try_into().unwrap())
    }
}
