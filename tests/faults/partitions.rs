//! Two ranks in network namespaces of their own, whose link fails in mid-transfer and is mended.

use std::process::Command;

use crate::rig::*;

const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
const CTX: usize = 0;
const GEN: usize = 1;

/// UCX looks for devices in `/sys`, which shows the namespace that mounted it.
const ISOLATE: &str =
    "mount -t sysfs sysfs /sys && UCX_TLS=tcp UCX_NET_DEVICES=kv0 UCX_LOG_LEVEL=fatal exec \"$@\"";

/// Does as it is told, and says how each request ends. It has no deadline.
fn serve(backend: Backend, line: &mut Line) {
    line.say(std::process::id());
    let address = line.hear();
    let team = large(backend)
        .with(|config| {
            (config.listen, config.secret) = (format!("{address}:0"), secret("a"));
            config.peer_timeout = SILENCE;
        })
        .start();
    let rank = &team[0];
    loop {
        let order = line.hear();
        let outcome = match order.split_once(' ') {
            Some(("send", id)) => {
                let send = rank.send(id.parse().unwrap(), MANY);
                line.say(send.ticket());
                match send.wait_timeout(PATIENCE) {
                    State::Completed => "completed",
                    _ => send_error(send).cause().name(),
                }
            }
            Some((_, ticket)) => {
                let receive = rank.receive(&ticket.parse().unwrap(), MANY);
                if receive.wait_timeout(PATIENCE) == State::Completed {
                    assert_eq!(team.received(vec![receive])[0].shipments()[0].backend, backend);
                    "completed"
                } else {
                    receive_error(rank, receive).cause().name()
                }
            }
            None => return team.check(),
        };
        rank.assert_idle();
        if outcome != "completed" {
            eventually("the link is forgotten", || rank.status().links.is_empty());
        }
        line.say(outcome);
    }
}

struct Network {
    ranks: [Process; 2],
    pids: [String; 2],
    requests: u64,
}

impl Network {
    fn start(backend: Backend) -> Self {
        let wrapper = ["unshare", "--net", "--mount", "sh", "-c", ISOLATE, "sh"];
        let mut ranks = [(); 2].map(|()| Process::start_under(&wrapper, |it| serve(backend, it)));
        let pids = ranks.each_mut().map(|rank| rank.line.hear());
        let mut network = Self { ranks, pids, requests: 0 };
        let other = &network.pids[GEN];
        network.run(CTX, &format!("ip link add kv0 type veth peer name kv0 netns {other}"));
        for side in [CTX, GEN] {
            network.run(side, &format!("ip address add {}/24 dev kv0", ADDRESSES[side]));
            network.run(side, "ip link set kv0 up");
        }
        network.await_carrier();
        for side in [CTX, GEN] {
            network.ranks[side].line.say(ADDRESSES[side]);
        }
        network
    }

    /// Runs a command in one side's namespaces.
    fn run(&self, side: usize, command: &str) -> String {
        let mut enter = Command::new("nsenter");
        enter.args(["--net", "--mount", "--target", &self.pids[side]]).args(command.split(' '));
        let output = enter.output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    fn await_carrier(&self) {
        let is_up = |side| self.run(side, "cat /sys/class/net/kv0/operstate") == "up";
        eventually("the link is up", || is_up(CTX) && is_up(GEN));
    }

    fn bytes_at_gen(&self) -> u64 {
        self.run(GEN, "cat /sys/class/net/kv0/statistics/rx_bytes").parse().unwrap()
    }

    fn send(&mut self) -> String {
        self.requests += 1;
        self.ranks[CTX].line.say(format_args!("send {}", self.requests));
        self.ranks[CTX].line.hear()
    }

    fn receive(&mut self, ticket: &str) {
        self.ranks[GEN].line.say(format_args!("receive {ticket}"));
    }

    fn outcomes(&mut self) -> [String; 2] {
        self.ranks.each_mut().map(|rank| rank.line.hear())
    }

    fn survives(&mut self, side: usize, cut: &str, mend: &str) {
        // At this rate a request takes half a minute.
        self.run(CTX, "tc qdisc add dev kv0 root tbf rate 8mbit burst 64k latency 50ms");
        let (before, ticket) = (self.bytes_at_gen(), self.send());
        self.receive(&ticket);
        eventually("bytes flow", || self.bytes_at_gen() > before + (400 << 10));
        self.run(side, cut);
        assert_eq!(self.outcomes(), ["peer_lost"; 2], "after `{cut}`");
        self.run(CTX, "tc qdisc delete dev kv0 root");

        let ticket = self.send();
        self.receive(&ticket);
        assert_eq!(self.ranks[GEN].line.hear(), "unreachable", "after `{cut}`");

        self.run(side, mend);
        self.await_carrier();
        // The kernel may remember for a moment that the neighbour did not answer.
        eventually("service resumes", || {
            self.receive(&ticket);
            let outcome = self.ranks[GEN].line.hear();
            assert!(["completed", "unreachable"].contains(&&*outcome), "{outcome} after `{mend}`");
            outcome == "completed"
        });
        assert_eq!(self.ranks[CTX].line.hear(), "completed");
    }
}

fn partitions(backend: Backend) {
    let mut network = Network::start(backend);
    network.survives(CTX, "ip link set kv0 down", "ip link set kv0 up");
    // Packets for a hardware address that nobody has are lost without a word, in one direction.
    for (side, peer) in [(CTX, ADDRESSES[GEN]), (GEN, ADDRESSES[CTX])] {
        let cut = format!("ip neighbour replace {peer} dev kv0 lladdr 02:00:00:00:00:01");
        network.survives(side, &cut, &format!("ip neighbour delete {peer} dev kv0"));
    }
    for mut rank in network.ranks {
        rank.line.say("check");
        rank.join();
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn netns_tcp_fails_on_both_sides_and_resumes() {
    partitions(Backend::Tcp);
}

#[test]
#[ignore = "needs root, iproute2 and UCX"]
fn netns_ucx_fails_on_both_sides_and_resumes() {
    partitions(Backend::Ucx);
}
