//! A rank's UCX context: its transports, its devices and its registered memory.

use std::ffi::CString;
use std::ops::Range;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use super::RDMA_DEVICES;
use super::lanes::{is_verbs, needs_own_worker};
use super::library::{OLDEST, Ucp, printed};
use super::settings::{self, MODERN, Setting, spelling};
use super::sys::*;
use crate::Cause::{Busy, Unavailable};
use crate::Result;
use crate::backend::{lock, scarcity};
use crate::error::ensure;

/// What the queues of both sides' workers may pin, with up to eight adapters.
const WORKER_PINS: u64 = 256 << 20;

#[derive(Clone, Debug, Default)]
pub struct UcxOptions {
    /// UCX may listen on no other network device, unless the user names one.
    pub loopback_only: bool,
    /// The most staging memory that will be registered.
    pub staging_bytes: u64,
    /// In place of `UCX_TLS`.
    pub transports: Option<String>,
}

pub struct UcxResource {
    /// As `transport/device`.
    pub name: String,
    /// The number of its memory domain.
    domain: u32,
}

struct Registration {
    range: Range<u64>,
    handle: Handle,
    _owner: Box<dyn Send>,
}

pub struct UcpContext {
    pub ucp: &'static Ucp,
    pub handle: Handle,
    pub transports: Vec<UcxResource>,
    pub takes_device_memory: bool,
    registered: Mutex<Vec<Registration>>,
}

// SAFETY: the context is made for workers on several threads, so UCX locks it.
unsafe impl Send for UcpContext {}
// SAFETY: as for `Send`.
unsafe impl Sync for UcpContext {}

impl UcpContext {
    /// Starts UCX twice: once to learn which transports it finds, then with their settings.
    pub fn start(options: &UcxOptions) -> Result<Self> {
        let ucp = Ucp::get()?;
        let mut chosen = options.transports.clone().or_else(|| std::env::var("UCX_TLS").ok());
        let listens = options.loopback_only && settings::allows_tcp(chosen.as_deref());
        let is_set = |name: &str| std::env::var_os(name).is_some();
        let mut defaults = settings::defaults(ucp.version, listens, is_set);
        let start = |defaults: &[Setting], found: &[UcxResource], chosen: Option<&str>| {
            let is_present = |wanted: &str| found.iter().any(|it| it.kind() == wanted);
            let spell = |&(key, value)| Some((spelling(key, ucp.version, is_present)?, value));
            let spelled = defaults.iter().filter_map(spell).chain(chosen.map(|it| ("TLS", it)));
            Self::with(ucp, &spelled.collect::<Vec<_>>())
        };
        let mut found = std::mem::take(&mut start(&defaults, &[], chosen.as_deref())?.transports);
        if found.iter().any(|it| is_verbs(it.kind())) {
            check_verbs(ucp, options.staging_bytes)?;
            if found.iter().any(UcxResource::is_soft_roce) && !is_set("UCX_IB_ASYNC_EVENTS") {
                defaults.push(settings::FOR_SOFT_ROCE);
            }
            if found.iter().any(|it| needs_own_worker(it.kind())) {
                found.retain(|it| !needs_own_worker(it.kind()));
                chosen = Some(settings::for_shared_workers(chosen.as_deref()));
            }
        }
        start(&defaults, &found, chosen.as_deref())
    }

