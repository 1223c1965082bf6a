//! Rank processes: copies of this program that trade JSON lines with it and never outlive it.
//!
//! A child's standard input is a socket that carries both directions. Its standard output joins
//! standard error, so nothing that a library prints can spoil `--json`.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// How long a write may wait for a child that has stopped reading.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// Child processes that report events of type `E`. Dropping it kills them.
pub struct Children<E> {
    members: Vec<(Child, Option<UnixStream>)>,
    sender: Sender<(usize, Option<E>)>,
    events: Receiver<(usize, Option<E>)>,
}

impl<E: DeserializeOwned + Send + 'static> Children<E> {
    pub fn new() -> Self {
        let (sender, events) = channel();
        Self { members: Vec::new(), sender, events }
    }

    /// Runs this program with `arguments`, and returns the child's index.
    ///
    /// Call it on the main thread: the kernel kills the child when the calling thread ends.
    pub fn spawn(&mut self, arguments: &[&str]) -> Result<usize> {
        self.spawn_program(&std::env::current_exe()?, arguments)
    }

    /// The same, with another build of this program.
    pub fn spawn_program(&mut self, program: &Path, arguments: &[&str]) -> Result<usize> {
        let (ours, theirs) = UnixStream::pair().context("cannot make a rank's socket")?;
        ours.set_write_timeout(Some(WRITE_TIMEOUT))?;
        let lines = BufReader::new(ours.try_clone()?).lines();
        let mut command = Command::new(program);
        command.args(arguments).stdin(OwnedFd::from(theirs)).stdout(io::stderr());
        let parent = getpid();
        let die_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // The parent may have died before the signal was armed.
            if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        let child = unsafe { command.pre_exec(die_with_parent) }.spawn();
        let (index, sender) = (self.members.len(), self.sender.clone());
        self.members.push((child.context("cannot start a rank's process")?, Some(ours)));
        std::thread::Builder::new().spawn(move || {
            let events = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
            events.map(Some).chain([None]).try_for_each(|event| sender.send((index, event))).ok()
        })?;
        Ok(index)
    }

    /// Sends a child one message.
    pub fn tell(&self, index: usize, message: &impl Serialize) -> Result<()> {
        write_line(self.members[index].1.as_ref().context("the rank was killed")?, message)
    }

    /// The next event with its child's index, or `None` once `until` has passed. A child's last
    /// event is `None`, which says that it has gone.
    pub fn next(&self, until: Instant) -> Option<(usize, Option<E>)> {
        self.events.recv_timeout(until.saturating_duration_since(Instant::now())).ok()
    }

    pub fn pid(&self, index: usize) -> u32 {
        self.members[index].0.id()
    }

    /// Kills a child unless it has ended, and says how it ended.
    pub fn kill(&mut self, index: usize) -> io::Result<ExitStatus> {
        let (child, socket) = &mut self.members[index];
        child.kill()?;
        // A long run kills more children than a process may have descriptors.
        *socket = None;
        child.wait()
    }
}

impl<E> Drop for Children<E> {
    fn drop(&mut self) {
        let children = self.members.iter_mut().map(|member| &mut member.0);
        let killed: Vec<_> =
            children.filter_map(|child| child.kill().ok().map(|()| child)).collect();
        for child in killed {
            let _ = child.wait();
        }
    }
}

/// A child's line to the process that started it.
pub struct Parent(BufReader<UnixStream>);

impl Parent {
    pub fn connect() -> Result<Self> {
        Ok(Self(BufReader::new(io::stdin().as_fd().try_clone_to_owned()?.into())))
    }

    /// Waits for the next message.
    pub fn hear<M: DeserializeOwned>(&mut self) -> Result<M> {
        let mut line = String::new();
        self.0.read_line(&mut line).context("only kvferry itself runs this subcommand")?;
        serde_json::from_str(&line).context("the parent process has gone")
    }

    pub fn tell(&self, event: &impl Serialize) -> Result<()> {
        write_line(self.0.get_ref(), event)
    }
}

fn write_line(mut socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(socket.write_all(&line)?)
}
