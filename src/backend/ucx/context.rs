//! A UCX context: the transports and devices that a rank's links share.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::ptr::{null, null_mut};

use rustix::event::epoll;

use super::library::{OLDEST, Ucp, printed};
use super::settings::{Setting, spelling};
use super::sys::*;
use crate::Cause::Unavailable;
use crate::Result;
use crate::error::error;

pub struct Context {
    pub ucp: &'static Ucp,
    pub handle: Handle,
    pub takes_device_memory: bool,
    /// An epoll set of every port's wake-up descriptor.
    pub wakeups: OwnedFd,
}

impl Context {
    /// Starts UCX twice: once to learn which transports it finds, then with their settings.
    pub fn open(settings: &[Setting]) -> Result<Self> {
        let trial = Self::start(settings, |_| false)?;
        // SAFETY: the context is live.
        let found = printed(|to| unsafe { (trial.ucp.ucp_context_print_info)(trial.handle, to) })?;
        drop(trial);
        Self::start(settings, |transport| found.contains(&format!(" {transport}/")))
    }

    fn start(settings: &[Setting], is_present: impl Fn(&str) -> bool) -> Result<Self> {
        let ucp = Ucp::get()?;
        let wakeups = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|why| error!(Backend, "no descriptor for UCX's wake-ups: {why}"))?;
        let config = Config::read(ucp)?;
        for (key, value) in settings {
            if let Some(key) = spelling(key, ucp.version, &is_present) {
                config.set(key, value)?;
            }
        }

        let params = ContextParams {
            field_mask: UCP_PARAM_FIELD_FEATURES,
            features: UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
            ..Default::default()
        };
        let (mut handle, (major, minor)) = (null_mut(), OLDEST);
        // SAFETY: the parameters and the configuration are live.
        let status =
            unsafe { (ucp.ucp_init_version)(major, minor, &params, config.handle, &mut handle) };
        ucp.check(Unavailable, "start with its UCX_* settings", status)?;
        let mut context = Self { ucp, handle, takes_device_memory: false, wakeups };

        let mut info =
            ContextInfo { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: the context is live.
        let status = unsafe { (ucp.ucp_context_query)(handle, &mut info) };
        ucp.check(Unavailable, "list its memory types", status)?;
        context.takes_device_memory = info.memory_types & (1 << UCS_MEMORY_TYPE_CUDA) != 0;
        Ok(context)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every port holds the context, so no worker is left.
        unsafe { (self.ucp.ucp_cleanup)(self.handle) };
    }
}

/// UCX's own defaults, with the user's environment and `ucx.conf` applied.
struct Config {
    ucp: &'static Ucp,
    handle: Handle,
}

impl Config {
    fn read(ucp: &'static Ucp) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: null asks for the usual prefix and no extra file.
        let status = unsafe { (ucp.ucp_config_read)(null(), null(), &mut handle) };
        ucp.check(Unavailable, "read its UCX_* settings", status)?;
        Ok(Self { ucp, handle })
    }

    fn set(&self, key: &str, value: &str) -> Result<()> {
        let [c_key, c_value] = [key, value].map(|text| CString::new(text).expect("has no NUL"));
        // SAFETY: the configuration is live, and UCX copies the strings.
        let status =
            unsafe { (self.ucp.ucp_config_modify)(self.handle, c_key.as_ptr(), c_value.as_ptr()) };
        self.ucp.check(Unavailable, &format!("set {key}={value}"), status)
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: it is live, and a context keeps no pointer into it.
        unsafe { (self.ucp.ucp_config_release)(self.handle) };
    }
}
