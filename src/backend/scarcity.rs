//! The limits of this process that UCX must not run into.

use rustix::process::{Resource, getrlimit};

use crate::Result;
use crate::error::ensure;

/// Fails unless a good part of the descriptors is free. UCX aborts where it finds none, so it must
/// stop well short of the limit; what it leaves serves links on other back ends.
pub fn check_descriptors() -> Result<()> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(i32::MAX as u64) as i32;
    let needed = (limit / 4).clamp(64, 512) as usize;
    // SAFETY: it only reads a descriptor's flags.
    let is_free = |&number: &i32| unsafe { libc::fcntl(number, libc::F_GETFD) } < 0;
    // The highest numbers are the last to be taken.
    let free = (0..limit).rev().filter(is_free).take(needed).count();
    ensure!(
        free == needed,
        Busy,
        "only {free} of {limit} descriptors are free, and UCX needs {needed}: raise `ulimit -n`"
    );
    Ok(())
}

/// The most memory that this process may pin, if there is a limit.
pub fn pinning_limit() -> Option<u64> {
    use rustix::thread::{CapabilitySet, capabilities};
    let exempt = capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}
