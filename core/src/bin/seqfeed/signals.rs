//! The signals, and the closed pipe, that ask a subcommand to stop.
//!
//! `serve` uses `stop_request`, since SIGHUP reloads its certificate. The others use `StopSignals`.

use std::io;
use std::time::Duration;
#[cfg(unix)]
use std::time::Instant;

/// Signals that come this close together are one request. `timeout` sends its signal twice: to the
/// process, and then to its group.
const SAME_REQUEST_TIME: Duration = Duration::from_millis(250);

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

/// Resolves at a further SIGTERM or SIGINT, after a [`stop_request`] that has just resolved.
pub async fn repeated_request() {
    tokio::time::sleep(SAME_REQUEST_TIME).await;
    match stop_request() {
        Ok(request) => request.await,
        Err(_) => std::future::pending().await,
    }
}

/// The signals that end a command which must clean up first.
pub struct StopSignals {
    #[cfg(unix)]
    signals: Vec<tokio::signal::unix::Signal>,
    #[cfg(unix)]
    last_request: Option<Instant>,
}

#[cfg(unix)]
impl StopSignals {
    /// From this call on, SIGTERM, SIGINT, SIGQUIT and SIGHUP do not end the process by themselves.
    pub fn catch() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        let kinds = [
            SignalKind::terminate(),
            SignalKind::interrupt(),
            SignalKind::quit(),
        ];
        let hangup = ends_at_hangup().then(SignalKind::hangup);
        let signals = kinds.into_iter().chain(hangup).map(signal);
        Ok(Self {
            signals: signals.collect::<io::Result<_>>()?,
            last_request: None,
        })
    }

    /// Resolves at the next request to stop. The future is safe to cancel.
    pub async fn next(&mut self) {
        loop {
            let signals = self.signals.iter_mut().map(|each| Box::pin(each.recv()));
            futures_util::future::select_all(signals).await;
            if is_new_request(&mut self.last_request, Instant::now()) {
                return;
            }
        }
    }
}

#[cfg(not(unix))]
impl StopSignals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {})
    }

    pub async fn next(&mut self) {
        drop(tokio::signal::ctrl_c().await);
    }
}

/// Whether a signal at `now` starts a request, which then becomes the last one.
#[cfg(unix)]
fn is_new_request(last: &mut Option<Instant>, now: Instant) -> bool {
    let is_new = last.is_none_or(|last| now - last >= SAME_REQUEST_TIME);
    if is_new {
        *last = Some(now);
    }
    is_new
}

/// Whether SIGHUP would end the process. Under `nohup` it is ignored, and must stay so. Only Linux
/// shows that, so elsewhere this returns false, and SIGHUP is left alone.
#[cfg(unix)]
fn ends_at_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 == 0)
}

/// Resolves once standard output is a pipe with no reader, without having to write to it.
pub async fn closed_output() {
    #[cfg(unix)]
    {
        use std::os::fd::AsFd;
        use tokio::{io::Interest, net::unix::pipe::Sender};
        // The unchecked call leaves the pipe in blocking mode. This handle is never written to.
        if let Ok(output) = io::stdout().as_fd().try_clone_to_owned()
            && let Ok(output) = Sender::from_owned_fd_unchecked(output)
            && output.ready(Interest::ERROR).await.is_ok()
        {
            return;
        }
    }
    std::future::pending().await
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_doubled_signal_counts_once_and_a_steady_stream_of_them_counts_again() {
        let (start, mut last) = (Instant::now(), None);
        let counted = [0, 1, 100, 200, 300, 301]
            .map(|millis| is_new_request(&mut last, start + Duration::from_millis(millis)));
        assert_eq!(counted, [true, false, false, false, true, false]);
    }
}
