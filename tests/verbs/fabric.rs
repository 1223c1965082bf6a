//! The guest's two soft-RoCE devices, the wire between them, and what processes hold of them.

use std::process::Command;

fn run(command: &str) -> String {
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Harms the wire until it is dropped. Taking a link down instead aborts UCX on soft-RoCE.
pub struct Harm(());

impl Harm {
    fn new(netem: &str) -> Self {
        for end in ["near", "far"] {
            run(&format!("tc qdisc replace dev {end} root netem {netem}"));
        }
        Self(())
    }

    pub fn cut() -> Self {
        Self::new("loss 100%")
    }

    /// A request of 1 MiB then takes half a second.
    pub fn slow() -> Self {
        Self::new("rate 16mbit")
    }
}

impl Drop for Harm {
    fn drop(&mut self) {
        for end in ["near", "far"] {
            run(&format!("tc qdisc del dev {end} root"));
        }
    }
}

/// How often any process has registered memory, by a probe that the guest has set.
pub fn registrations() -> u64 {
    let profile = std::fs::read_to_string("/sys/kernel/tracing/kprobe_profile").unwrap();
    profile.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// How many messages a device has received. What it fetches by RDMA reads is not among them.
pub fn messages(device: &str) -> u64 {
    let counter = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/rdma_recvs");
    std::fs::read_to_string(counter).unwrap().trim().parse().unwrap()
}

/// What one process holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holdings {
    pub contexts: usize,
    /// Those of endpoints.
    pub queue_pairs: usize,
    pub descriptors: usize,
    pub pinned_kib: usize,
}

impl Holdings {
    /// The process must be the device's only user: the kernel knows an object only by the thread
    /// that made it, which has ended.
    pub fn of(process: u32, device: &str) -> Self {
        let count = |kind, mark| {
            let listed = run(&format!("rdma resource show {kind}"));
            listed.lines().filter(|line| line.contains(device) && line.contains(mark)).count()
        };
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let pinned = status.split_once("VmPin:").unwrap().1.split_whitespace().next().unwrap();
        Self {
            contexts: count("ctx", "ctxn"),
            queue_pairs: count("qp", "type RC"),
            descriptors: std::fs::read_dir(format!("/proc/{process}/fd")).unwrap().count(),
            pinned_kib: pinned.parse().unwrap(),
        }
    }
}
