//! Shows a library's initialiser some environment variables that the process has not set.
//!
//! `setenv` may free the array that another thread is reading. This swaps in a whole new array
//! instead, and frees none.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    /// libc's null-terminated array of `NAME=value` strings.
    safe static environ: AtomicPtr<*mut c_char>;
}

/// Runs `work` with each variable that the process lacks set to its default.
pub fn with_defaults<T>(defaults: &[(&str, &str)], work: impl FnOnce() -> T) -> T {
    let missing = defaults.iter().filter(|(name, _)| std::env::var_os(name).is_none());
    let entry = |(name, value): &(&str, &str)| {
        CString::new(format!("{name}={value}")).expect("has no NUL").into_raw()
    };
    let mut entries: Vec<_> = missing.map(entry).collect();
    let added = entries.len();
    let mut next = environ.load(Ordering::Acquire);
    // SAFETY: the array is null or ends with a null entry. Like every `getenv`, this relies on no
    // other thread being inside `setenv`.
    unsafe {
        while !next.is_null() && !(*next).is_null() {
            entries.push(*next);
            next = next.add(1);
        }
    }
    entries.push(null_mut());
    let extended = entries.leak().as_mut_ptr();
    environ.store(extended, Ordering::Release);
    let result = work();
    // Skipping the added entries keeps any value that was changed meanwhile. If a variable was
    // added, libc has made an array of its own, which is left as it is.
    let rest = extended.wrapping_add(added);
    let _ = environ.compare_exchange(extended, rest, Ordering::Release, Ordering::Relaxed);
    result
}
