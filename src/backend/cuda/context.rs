//! Loads the driver, enters a primary context, and names the driver's errors.

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;
use std::{fmt, ptr};

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};

use super::library;
use crate::error::{ensure, error};
use crate::{Error, Result};

/// CUDA 12.0, which the PTX needs. It has every function that is called here.
const OLDEST_DRIVER: c_int = 12_000;

/// Calls a driver function, and returns a [`Fault`] that names it unless it succeeds.
macro_rules! call {
    (@any $argument:expr) => { _ };
    (@raw $function:ident($($argument:expr),*)) => {{
        static ADDRESS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let like: unsafe fn($(call!(@any $argument)),*) -> _ = cudarc::driver::sys::$function;
        match $crate::backend::cuda::library::find(like, stringify!($function), &ADDRESS) {
            Some(function) => function($($argument),*),
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_SUPPORTED as u32,
        }
    }};
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::cuda::context::Fault::check(
            stringify!($function),
            call!(@raw $function($($argument),*)),
        )
    };
}
pub(super) use call;

/// A driver call that failed.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    function: &'static str,
    code: u32,
}

impl Fault {
    pub fn check(function: &'static str, code: u32) -> Result<(), Self> {
        if code == CUresult::CUDA_SUCCESS as u32 { Ok(()) } else { Err(Self { function, code }) }
    }

    fn name(self) -> Option<&'static CStr> {
        type Namer = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;
        let mut name = ptr::null();
        // SAFETY: `cuda.h` declares it so. It gives a static string, or none.
        unsafe {
            library::get()?.get::<Namer>("cuGetErrorName").ok()?(self.code, &mut name);
            (!name.is_null()).then(|| CStr::from_ptr(name))
        }
    }

    pub fn is(self, result: CUresult) -> bool {
        self.code == result as u32
    }

    /// Whether the driver has killed the context's work for good, so that none of it still runs.
    pub fn ended_all_work(self) -> bool {
        use CUresult::*;
        let fatal = [
            CUDA_ERROR_ECC_UNCORRECTABLE,
            CUDA_ERROR_NVLINK_UNCORRECTABLE,
            CUDA_ERROR_ILLEGAL_ADDRESS,
            CUDA_ERROR_LAUNCH_TIMEOUT,
            CUDA_ERROR_CONTEXT_IS_DESTROYED,
            CUDA_ERROR_ASSERT,
            CUDA_ERROR_HARDWARE_STACK_ERROR,
            CUDA_ERROR_ILLEGAL_INSTRUCTION,
            CUDA_ERROR_MISALIGNED_ADDRESS,
            CUDA_ERROR_INVALID_ADDRESS_SPACE,
            CUDA_ERROR_INVALID_PC,
            CUDA_ERROR_LAUNCH_FAILED,
        ];
        // CONTAINED, TENSOR_MEMORY_LEAK and MPS_CLIENT_TERMINATED, which cudarc may not name.
        fatal.into_iter().any(|result| self.is(result)) || [226, 721, 810].contains(&self.code)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name().unwrap_or(c"an unnamed error").to_string_lossy();
        write!(f, "{} gave {name} ({})", self.function, self.code)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        error!(Backend, "{fault}")
    }
}

/// A driver object. The driver lets any thread use one.
#[derive(Debug)]
pub struct DriverObject<T>(pub *mut T);

// SAFETY: the pointer is opaque, and the driver's functions are thread-safe.
unsafe impl<T> Send for DriverObject<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for DriverObject<T> {}

/// A GPU's primary context, retained until the process ends.
#[derive(Debug)]
pub struct Context {
    pub raw: DriverObject<sys::CUctx_st>,
    pub ordinal: u32,
    pub multiprocessors: u32,
    pub description: String,
}

impl Context {
    pub fn retain(ordinal: u32) -> Result<Self> {
        let present = library::get().is_some();
        ensure!(present, Unavailable, "CUDA needs an NVIDIA driver, and libcuda was not found");
        let unusable = |fault| error!(Unavailable, "CUDA cannot use GPU {ordinal}: {fault}");
        let (mut version, mut count) = (0, 0);
        // SAFETY: every driver has this function.
        unsafe { call!(cuDriverGetVersion(&mut version)) }.map_err(unusable)?;
        let cuda = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
        ensure!(version >= OLDEST_DRIVER, Unavailable, "the driver has {cuda}; 12.0 is needed");
        // SAFETY: the output is a local.
        unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) }
            .map_err(unusable)?;
        ensure!(ordinal < count as u32, Unavailable, "no CUDA GPU {ordinal}: {count} are visible");
        Self::of_visible(ordinal, &cuda).map_err(unusable)
    }

    fn of_visible(ordinal: u32, cuda: &str) -> Result<Self, Fault> {
        let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let (mut device, mut count, mut raw) = (0, 0, ptr::null_mut());
        // SAFETY: the outputs are locals.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(cuDeviceGetAttribute(&mut count, attribute, device))?;
            call!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        let description = format!("{}, driver for {cuda}", super::peers::name(ordinal)?);
        Ok(Self { raw: DriverObject(raw), ordinal, multiprocessors: count as u32, description })
    }

    /// Makes the context current until the guard is dropped. It also relaxes the thread's capture
    /// mode, or else a query here would spoil a graph that the engine is capturing elsewhere.
    pub fn enter(&self) -> Result<Entered, Fault> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxPushCurrent_v2(self.raw.0)) }?;
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let mut entered = Entered { mode, thread: PhantomData };
        // SAFETY: the mode is a local.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut entered.mode)) }?;
        Ok(entered)
    }

    /// As [`enter`](Self::enter), for the rest of the thread's life.
    pub fn bind(&self) -> Result<(), Fault> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is never released, and the mode is a local.
        unsafe {
            call!(cuCtxSetCurrent(self.raw.0))?;
            call!(cuThreadExchangeStreamCaptureMode(&mut mode))
        }
    }

    /// Runs a destructor's call in the context. Its failure can only be logged.
    pub fn release(&self, destroy: impl FnOnce() -> Result<(), Fault>) {
        if let Err(fault) = self.enter().and_then(|_entered| destroy()) {
            tracing::debug!(%fault, "a CUDA object was not released");
        }
    }
}

/// Gives the thread back its own context and capture mode when dropped.
#[must_use]
pub struct Entered {
    mode: CUstreamCaptureMode,
    thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes `enter`, on the same thread.
        unsafe {
            let _ = call!(cuThreadExchangeStreamCaptureMode(&mut self.mode));
            let _ = call!(cuCtxPopCurrent_v2(&mut ptr::null_mut()));
        }
    }
}

#[test]
fn a_newer_drivers_codes_are_told_apart() {
    let fault = |code| Fault::check("cuEventQuery", code).unwrap_err();
    assert!([700, 226, 721, 810].into_iter().all(|code| fault(code).ended_all_work()));
    assert!(!fault(9_999).ended_all_work());
    assert_eq!(fault(9_999).to_string(), "cuEventQuery gave an unnamed error (9999)");
}
