//! Decides which ranks this command runs, and how they reach the others.

use std::fmt;
use std::net::IpAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use kvferry::{Side, Ticket};

use super::launcher::{self, Launched};
use crate::exit::{BadInput, require};
use crate::job::{Job, RankId};
use crate::ranks::{Assignment, Network};

const SECRET_VARIABLE: &str = "KVFERRY_SECRET";

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Separate hosts")]
pub struct Args {
    /// Run only this side; under torchrun, mpirun or srun, only this process's rank of it
    #[arg(long, value_parser = side_parser())]
    side: Option<Side>,
    /// Run only this rank of the side
    #[arg(long, requires = "side", value_name = "R")]
    rank: Option<u32>,
    /// Rank R listens on PORT + R; port 0 takes free ones
    #[arg(long, requires = "side", required_if_eq("side", "ctx"), value_name = "HOST:PORT")]
    listen: Option<Address>,
    /// Where gen reaches this host's ranks [default: the listen address, or the host's name]
    #[arg(long, requires = "side", value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// For gen: where a ctx rank listens, one for each ctx DP group
    #[arg(long, requires = "side", required_if_eq("side", "gen"), value_delimiter = ',')]
    #[arg(value_name = "HOST:PORT")]
    connect: Vec<Address>,
    /// For ranks started one by one: a free port on the host of each DP group's first rank
    #[arg(long, requires = "side", value_delimiter = ',', value_name = "HOST:PORT")]
    team: Vec<Address>,
    /// A file with the secret that all ranks share [default: the variable KVFERRY_SECRET]
    #[arg(long, requires = "side", value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Listen beyond loopback with no secret, so that whoever connects can read the cache
    #[arg(long, requires = "side", conflicts_with = "secret_file")]
    allow_unauthenticated: bool,
}

fn side_parser() -> impl TypedValueParser<Value = Side> {
    let side = |name: String| if name == "ctx" { Side::Ctx } else { Side::Gen };
    PossibleValuesParser::new(["ctx", "gen"]).map(side)
}

#[derive(Clone, Debug)]
struct Address {
    host: String,
    port: u16,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let is_whole = !host.is_empty() && (!host.contains(':') || host.ends_with(']'));
            Some(Self { host: host.into(), port: port.parse().ok()? }).filter(|_| is_whole)
        };
        parse().ok_or("an address looks like node1:7000, 10.0.0.1:7000 or [fd00::1]:7000")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl Address {
    fn for_rank(&self, rank: u32) -> Result<String> {
        let port = if self.port == 0 { 0 } else { u32::from(self.port) + rank };
        require!(port <= u16::MAX.into(), "{self} leaves no port for rank {rank}");
        Ok(format!("{}:{port}", self.host))
    }

    fn ip(&self) -> Option<IpAddr> {
        self.host.trim_matches(['[', ']']).parse().ok()
    }
}

impl Args {
    pub fn assignments(&self, job: &Job) -> Result<Vec<Assignment>> {
        let Some(side) = self.side else { return Assignment::all_local(job) };
        let (shape, senders) =
            (job.sharding(side).shape, job.sharding(Side::Ctx).shape.dp as usize);
        let connects = side == Side::Ctx || self.connect.len() == senders;
        require!(connects, "--connect needs one address for each of ctx's {senders} DP groups");
        let alone = self.lone_rank(job, side)?;
        let meets = alone.is_some() && shape.team_size() > 1;
        require!(
            !meets || self.team.len() == shape.dp as usize,
            "a rank of {shape} that runs alone needs --team, with one address for each DP group"
        );
        let secret = self.secret()?;
        let ranks = alone.map_or((0..shape.ranks()).map(|it| (it, it)).collect(), |it| vec![it]);
        let assign = |(rank, local_rank)| {
            let rank_id = RankId { side, rank };
            let mut network = self.network(rank, secret.clone())?;
            network.meeting = meets.then(|| self.team[job.group(rank_id) as usize].to_string());
            Ok(Assignment { job: job.clone(), rank_id, local_rank, network })
        };
        ranks.into_iter().map(assign).collect()
    }

    /// The tickets that gen makes for itself when ctx runs elsewhere.
    pub fn tickets(&self, job: &Job) -> Vec<Ticket> {
        let ticket = |request| {
            let ctx = self.connect.get(job.sender_of(request) as usize)?;
            Some(Ticket::new(&ctx.to_string(), request.into()))
        };
        (0..job.sharding(Side::Gen).shape.dp).filter_map(ticket).collect()
    }

    /// The rank and the local rank, if this command runs only one.
    fn lone_rank(&self, job: &Job, side: Side) -> Result<Option<(u32, u32)>> {
        let [ctx_ranks, gen_ranks] =
            [Side::Ctx, Side::Gen].map(|it| job.sharding(it).shape.ranks());
        let shape = job.sharding(side).shape;
        let (rank, local_rank) = match (self.rank, launcher::detect()?) {
            (Some(rank), launched) => (rank, launched.map_or(rank, |it| it.local_rank)),
            (None, None | Some(Launched { size: 1, .. })) => return Ok(None),
            (None, Some(Launched { rank, size, local_rank })) => {
                let has_both_sides = size == ctx_ranks + gen_ranks;
                let ranks = shape.ranks();
                require!(
                    has_both_sides || size == ranks,
                    "the launcher started {size} processes, and {shape} has {ranks} ranks"
                );
                let first = if has_both_sides && side == Side::Gen { ctx_ranks } else { 0 };
                require!(rank >= first, "the launcher's first {first} processes must be ctx's");
                (rank - first, local_rank)
            }
        };
        require!(rank < shape.ranks(), "{shape} has no rank {rank}");
        Ok(Some((rank, local_rank)))
    }

    fn secret(&self) -> Result<Option<Vec<u8>>> {
        let unreadable = |why| BadInput(format!("cannot read --secret-file: {why}"));
        let secret = match &self.secret_file {
            Some(path) => {
                require!(
                    path.metadata().map_err(unreadable)?.is_file(),
                    "--secret-file is no file"
                );
                Some(std::fs::read(path).map_err(unreadable)?)
            }
            None => std::env::var_os(SECRET_VARIABLE).map(OsStringExt::into_vec),
        };
        Ok(secret.map(|bytes| bytes.trim_ascii_end().to_vec()))
    }

    fn network(&self, rank: u32, secret: Option<Vec<u8>>) -> Result<Network> {
        let allow_unauthenticated = self.allow_unauthenticated;
        let may_leave_host = secret.is_some() || allow_unauthenticated;
        let is_local = |it: &Address| it.ip().map_or(it.host == "localhost", |ip| ip.is_loopback());
        // Nobody dials gen, but UCX keeps to loopback on a rank that listens there.
        let host = if self.connect.iter().all(is_local) { "127.0.0.1" } else { "0.0.0.0" };
        let listen = self.listen.clone().unwrap_or(Address { host: host.into(), port: 0 });
        require!(
            may_leave_host || is_local(&listen),
            "beyond loopback, set {SECRET_VARIABLE}, --secret-file or --allow-unauthenticated"
        );
        let advertise = match &self.advertise {
            Some(name) => {
                Some(name.parse().map_or(Ok(name.clone()), |it: Address| it.for_rank(rank))?)
            }
            None if listen.ip().is_some_and(|ip| ip.is_unspecified()) => {
                Some(rustix::system::uname().nodename().to_string_lossy().into_owned())
            }
            None => None,
        };
        let listen = listen.for_rank(rank)?;
        Ok(Network { listen, advertise, secret, allow_unauthenticated, meeting: None })
    }
}
