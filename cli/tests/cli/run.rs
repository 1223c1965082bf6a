//! Starts the binary, and never waits for it without a bound.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::NamedTempFile;

pub const BINARY: &str = env!("CARGO_BIN_EXE_kvferry");
const PATIENCE: Duration = Duration::from_secs(240);

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let until = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < until, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// `program` with the words of `line`, run in `directory`.
pub fn command(directory: &Path, program: &str, line: &str) -> Command {
    let mut command = Command::new(program);
    command.args(line.split_whitespace()).current_dir(directory).stdin(Stdio::null());
    command.env_remove("KVFERRY_SECRET").env("UCX_NET_DEVICES", "lo");
    command
}

pub fn kvferry(directory: &Path, line: &str) -> Running {
    Running::start(&mut command(directory, BINARY, line))
}

pub struct Running {
    pub child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        Self { child: command.spawn().unwrap(), stdout, stderr }
    }

    /// Waits for `prefix` on standard error, and returns the rest of its line.
    pub fn said(&self, prefix: &str) -> String {
        eventually(prefix, || {
            let text = std::fs::read_to_string(&self.stderr).unwrap();
            Some(text.split_once(prefix)?.1.split_once('\n')?.0.to_string())
        })
    }

    pub fn end(mut self) -> Ended {
        let status = eventually("the command to end", || self.child.try_wait().unwrap());
        let read = |file| std::fs::read_to_string(file).unwrap();
        Ended { code: status.code(), stdout: read(&self.stdout), stderr: read(&self.stderr) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

impl Ended {
    #[track_caller]
    fn json(&self, code: i32, state: &str) -> Value {
        assert_eq!(self.code, Some(code), "{self:#?}");
        let json: Value = serde_json::from_str(&self.stdout).expect("one JSON object");
        assert_eq!(json["state"], state, "{self:#?}");
        json
    }

    #[track_caller]
    pub fn completed(&self) -> Value {
        self.json(0, "COMPLETED")
    }

    #[track_caller]
    pub fn failed(&self, code: i32, cause: &str) {
        let json = self.json(code, "TRANS_ERROR");
        let named = json["error"].as_str().unwrap().contains(cause) && self.stderr.contains(cause);
        assert!(named, "no {cause:?} in {self:#?}");
    }
}
