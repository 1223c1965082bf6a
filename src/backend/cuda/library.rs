//! Calls the NVIDIA driver with cudarc's signatures, but not through cudarc.
//!
//! cudarc tries `libcuda.so` first, which may be a toolkit's stub. It also returns each result as
//! an enum, of which a newer driver's codes would be invalid values.

use std::ffi::c_void;
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use libloading::Library;

/// The type of one of cudarc's functions.
pub trait Signature {
    /// The driver's function of the same name, with its result as a number.
    type Raw: Copy;
}

macro_rules! signatures {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Signature for unsafe fn($first, $($rest),*) -> CUresult {
            type Raw = unsafe extern "C" fn($first, $($rest),*) -> u32;
        }
        signatures!($($rest)*);
    };
}
signatures!(A B C D E F G H I J K);

pub fn get() -> Option<&'static Library> {
    static LOADED: OnceLock<Library> = OnceLock::new();
    LOADED.get().or_else(|| {
        // SAFETY: this runs the driver library's initialisers, which is what loading it means.
        let library = unsafe { Library::new("libcuda.so.1") }.ok()?;
        Some(LOADED.get_or_init(|| library))
    })
}

/// The driver's function, if it has one. `address` remembers it for one call site.
///
/// # Safety
/// `_like` must be cudarc's function of that name.
pub unsafe fn find<S: Signature>(
    _like: S,
    name: &str,
    address: &OnceLock<usize>,
) -> Option<S::Raw> {
    // SAFETY: only the symbol's address is taken.
    let look_up = || Some(*unsafe { get()?.get::<*mut c_void>(name) }.ok()? as usize);
    let address = *address.get_or_init(|| look_up().unwrap_or(0));
    // SAFETY: a function has that signature by the caller's promise, and is never unloaded.
    (address != 0).then(|| unsafe { std::mem::transmute_copy(&address) })
}