    fn with(ucp: &'static Ucp, settings: &[Setting]) -> Result<Self> {
        let config = UcpConfig::read(ucp)?;
        settings.iter().try_for_each(|(key, value)| config.set(key, value))?;
        let params = ContextParams {
            field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            features: UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
            mt_workers_shared: 1,
            ..Default::default()
        };
        let (mut handle, (major, minor)) = (null_mut(), OLDEST);
        // SAFETY: the parameters and the configuration are live.
        let status =
            unsafe { (ucp.ucp_init_version)(major, minor, &params, config.handle, &mut handle) };
        ucp.check(Unavailable, "start with its UCX_* settings", status)?;
        let (transports, registered) = Default::default();
        let mut context = Self { ucp, handle, transports, takes_device_memory: false, registered };
        let mut info =
            ContextInfo { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: the context is live.
        let (status, report) = unsafe {
            let status = (ucp.ucp_context_query)(handle, &mut info);
            (status, printed(|to| (ucp.ucp_context_print_info)(handle, to))?)
        };
        ucp.check(Unavailable, "list its memory types", status)?;
        context.takes_device_memory = info.memory_types & (1 << UCS_MEMORY_TYPE_CUDA) != 0;
        context.transports = report.lines().filter_map(UcxResource::parse).collect();
        Ok(context)
    }

    pub fn is_modern(&self) -> bool {
        self.ucp.version >= MODERN
    }

    pub fn has(&self, kind: &str) -> bool {
        self.transports.iter().any(|it| it.kind() == kind)
    }

    pub fn has_verbs(&self) -> bool {
        self.transports.iter().any(|it| is_verbs(it.kind()))
    }

    /// Registers memory until the context ends, unless that has been done. One thread at a time.
    ///
    /// # Safety
    /// The memory must stay allocated while a link may use it, as `owner` may see to.
    pub unsafe fn register(
        &self,
        address: u64,
        bytes: u64,
        on_device: bool,
        owner: Box<dyn Send>,
    ) -> Result<()> {
        if self.registration(address, bytes).is_some() {
            return Ok(());
        }
        let params = MemoryParams {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: address as _,
            length: bytes as usize,
            memory_type: if on_device { UCS_MEMORY_TYPE_CUDA } else { UCS_MEMORY_TYPE_HOST },
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the context is live, and the caller vouches for the memory.
        let status = unsafe { (self.ucp.ucp_mem_map)(self.handle, &params, &mut handle) };
        self.ucp.check(Busy, &format!("register {bytes} bytes (see `ulimit -l`)"), status)?;
        let range = address..address + bytes;
        lock(&self.registered).push(Registration { range, handle, _owner: owner });
        Ok(())
    }

    /// The handle of the registered memory that holds these bytes.
    pub fn registration(&self, address: u64, bytes: u64) -> Option<Handle> {
        let holds =
            |it: &&Registration| it.range.start <= address && address + bytes <= it.range.end;
        lock(&self.registered).iter().find(holds).map(|it| it.handle)
    }

    /// Whether an RDMA adapter took the registration that holds this address. UCX skips, without a
    /// word, the adapters that cannot reach a kind of memory.
    pub fn reaches_adapter(&self, address: u64) -> Result<bool> {
        let Some(registration) = self.registration(address, 1) else { return Ok(false) };
        let (ucp, mut key, mut bytes) = (self.ucp, null_mut(), 0);
        // SAFETY: the registration is live. A packed key starts with a bit for each of its domains.
        let domains = unsafe {
            let status = (ucp.ucp_rkey_pack)(self.handle, registration, &mut key, &mut bytes);
            ucp.check(Unavailable, "describe registered memory", status)?;
            let domains = if bytes >= 8 { key.cast::<u64>().read_unaligned() } else { 0 };
            (ucp.ucp_rkey_buffer_release)(key);
            domains
        };
        let took = |it: &UcxResource| domains.checked_shr(it.domain).is_some_and(|it| it & 1 == 1);
        Ok(self.transports.iter().any(|it| is_verbs(it.kind()) && took(it)))
    }
}

/// Refuses RDMA where it is known to end badly, before UCX opens any queue.
fn check_verbs(ucp: &Ucp, staging_bytes: u64) -> Result<()> {
    let (major, minor) = ucp.version;
    ensure!(
        ucp.version >= MODERN,
        Unavailable,
        "UCX {major}.{minor} is not used with RDMA devices, because UCX 1.13 aborts the process \
         when a peer or the fabric fails: install 1.16 or later, or set UCX_TLS=^ib"
    );
    let (limit, needed) = (scarcity::pinning_limit(), staging_bytes + WORKER_PINS);
    let limit = limit.unwrap_or(u64::MAX);
    ensure!(
        limit >= needed,
        Unavailable,
        "RDMA pins up to {} MiB, and `ulimit -l` allows {} KiB: raise it, or grant CAP_IPC_LOCK",
        needed >> 20,
        limit >> 10
    );
    Ok(())
}

impl UcxResource {
    /// Takes a line such as `# resource 1  :  md 1  dev 1  flags -- tcp/lo`.
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_once(" resource ")?.1.split_whitespace();
        let domain = words.by_ref().skip_while(|&word| word != "md").nth(1)?.parse().ok()?;
        Some(Self { name: words.last()?.into(), domain })
    }

    fn kind(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    /// Only its devices name a network interface as their parent. udev rewrites their description.
    fn is_soft_roce(&self) -> bool {
        let device = self.name.split(['/', ':']).nth(1).unwrap_or_default();
        Path::new(RDMA_DEVICES).join(device).join("parent").is_file()
    }
}

impl Drop for UcpContext {
    fn drop(&mut self) {
        // SAFETY: each worker holds the context, so none is left to use a registration.
        unsafe {
            for registration in lock(&self.registered).iter() {
                (self.ucp.ucp_mem_unmap)(self.handle, registration.handle);
            }
            (self.ucp.ucp_cleanup)(self.handle);
        }
    }
}

/// UCX's own defaults, with the user's environment and `ucx.conf` applied.
struct UcpConfig {
    ucp: &'static Ucp,
    handle: Handle,
}

impl UcpConfig {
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

impl Drop for UcpConfig {
    fn drop(&mut self) {
        // SAFETY: it is live, and a context keeps no pointer into it.
        unsafe { (self.ucp.ucp_config_release)(self.handle) };
    }
}
