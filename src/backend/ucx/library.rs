//! Loads libucp, once for the process, in a way that is safe beside the host's other threads.
//!
//! Left alone, UCX's initialiser assumes that it runs before any thread has started. It takes
//! signal handlers, patches `mmap` and its kin in libc, and tests the patches by moving the program
//! break up and back without malloc's lock. That unmaps what the main heap gained meanwhile.
//!
//! So the initialiser is told to do none of this, and kvferry's context needs no patch. They are
//! allowed again afterwards for the process's other users of UCX, which makes them when a context
//! needs them, and then tests them without moving the break.
//!
//! UCX's cache of memory types stays off. Its first use would rewrite the CUDA driver's allocation
//! calls and every library's imports, while the engine's threads run and load them.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_void};
use std::ops::Deref;
use std::sync::Mutex;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::environment;
use super::sys::{
    Functions, MemoryOptions, UCM_MMAP_HOOK_BISTRO, UCS_ERR_NO_MEMORY, UCS_OK, UcsStatus,
};
use crate::backend::lock;
use crate::error::{ensure, error};
use crate::{Cause, Error, Result};

/// A release's major and minor numbers.
pub type Version = (u32, u32);

/// The oldest release that kvferry works with, and the interface that it asks for.
pub const OLDEST: Version = (1, 13);

/// Earlier releases patch a function while another thread may be running its first instructions.
const PATCHES_SAFELY: Version = (1, 16);

const HOOK_MODE: &str = "UCX_MEM_MMAP_HOOK_MODE";

/// What the initialiser reads, unless the user has set the variable. It takes them from the
/// environment, before any call could change them.
const WHILE_LOADING: [(&str, &str); 4] = [
    (HOOK_MODE, "none"),
    ("UCX_MEMTYPE_CACHE", "n"),
    ("UCX_HANDLE_ERRORS", "none"),
    ("UCX_DEBUG_SIGNO", "0"),
];

/// How the loader, which sets no error number, says that descriptors or memory ran out.
const SHORTAGES: [&str; 3] = ["Too many open files", "allocate memory", "failed to map"];

const ADVICE: &str = "install UCX 1.13 or later (Debian's libucx0, conda-forge's ucx, or PyPI's \
    libucx-cu13), and set KVFERRY_UCX_LIBRARY to its libucp.so.0 if the loader does not find it";

/// A loaded libucp. It is never unloaded, because it hooks libc's memory functions.
pub struct Ucp {
    functions: Functions,
    pub version: Version,
    patch: u32,
}

impl Deref for Ucp {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

impl Ucp {
    pub fn get() -> Result<&'static Self> {
        static LOADED: Mutex<Option<Result<&Ucp>>> = Mutex::new(None);
        let mut loaded = lock(&LOADED);
        if let Some(known) = &*loaded {
            return known.clone();
        }
        let named = std::env::var_os("KVFERRY_UCX_LIBRARY");
        match Self::load(named.as_deref().unwrap_or("libucp.so.0".as_ref())) {
            Err(shortage) if shortage.cause() == Cause::Busy => Err(shortage),
            result => loaded.insert(result.map(|ucp| &*Box::leak(Box::new(ucp)))).clone(),
        }
    }

    pub fn load(file: &OsStr) -> Result<Self> {
        let unusable = |why: libloading::Error| {
            let why = why.source().map_or_else(|| why.to_string(), ToString::to_string);
            if SHORTAGES.iter().any(|it| why.contains(it)) {
                return error!(Busy, "cannot load {} now: {why}", file.display());
            }
            error!(Unavailable, "cannot use {} ({why}): {ADVICE}", file.display())
        };
        let flags = RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: the user vouches that the file is libucp.
        let open = |flags| unsafe { Library::open(Some(file), flags) };
        let hooks_are_ours =
            std::env::var_os(HOOK_MODE).is_none() && open(flags | libc::RTLD_NOLOAD).is_err();
        let library =
            environment::with_defaults(&WHILE_LOADING, || open(flags)).map_err(unusable)?;
        // SAFETY: as above, and `RTLD_NODELETE` keeps it loaded.
        let functions = unsafe { Functions::find(&library) }.map_err(unusable)?;
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: it only writes the three integers.
        unsafe { (functions.ucp_get_version)(&mut major, &mut minor, &mut patch) };
        check_version(major, minor)?;
        if hooks_are_ours && (major, minor) >= PATCHES_SAFELY {
            // SAFETY: `ucm.h` declares it so. UCX has only just been loaded, and reads the field
            // next when a context starts.
            unsafe {
                let options = library.get::<*mut MemoryOptions>(c"ucm_global_opts");
                (**options.map_err(unusable)?).mmap_hook_mode = UCM_MMAP_HOOK_BISTRO;
            }
        }
        Ok(Self { functions, version: (major, minor), patch })
    }

    pub fn describe(&self) -> String {
        let ((major, minor), patch) = (self.version, self.patch);
        // SAFETY: zeros are a valid `Dl_info`, and on success its name is a loaded file's.
        let path = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            let found = libc::dladdr(self.ucp_get_version as *const c_void, &mut info) != 0;
            if found { CStr::from_ptr(info.dli_fname) } else { c"libucp" }
        };
        format!("UCX {major}.{minor}.{patch} ({})", path.to_string_lossy())
    }

    /// An error that says what UCX could not do, and why.
    pub fn failure(&self, cause: Cause, action: &str, status: UcsStatus) -> Error {
        // SAFETY: UCX gives a static string for any status.
        let why = unsafe { CStr::from_ptr((self.ucs_status_string)(status)) };
        let cause = if status == UCS_ERR_NO_MEMORY { Cause::Busy } else { cause };
        Error::new(cause, format!("UCX could not {action}: {}", why.to_string_lossy()))
    }

    pub fn check(&self, cause: Cause, action: &str, status: UcsStatus) -> Result<()> {
        if status == UCS_OK { Ok(()) } else { Err(self.failure(cause, action, status)) }
    }
}

pub fn check_version(major: u32, minor: u32) -> Result<()> {
    ensure!((major, minor) >= OLDEST, Unavailable, "UCX {major}.{minor} is too old: {ADVICE}");
    Ok(())
}

/// The start of what one of UCX's `print_info` functions writes.
pub fn printed(print: impl FnOnce(*mut libc::FILE)) -> Result<String> {
    let mut report = vec![0_u8; 64 << 10];
    // SAFETY: the stream writes only within the buffer, which outlives it.
    let stream = unsafe { libc::fmemopen(report.as_mut_ptr().cast(), report.len(), c"w".as_ptr()) };
    ensure!(!stream.is_null(), Busy, "no memory for a report from UCX");
    print(stream);
    // SAFETY: it is open, and not used again.
    unsafe { libc::fclose(stream) };
    Ok(String::from_utf8_lossy(&report).trim_end_matches('\0').to_owned())
}
