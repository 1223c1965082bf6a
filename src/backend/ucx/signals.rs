//! Gives the host program back the signal handlers that loading UCX takes.

use std::ffi::c_int;
use std::ptr::{null, null_mut};

/// The signals below this are the standard ones.
const FIRST_REAL_TIME_SIGNAL: c_int = 32;

/// Runs `load`, then undoes its changes to signal handlers and to this thread's signal stack.
pub fn kept<T>(load: impl FnOnce() -> T) -> T {
    let before: Vec<_> = (1..FIRST_REAL_TIME_SIGNAL).map(|each| (each, action(each))).collect();
    // SAFETY: zeros are a valid `stack_t`, and the call only fills it in.
    let stack = unsafe {
        let mut stack = std::mem::zeroed();
        libc::sigaltstack(null(), &mut stack);
        stack
    };
    let loaded = load();
    for (signal, old) in before {
        if action(signal).sa_sigaction != old.sa_sigaction {
            // SAFETY: this very action was installed a moment ago.
            unsafe { libc::sigaction(signal, &old, null_mut()) };
        }
    }
    // SAFETY: it was this thread's signal stack a moment ago.
    unsafe { libc::sigaltstack(&stack, null_mut()) };
    loaded
}

pub fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the call only fills it in.
    unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(signal, null(), &mut action);
        action
    }
}
