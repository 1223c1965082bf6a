//! Reads this process's place from the variables that a launcher sets.

use anyhow::Result;

use crate::exit::BadInput;

/// Rank, size and local rank, innermost launcher first: torchrun, Open MPI, srun.
const VARIABLES: [[&str; 3]; 3] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

pub struct Launched {
    pub rank: u32,
    pub size: u32,
    pub local_rank: u32,
}

pub fn detect() -> Result<Option<Launched>> {
    let is_set = |name: &&str| std::env::var_os(name).is_some();
    let Some([rank, size, local]) = VARIABLES.into_iter().find(|it| it.iter().all(is_set)) else {
        return Ok(None);
    };
    let number = |name| {
        let text = std::env::var(name).unwrap_or_default();
        text.parse().map_err(|_| BadInput(format!("{name} is {text:?}, not a number")))
    };
    Ok(Some(Launched { rank: number(rank)?, size: number(size)?, local_rank: number(local)? }))
}
