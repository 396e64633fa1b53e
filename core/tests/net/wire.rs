//! A connection to a server in memory, for tests on a paused clock.

use seqfeed::dcp::wire::{Frame, HEADER_BYTES, Opcode};
use seqfeed::net::{Error, Server};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::task::JoinHandle;

use crate::raw::request;

pub struct Wire {
    pub io: DuplexStream,
    pub served: JoinHandle<Result<(), Error>>,
}

pub fn bytes_of(frame: Frame<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes).unwrap();
    bytes
}

impl Wire {
    pub fn to(server: &Server) -> Self {
        let ((io, far), server) = (tokio::io::duplex(16 << 10), server.clone());
        let served = tokio::spawn(async move { server.serve_connection(far, 1).await });
        Self { io, served }
    }

    /// Subscribes from the start, with this interval between heartbeats.
    pub async fn subscribed(server: &Server, interval_millis: u32) -> Self {
        let value = [&interval_millis.to_be_bytes()[..], &[0; 6]].concat();
        let mut wire = Self::to(server);
        wire.send(Frame {
            extras: &[2],
            ..request(Opcode(0xea), b"", &value)
        })
        .await;
        assert_eq!(wire.receive().await[6..8], [0, 0]);
        wire
    }

    pub async fn send(&mut self, frame: Frame<'_>) {
        self.io.write_all(&bytes_of(frame)).await.unwrap();
    }

    /// The bytes of the next frame.
    pub async fn receive(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; HEADER_BYTES];
        self.io.read_exact(&mut bytes).await.unwrap();
        let body = u32::from_be_bytes(bytes[8..12].try_into().unwrap());
        bytes.resize(HEADER_BYTES + body as usize, 0);
        self.io
            .read_exact(&mut bytes[HEADER_BYTES..])
            .await
            .unwrap();
        bytes
    }
}
