//! Socket options with which the kernel notices a vanished peer. Clients call `tune`, and the
//! server wraps each accepted connection in a `SharedStream`.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::sync::{Arc, Mutex};

/// How long a peer may read nothing of what is sent to it.
pub(super) const SEND_DEADLINE: Duration = Duration::from_secs(60);

/// Has the kernel notice a vanished peer within about a minute, on a quiet or a busy connection.
pub(super) fn tune(stream: &TcpStream) -> io::Result<()> {
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(30))
        .with_interval(Duration::from_secs(10))
        .with_retries(3);
    SockRef::from(stream).set_tcp_keepalive(&keepalive)?;
    // No keepalive is sent while data is unacknowledged, and retransmission goes on for 15 minutes.
    set_send_deadline(stream, Some(SEND_DEADLINE))?;
    stream.set_nodelay(true)
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn set_send_deadline(stream: &TcpStream, deadline: Option<Duration>) -> io::Result<()> {
    SockRef::from(stream).set_tcp_user_timeout(deadline)
}

/// On other systems only the server's own deadline applies, once the socket's buffer is full.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn set_send_deadline(_: &TcpStream, _: Option<Duration>) -> io::Result<()> {
    Ok(())
}

/// A stream that can still be tuned once TLS has wrapped it, without a second file descriptor.
#[derive(Clone)]
pub(super) struct SharedStream(Arc<Mutex<TcpStream>>);

impl SharedStream {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        tune(&stream)?;
        Ok(Self(Arc::new(Mutex::new(stream))))
    }

    /// Removes the kernel's deadline, which would drop a peer that sends heartbeats but reads
    /// slowly.
    pub(super) fn lift_send_deadline(&self) -> io::Result<()> {
        set_send_deadline(&self.0.lock(), None)
    }
}

impl AsyncRead for SharedStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(context, buffer)
    }
}

impl AsyncWrite for SharedStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write(context, bytes)
    }

    /// rustls writes several records at once in this way.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.lock().is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_shutdown(context)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_kernel_has_a_deadline_on_sending_until_it_is_lifted() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await;
        let stream = SharedStream::new(stream.unwrap()).unwrap();
        let deadline = || SockRef::from(&*stream.0.lock()).tcp_user_timeout().unwrap();
        assert_eq!(deadline(), Some(Duration::from_secs(60)));
        stream.lift_send_deadline().unwrap();
        assert_eq!(deadline(), None);
    }
}
