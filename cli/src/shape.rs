//! How one side's ranks divide a model, as in `tp2pp2`.

use std::fmt;
use std::str::FromStr;

use kvferry::Shard;
use serde::{Deserialize, Serialize};

const MAX_RANKS: u32 = 256;
const AXES: [&str; 4] = ["dp", "tp", "pp", "cp"];

/// Rank = ((stage x dp + group) x tp + t) x cp + c. Each DP group is a team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub dp: u32,
    pub tp: u32,
    pub pp: u32,
    pub cp: u32,
}

impl Shape {
    pub fn ranks(self) -> u32 {
        self.dp * self.team_size()
    }

    pub fn team_size(self) -> u32 {
        self.tp * self.pp * self.cp
    }

    /// A rank's DP group, and its number in that group's team.
    pub fn place(self, rank: u32) -> (u32, u32) {
        let width = self.tp * self.cp;
        (rank / width % self.dp, rank / width / self.dp * width + rank % width)
    }

    /// The inverse of [`place`](Self::place).
    pub fn rank(self, group: u32, member: u32) -> u32 {
        let width = self.tp * self.cp;
        (member / width * self.dp + group) * width + member % width
    }

    pub fn shard(self, rank: u32) -> kvferry::Result<Shard> {
        Shard::with_cp(self.tp, self.pp, self.cp, self.place(rank).1)
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || "a shape looks like tp4, pp2, tp2pp2, dp2pp2 or tp2cp2".to_string();
        let (mut sizes, mut rest) = ([None; AXES.len()], text);
        loop {
            let axis = AXES.iter().position(|name| rest.starts_with(name)).ok_or_else(malformed)?;
            let after = rest[2..].trim_start_matches(|c: char| c.is_ascii_digit());
            let size: u32 = rest[2..rest.len() - after.len()].parse().map_err(|_| malformed())?;
            if sizes[axis].replace(size).is_some() {
                return Err(format!("{} is given twice", AXES[axis]));
            }
            rest = after;
            if rest.is_empty() {
                break;
            }
        }
        let [dp, tp, pp, cp] = sizes.map(|size| size.unwrap_or(1));
        match [dp, tp, pp, cp].into_iter().try_fold(1, u32::checked_mul) {
            Some(1..=MAX_RANKS) => Ok(Self { dp, tp, pp, cp }),
            _ => Err(format!("a side has 1 to {MAX_RANKS} ranks")),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.ranks() == 1 {
            return f.write_str("tp1");
        }
        let axes = AXES.iter().zip([self.dp, self.tp, self.pp, self.cp]);
        axes.filter(|&(_, size)| size > 1).try_for_each(|(name, size)| write!(f, "{name}{size}"))
    }
}
