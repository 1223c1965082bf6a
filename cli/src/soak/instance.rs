//! One instance's processes: they start, serve in lockstep, suffer faults and start again.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use kvferry::RequestId;
use rustix::process::{Pid, Signal, kill_process};

use super::fleet::{Fleet, INSTANCES, InstanceSpec, RankSpec};
use super::release;
use super::talk::{Balance, Call, Fault, Feature, Order, Reply};
use super::tally::Tally;
use crate::children::Children;

/// How often an instance with nothing to do is stepped.
const IDLE_STEP: Duration = Duration::from_millis(50);

const JOIN_TRIES: u32 = 3;

/// What every part of the router uses.
pub struct World {
    pub children: Children<Reply>,
    pub fleet: Fleet,
    pub rng: Rng,
    pub tally: Tally,
    /// The time since the start, less any for which the router itself could not run.
    pub now: Duration,
}

/// Which call is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Starting,
    Hosting,
    Joining,
    Serving,
    /// A rank has gone, and the others must fail their requests unaided.
    Bereft,
    /// The next call is to leave.
    Restarting,
    Leaving,
}

#[derive(Default)]
struct Member {
    child: Option<usize>,
    called: bool,
    reply: Option<Reply>,
    balance: Balance,
    overdue: Option<String>,
    /// How many leaked blocks have been counted already.
    leaked: u64,
}

/// What the router must act on.
pub enum News {
    /// One step's replies, in rank order if the team is `whole`.
    Stepped { replies: Vec<Reply>, whole: bool },
    /// Whatever the instance had open is over.
    Down,
}

pub struct Instance {
    pub spec: InstanceSpec,
    place: usize,
    phase: Phase,
    members: Vec<Member>,
    pub address: String,
    /// The number that its team drew when it started.
    pub number: u64,
    /// Teams that come and go take turns at being independent and voting.
    pub independent: bool,
    /// Its processes run the first release.
    pub is_release: bool,
    /// The ranks that have been killed since it last joined.
    pub killed: Range<u32>,
    pub orders: Vec<Order>,
    pub preparing: Vec<RequestId>,
    called_at: Duration,
    stopped_until: Option<Duration>,
    /// Failures up to this time may come of a fault.
    pub shaken_until: Duration,
    failed_joins: u32,
}

impl Instance {
    pub fn start(place: usize, world: &mut World) -> Result<Self> {
        let spec = INSTANCES[place];
        let mut instance = Self {
            spec,
            place,
            phase: Phase::Starting,
            members: (0..spec.size()).map(|_| Member::default()).collect(),
            address: String::new(),
            number: 0,
            independent: false,
            // Its first start turns this round.
            is_release: place.is_multiple_of(2),
            killed: 0..0,
            orders: Vec::new(),
            preparing: Vec::new(),
            called_at: world.now,
            stopped_until: None,
            shaken_until: Duration::ZERO,
            failed_joins: 0,
        };
        instance.spawn_missing(world)?;
        Ok(instance)
    }

    pub fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    pub fn is_well(&self) -> bool {
        self.is_serving() && self.stopped_until.is_none()
    }

    pub fn is_quiet(&self) -> bool {
        self.members.iter().all(|it| it.balance.open + it.balance.pending == 0)
    }

    pub fn children(&self) -> impl Iterator<Item = usize> {
        self.members.iter().filter_map(|member| member.child)
    }

    /// What each rank's overdue requests wait for.
    pub fn dump(&self) -> String {
        let dumps = self.members.iter().enumerate().filter_map(|(rank, member)| {
            Some(format!("\n{} rank {rank}: {}", self.spec.name(), member.overdue.as_ref()?.trim()))
        });
        dumps.collect()
    }

    /// Counts the blocks still held on ranks that have no request open.
    pub fn audit(&mut self, tally: &mut Tally) {
        for (rank, member) in self.members.iter_mut().enumerate() {
            let leaked = member.balance.held.saturating_sub(member.leaked);
            if leaked > 0 {
                member.leaked += leaked;
                tally.leaked_blocks += leaked;
                tally.find(format!("{} rank {rank} leaked {leaked} blocks", self.spec.name()));
            }
        }
    }

