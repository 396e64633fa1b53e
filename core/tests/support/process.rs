//! Child processes, and waiting with a deadline. The including program gives `support::DEADLINE`.

#![allow(dead_code, reason = "several test programs share it")]

use std::io::Read;
use std::process::{Child, Command, Output};
use std::time::{Duration, Instant};

use crate::support::DEADLINE;

/// Polls until the condition holds, and panics after `DEADLINE`.
#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < DEADLINE, "it never became so");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A child that is killed if its test fails.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn signal(&self, name: &str) {
        let sent = Command::new("sh")
            .args(["-c", &format!("kill -{name} {}", self.0.id())])
            .status();
        assert!(sent.unwrap().success());
    }

    pub fn finish(mut self) -> Output {
        fn drain(pipe: Option<impl Read + Send + 'static>) -> std::thread::JoinHandle<Vec<u8>> {
            std::thread::spawn(|| {
                let mut bytes = Vec::new();
                pipe.map(|mut pipe| pipe.read_to_end(&mut bytes).unwrap());
                bytes
            })
        }
        drop(self.0.stdin.take());
        let (stdout, stderr) = (drain(self.0.stdout.take()), drain(self.0.stderr.take()));
        until(|| self.0.try_wait().unwrap().is_some());
        Output {
            status: self.0.wait().unwrap(),
            stdout: stdout.join().unwrap(),
            stderr: stderr.join().unwrap(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
