//! Being asked to stop.

use std::io;

/// Resolves at SIGTERM or SIGINT. From this call on, neither ends the process by itself.
#[cfg(unix)]
pub fn stop_request() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
pub fn stop_request() -> io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}

/// Resolves once standard output is a pipe with no reader, without having to write to it.
pub async fn closed_output() {
    #[cfg(unix)]
    {
        use std::os::fd::AsFd;
        use tokio::{io::Interest, net::unix::pipe::Sender};
        // Unchecked, so that it stays in blocking mode. It is only watched, and never written to.
        if let Ok(output) = io::stdout().as_fd().try_clone_to_owned()
            && let Ok(output) = Sender::from_owned_fd_unchecked(output)
            && output.ready(Interest::ERROR).await.is_ok()
        {
            return;
        }
    }
    std::future::pending().await
}