    /// Takes a child's reply, or the news that it has gone.
    pub fn hear(&mut self, child: usize, event: Option<Reply>, world: &mut World) -> Result<()> {
        let rank = self.members.iter().position(|it| it.child == Some(child));
        let rank = rank.context("the child is another instance's")?;
        let Some(mut reply) = event else {
            let death =
                format!("{} rank {rank} ended: {}", self.spec.name(), world.children.kill(child)?);
            ensure!(
                !matches!(self.phase, Phase::Starting | Phase::Hosting | Phase::Joining),
                death
            );
            world.tally.violation(death);
            self.lose(rank, world);
            return Ok(());
        };
        let member = &mut self.members[rank];
        (member.called, member.balance) = (false, reply.balance);
        member.overdue = reply.overdue.take();
        let World { tally, .. } = world;
        for (bytes, what) in reply.wrong.drain(..) {
            tally.wrong_bytes += bytes;
            tally.find(format!("{} rank {rank}: {what} ({bytes})", self.spec.name()));
        }
        for what in reply.violations.drain(..) {
            tally.violation(format!("{} rank {rank}: {what}", self.spec.name()));
        }
        (0..reply.owners).for_each(|_| tally.feature(Feature::Owner));
        for (backend, bytes) in reply.moved.drain(..) {
            *tally.bytes_by_backend.entry(backend).or_default() += bytes;
        }
        reply.faults.drain(..).for_each(|fault| tally.fault(fault));
        tally.quarantined_requests += reply.quarantined;
        member.reply = Some(reply);
        Ok(())
    }

    fn lose(&mut self, rank: usize, world: &World) {
        self.members[rank] = Member::default();
        self.shake(world);
        if self.phase == Phase::Serving {
            self.phase = Phase::Bereft;
        }
    }

    fn shake(&mut self, world: &World) {
        self.shaken_until = world.now + 2 * world.fleet.timing.peer_timeout;
    }

    pub fn can_suffer(&self, fault: Fault) -> bool {
        match fault {
            Fault::Kill | Fault::Restart => self.is_serving() && !self.spec.lasting,
            _ => self.is_well(),
        }
    }

    /// Strikes one rank, or all of them.
    pub fn strike(&mut self, fault: Fault, world: &mut World) -> Result<()> {
        let one = world.rng.usize(..self.members.len());
        let ranks = if world.rng.u32(..3) == 0 { 0..self.members.len() } else { one..one + 1 };
        tracing::info!(instance = self.spec.name(), ?fault, ?ranks, "fault");
        world.tally.fault(fault);
        self.shake(world);
        if fault == Fault::Kill {
            self.killed = ranks.start as u32..ranks.end as u32;
        }
        for rank in ranks {
            let child = self.members[rank].child.context("a serving team is whole")?;
            match fault {
                Fault::Restart => self.phase = Phase::Restarting,
                Fault::Kill => {
                    world.children.kill(child)?;
                    self.lose(rank, world);
                }
                _ => {
                    let share = world.rng.f32();
                    let share = if fault == Fault::LongStop { 1.3 + share } else { share / 4.0 };
                    let length = world.fleet.timing.peer_timeout.mul_f32(share);
                    self.stopped_until = Some(world.now + length);
                    signal(child, Signal::STOP, world)?;
                }
            }
        }
        Ok(())
    }

    /// Acts on the replies to a call, once every rank has answered.
    pub fn collect(&mut self, world: &mut World) -> Result<Option<News>> {
        if !self.is_well() {
            self.shake(world);
        }
        if self.stopped_until.take_if(|until| *until <= world.now).is_some() {
            self.children().try_for_each(|child| signal(child, Signal::CONT, world))?;
            self.called_at = world.now;
        }
        if self.members.iter().any(|member| member.called) {
            self.watch_for_silence(world);
            return Ok(None);
        }
        let replies: Vec<_> = self.members.iter_mut().filter_map(|it| it.reply.take()).collect();
        let error = replies.iter().find_map(|reply| reply.error.clone());
        match self.phase {
            Phase::Starting => {
                self.call(Phase::Hosting, world, |rank| (rank == 0).then_some(Call::Host))
            }
            Phase::Hosting => self.join(&replies, world)?,
            Phase::Joining => self.joined(&replies, error, world)?,
            Phase::Leaving => {
                self.left(error, world)?;
                return Ok(Some(News::Down));
            }
            _ if !replies.is_empty() => {
                if let Some(error) = error.filter(|_| self.is_serving()) {
                    world.tally.violation(format!("{} stopped: {error}", self.spec.name()));
                    self.phase = Phase::Bereft;
                }
                return Ok(Some(News::Stepped { replies, whole: self.is_serving() }));
            }
            _ => {}
        }
        Ok(None)
    }

    pub fn call_if_due(&mut self, world: &World) {
        if self.members.iter().any(|member| member.called || member.reply.is_some()) {
            return;
        }
        let busy = self.members.iter().any(|member| member.balance.open > 0);
        let wanted = !self.orders.is_empty() || !self.preparing.is_empty();
        match self.phase {
            Phase::Serving | Phase::Bereft if busy => self.step(world),
            Phase::Serving if wanted || self.called_at + IDLE_STEP <= world.now => self.step(world),
            Phase::Bereft | Phase::Restarting => {
                self.call(Phase::Leaving, world, |_| Some(Call::Leave))
            }
            _ => {}
        }
    }

