//! UCX contexts, which hold the transports, the devices and a cache of registered memory.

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

/// What a rank's links share.
pub struct UcxOptions {
    pub ucp: &'static Ucp,
    /// As this release spells them.
    settings: Vec<Setting>,
    pub takes_device_memory: bool,
    /// An epoll set of every port's wake-up descriptor.
    pub wakeups: OwnedFd,
}

impl UcxOptions {
    /// Starts UCX twice: once to learn which transports it finds, then to try their settings.
    pub fn new(settings: &[Setting]) -> Result<Self> {
        let ucp = Ucp::get()?;
        let spelled = |found: &str| -> Vec<Setting> {
            let is_present = |transport: &str| found.contains(&format!(" {transport}/"));
            let spell = |&(key, value)| Some((spelling(key, ucp.version, is_present)?, value));
            settings.iter().filter_map(spell).collect()
        };
        let found = Context::start(ucp, &spelled(""))?.report()?;
        let settings = spelled(&found);
        let takes_device_memory = Context::start(ucp, &settings)?.takes_device_memory()?;
        let wakeups = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|why| error!(Backend, "no descriptor for UCX's wake-ups: {why}"))?;
        Ok(Self { ucp, settings, takes_device_memory, wakeups })
    }

    pub fn context(&self) -> Result<Context> {
        Context::start(self.ucp, &self.settings)
    }
}

pub struct Context {
    ucp: &'static Ucp,
    pub handle: Handle,
}

impl Context {
    fn start(ucp: &'static Ucp, settings: &[Setting]) -> Result<Self> {
        let config = Config::read(ucp)?;
        settings.iter().try_for_each(|(key, value)| config.set(key, value))?;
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
        Ok(Self { ucp, handle })
    }

    fn report(&self) -> Result<String> {
        // SAFETY: the context is live.
        printed(|to| unsafe { (self.ucp.ucp_context_print_info)(self.handle, to) })
    }

    fn takes_device_memory(&self) -> Result<bool> {
        let mut info =
            ContextInfo { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: the context is live.
        let status = unsafe { (self.ucp.ucp_context_query)(self.handle, &mut info) };
        self.ucp.check(Unavailable, "list its memory types", status)?;
        Ok(info.memory_types & (1 << UCS_MEMORY_TYPE_CUDA) != 0)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: a port destroys its worker before it drops its context.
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
