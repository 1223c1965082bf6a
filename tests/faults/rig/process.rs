//! Child processes. Each is this test run again, which turns off into its role where it was started.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::PATIENCE;

/// How many parents this process has in the test.
const DEPTH: &str = "KVFERRY_TEST_DEPTH";

/// Lines of text between a parent and its child.
pub struct Line(BufReader<UnixStream>);

impl Line {
    fn over(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        Self(BufReader::new(socket))
    }

    pub fn say(&mut self, text: impl std::fmt::Display) {
        writeln!(self.0.get_mut(), "{text}").unwrap();
    }

    #[track_caller]
    pub fn hear(&mut self) -> String {
        let mut text = String::new();
        assert!(self.0.read_line(&mut text).unwrap() > 0, "the other process has ended");
        text.trim_end().to_owned()
    }
}

pub struct Process {
    child: Child,
    pub line: Line,
}

impl Process {
    /// All children of one parent must have the same role.
    pub fn start(role: impl FnOnce(&mut Line)) -> Self {
        Self::start_under(&["env"], role)
    }

    /// Starts the child through a command that ends by executing its arguments.
    pub fn start_under(wrapper: &[&str], role: impl FnOnce(&mut Line)) -> Self {
        static ENTERED: AtomicUsize = AtomicUsize::new(0);
        let depth = std::env::var(DEPTH).map_or(0, |depth| depth.parse().unwrap());
        if ENTERED.fetch_add(1, Ordering::Relaxed) < depth {
            // SAFETY: it takes no pointer. A stopped child would otherwise outlive a killed test.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
            let mut line =
                Line::over(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
            role(&mut line);
            line.say("passed");
            std::process::exit(0);
        }
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = Command::new(wrapper[0])
            .args(&wrapper[1..])
            .arg(std::env::current_exe().unwrap())
            .arg(std::thread::current().name().unwrap())
            .args(["--exact", "--include-ignored", "--nocapture"])
            .env(DEPTH, (depth + 1).to_string())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn();
        Self { child: child.unwrap(), line: Line::over(ours) }
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the child has not been reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    /// Waits for the role to end without a failed assertion.
    #[track_caller]
    pub fn join(mut self) {
        assert_eq!(self.line.hear(), "passed");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// Runs a test in a process of its own, so that it can count what the process uses.
#[track_caller]
pub fn alone(test: impl FnOnce()) {
    Process::start(|_| test()).join();
}
