//! Redis Streams: a server of our own on loopback, read with `XRANGE`.
//!
//! Replies are read into one buffer. A client library would allocate for every field, and Redis
//! would be charged for that.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::workload::{Tally, Workload};

const PAGE_CHANGES: u64 = 1000;
const PAGES_IN_FLIGHT: u64 = 2;

/// A `redis-server` process, which is stopped on drop.
#[derive(Debug)]
pub struct Redis {
    server: Child,
    port: u16,
    _folder: TempDir,
}

impl Redis {
    /// Starts a server with all of `work` in a stream. Returns `None` if Redis is not installed.
    pub fn start(work: &Workload) -> Result<Option<Self>> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
            .local_addr()?
            .port();
        let folder = tempfile::tempdir()?;
        let spawned = Command::new("redis-server")
            .args(["--bind", "127.0.0.1", "--port", &port.to_string()])
            .args(["--save", "", "--appendonly", "no"])
            .current_dir(&folder)
            .stdout(Stdio::piped())
            .spawn();
        let server = match spawned {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        let mut redis = Self {
            server,
            port,
            _folder: folder,
        };
        // Wait for the server's own log line, so that nothing is sent to another process that may
        // have taken the port.
        let log = redis.server.stdout.as_mut().context("no pipe")?;
        let mut lines = BufReader::new(log).lines().map_while(Result::ok);
        let is_ready = lines.any(|line| line.contains("Ready to accept connections"));
        ensure!(is_ready, "redis-server did not start on port {port}");
        redis.load(work)?;
        Ok(Some(redis))
    }

    fn load(&self, work: &Workload) -> Result<()> {
        let mut connection = Connection::open(self.port)?;
        for first in (0..work.changes).step_by(PAGE_CHANGES as usize) {
            let page = first..work.changes.min(first + PAGE_CHANGES);
            for index in page.clone() {
                let (key, value) = work.change(index);
                connection.send(&[b"XADD", b"changes", id(index).as_bytes(), key, value])?;
            }
            connection.requests.flush()?;
            for _ in page {
                connection.string()?;
            }
        }
        Ok(())
    }

    /// A new client reads the whole stream.
    pub fn catch_up(&self, work: &Workload) -> Result<Duration> {
        let start = Instant::now();
        let (mut connection, mut tally) = (Connection::open(self.port)?, Tally::default());
        let (mut asked, mut key) = (0, Vec::new());
        while tally.changes < work.changes {
            let limit = work
                .changes
                .min(tally.changes + PAGES_IN_FLIGHT * PAGE_CHANGES);
            while asked < limit {
                let (from, count) = (id(asked), PAGE_CHANGES.to_string());
                connection.send(&[
                    b"XRANGE",
                    b"changes",
                    from.as_bytes(),
                    b"+",
                    b"COUNT",
                    count.as_bytes(),
                ])?;
                asked += PAGE_CHANGES;
            }
            connection.requests.flush()?;
            let entries = connection.number(b'*')?;
            ensure!(entries > 0, "the stream ended early");
            for _ in 0..entries {
                connection.number(b'*')?;
                connection.string()?;
                connection.number(b'*')?;
                connection.string()?.clone_into(&mut key);
                tally.add(&key, connection.string()?);
            }
        }
        let elapsed = start.elapsed();
        ensure!(tally == work.expected(), "Redis gave other changes");
        Ok(elapsed)
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

fn id(index: u64) -> String {
    format!("{}-0", index + 1)
}

struct Connection {
    requests: BufWriter<TcpStream>,
    replies: BufReader<TcpStream>,
    field: Vec<u8>,
}

impl Connection {
    fn open(port: u16) -> Result<Self> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        socket.set_nodelay(true)?;
        Ok(Self {
            requests: BufWriter::new(socket.try_clone()?),
            replies: BufReader::with_capacity(256 << 10, socket),
            field: Vec::new(),
        })
    }

    fn send(&mut self, words: &[&[u8]]) -> io::Result<()> {
        write!(self.requests, "*{}\r\n", words.len())?;
        for word in words {
            write!(self.requests, "${}\r\n", word.len())?;
            self.requests.write_all(word)?;
            self.requests.write_all(b"\r\n")?;
        }
        Ok(())
    }

    /// Reads the length of an array (`*`) or a string (`$`).
    #[inline]
    fn number(&mut self, kind: u8) -> Result<usize> {
        self.field.clear();
        self.replies.read_until(b'\n', &mut self.field)?;
        let digits = self.field.trim_ascii_end().strip_prefix(&[kind]);
        let digits = digits.filter(|digits| digits.iter().all(u8::is_ascii_digit));
        let digits = digits.with_context(|| format!("Redis said {}", self.field.escape_ascii()))?;
        Ok(digits
            .iter()
            .fold(0, |number, digit| number * 10 + usize::from(digit - b'0')))
    }

    #[inline]
    fn string(&mut self) -> Result<&[u8]> {
        let len = self.number(b'$')?;
        self.field.resize(len + 2, 0);
        self.replies.read_exact(&mut self.field)?;
        Ok(&self.field[..len])
    }
}