    fn watch_for_silence(&self, world: &mut World) {
        let timing = world.fleet.timing;
        // Starting is slow, and a blocking receive or a shutdown may wait for a peer.
        let bound = 2 * timing.deadline + timing.patience;
        if self.stopped_until.is_none() && world.now > self.called_at + bound {
            let (name, phase) = (self.spec.name(), self.phase);
            world.tally.hang(format!("{name} has not answered for {bound:?} ({phase:?})"));
        }
    }

    fn call(&mut self, phase: Phase, world: &World, call: impl Fn(u32) -> Option<Call>) {
        (self.phase, self.called_at) = (phase, world.now);
        for (rank, member) in (0..).zip(&mut self.members) {
            if let Some((child, call)) = member.child.zip(call(rank)) {
                // A child that cannot be told has gone or hung, and that is found in its turn.
                let _ = match self.is_release {
                    true => world.children.tell(child, &release::translate(&call)),
                    false => world.children.tell(child, &call),
                };
                member.called = true;
            }
        }
    }

    fn step(&mut self, world: &World) {
        let (orders, prepare) = (std::mem::take(&mut self.orders), self.preparing.clone());
        let step = |_| Some(Call::Step { orders: orders.clone(), prepare: prepare.clone() });
        self.call(self.phase, world, step);
    }

    fn spawn_missing(&mut self, world: &mut World) -> Result<()> {
        let missing: Vec<bool> = self.members.iter().map(|it| it.child.is_none()).collect();
        // A team's ranks run one release, so it takes its turn at the other when all are new.
        let release = world.fleet.release.as_ref().filter(|_| !self.spec.lasting);
        if !missing.contains(&false) {
            self.is_release = release.is_some() && !self.is_release;
        }
        for member in self.members.iter_mut().filter(|it| it.child.is_none()) {
            member.child = Some(match release.filter(|_| self.is_release) {
                Some(program) => world.children.spawn_program(program, &["soak-rank"]),
                None => world.children.spawn(&["soak-rank"]),
            }?);
        }
        let place = self.place;
        let start =
            |rank| Call::Start(Box::new(RankSpec { fleet: world.fleet.clone(), place, rank }));
        self.call(Phase::Starting, world, |rank| missing[rank as usize].then(|| start(rank)));
        Ok(())
    }

    fn join(&mut self, replies: &[Reply], world: &mut World) -> Result<()> {
        let rendezvous = replies[0].address.as_ref().context("rank 0 gave no address")?;
        let same = self.failed_joins == 0 && !self.address.is_empty() && world.rng.bool();
        let (place, address) = (self.place, self.address.clone());
        let listen = |rank| match rank {
            0 if same => address.clone(),
            _ => format!("{}:0", world.fleet.host(place, rank)),
        };
        let may_be_independent = !self.spec.lasting && !self.is_release && self.spec.size() > 1;
        let independent = may_be_independent && !self.independent;
        (self.independent, self.killed) = (independent, 0..0);
        let join = |rank| {
            Some(Call::Join { rendezvous: rendezvous.clone(), listen: listen(rank), independent })
        };
        self.call(Phase::Joining, world, join);
        Ok(())
    }

    fn joined(&mut self, replies: &[Reply], error: Option<String>, world: &World) -> Result<()> {
        let Some(error) = error else {
            self.address = replies[0].address.clone().context("rank 0 gave no address")?;
            self.number = replies[0].instance;
            (self.phase, self.failed_joins) = (Phase::Serving, 0);
            return Ok(());
        };
        // Another program may have taken the old port.
        tracing::info!(instance = self.spec.name(), error, "cannot join");
        self.failed_joins += 1;
        if self.failed_joins == JOIN_TRIES {
            bail!("{} cannot start: {error}", self.spec.name());
        }
        self.call(Phase::Leaving, world, |_| Some(Call::Leave));
        Ok(())
    }

    fn left(&mut self, error: Option<String>, world: &mut World) -> Result<()> {
        if let Some(error) = error {
            // The pool may still be in use, for example by a stopped peer that has it mapped.
            tracing::info!(instance = self.spec.name(), error, "unclean shutdown");
            world.tally.unclean_shutdowns += 1;
            for child in self.members.iter_mut().filter_map(|it| std::mem::take(it).child) {
                world.children.kill(child)?;
            }
        }
        self.audit(&mut world.tally);
        self.orders.clear();
        self.preparing.clear();
        self.spawn_missing(world)
    }
}

fn signal(child: usize, signal: Signal, world: &World) -> Result<()> {
    let pid =
        Pid::from_raw(world.children.pid(child) as i32).context("a child has a process id")?;
    Ok(kill_process(pid, signal)?)
}
