//! The part of UCX's C interface that kvferry uses, as of UCX 1.13.
//!
//! UCX reads only the fields that a struct's mask names, so each struct stops at the last field
//! that we use. A test compares every offset, size and constant here with the real headers.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// `ucs_status_t`, a packed enum.
pub type UcsStatus = i8;
/// A pointer to one of UCX's opaque objects.
pub type Handle = *mut c_void;
/// Null for success, a small negative status, or a request.
pub type StatusPointer = *mut c_void;

pub type ErrorCallback = unsafe extern "C" fn(*mut c_void, Handle, UcsStatus);
pub type MessageCallback = unsafe extern "C" fn(
    *mut c_void,
    *const c_void,
    usize,
    *mut c_void,
    usize,
    *const MessageInfo,
) -> UcsStatus;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        /// C expressions, and what we take them to be.
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

constants! {
    UCS_OK: UcsStatus = 0;
    UCS_INPROGRESS: UcsStatus = 1;
    UCS_ERR_NO_MEMORY: UcsStatus = -4;
    UCS_ERR_UNREACHABLE: UcsStatus = -6;
    UCS_ERR_CANCELED: UcsStatus = -16;
    UCS_ERR_LAST: UcsStatus = -100;
    UCS_THREAD_MODE_SERIALIZED: c_uint = 1;
    UCS_MEMORY_TYPE_HOST: c_uint = 0;
    UCS_MEMORY_TYPE_CUDA: c_uint = 1;
    UCM_MMAP_HOOK_BISTRO: c_uint = 2;
    UCP_PARAM_FIELD_FEATURES: u64 = 1;
    UCP_PARAM_FIELD_MT_WORKERS_SHARED: u64 = 1 << 5;
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1;
    UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    UCP_FEATURE_AM: u64 = 1 << 6;
    UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2;
    UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
    UCP_WORKER_ATTR_FIELD_ADDRESS: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    UCP_ERR_HANDLING_MODE_PEER: c_uint = 1;
    UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;
    UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1;
    UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    UCP_AM_SEND_FLAG_RNDV: u32 = 1 << 2;
    UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;
    UCP_OP_ATTR_FIELD_DATATYPE: u32 = 1 << 3;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
    UCP_DATATYPE_IOV: u64 = 2;
}

macro_rules! structs {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
                /// Zeros, for the fields that follow in C.
                pub rest: Rest,
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: each field is an integer, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C structs' fields, with the offset and size that we take them to have.
        #[cfg(test)]
        pub const FIELDS: &[(&str, &str, usize, usize)] = &[$($(
            ($c_name, stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
        )*)*];
    };
}

/// Room for the fields that we leave out, in case UCX copies a whole struct.
pub type Rest = [u64; 24];

structs! {
    MemoryOptions = "ucm_global_config_t" {
        log_level: c_uint,
        enable_events: c_int,
        mmap_hook_mode: c_uint,
    }
    ContextParams = "ucp_params_t" {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: *mut c_void,
        request_cleanup: *mut c_void,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
    }
    MemoryParams = "ucp_mem_map_params_t" {
        field_mask: u64,
        address: *mut c_void,
        length: usize,
        flags: c_uint,
        prot: c_uint,
        memory_type: c_uint,
    }
    ContextInfo = "ucp_context_attr_t" {
        field_mask: u64,
        request_size: usize,
        thread_mode: c_uint,
        memory_types: u64,
    }
    WorkerParams = "ucp_worker_params_t" {
        field_mask: u64,
        thread_mode: c_uint,
    }
    WorkerInfo = "ucp_worker_attr_t" {
        field_mask: u64,
        thread_mode: c_uint,
        address_flags: u32,
        address: *mut u8,
        address_length: usize,
    }
    EndpointParams = "ucp_ep_params_t" {
        field_mask: u64,
        address: *const u8,
        err_mode: c_uint,
        err_handler: ErrorHandler,
    }
    HandlerParams = "ucp_am_handler_param_t" {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<MessageCallback>,
        arg: *mut c_void,
    }
    RequestParams = "ucp_request_param_t" {
        op_attr_mask: u32,
        flags: u32,
        request: *mut c_void,
        cb: *mut c_void,
        datatype: u64,
        user_data: *mut c_void,
        reply_buffer: *mut c_void,
        memory_type: c_uint,
        recv_info: *mut c_void,
        memh: Handle,
    }
}

/// `ucp_err_handler_t`.
#[repr(C)]
pub struct ErrorHandler {
    pub cb: Option<ErrorCallback>,
    pub arg: *mut c_void,
}

/// The start of `ucp_am_recv_param_t`.
#[repr(C)]
pub struct MessageInfo {
    pub recv_attr: u64,
}

/// `ucp_dt_iov_t`.
#[repr(C)]
pub struct Run {
    pub buffer: *mut c_void,
    pub length: usize,
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// # Safety
            /// The library must be libucp, and stay loaded for good.
            pub unsafe fn find(
                library: &libloading::os::unix::Library,
            ) -> Result<Self, libloading::Error> {
                // SAFETY: libucp gives these names these types.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    fn ucs_status_string(UcsStatus) -> *const c_char;
    fn ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    fn ucp_config_read(*const c_char, *const c_char, *mut Handle) -> UcsStatus;
    fn ucp_config_modify(Handle, *const c_char, *const c_char) -> UcsStatus;
    fn ucp_config_release(Handle);
    fn ucp_init_version(c_uint, c_uint, *const ContextParams, Handle, *mut Handle) -> UcsStatus;
    fn ucp_context_query(Handle, *mut ContextInfo) -> UcsStatus;
    fn ucp_context_print_info(Handle, *mut libc::FILE);
    fn ucp_cleanup(Handle);
    fn ucp_mem_map(Handle, *const MemoryParams, *mut Handle) -> UcsStatus;
    fn ucp_mem_unmap(Handle, Handle) -> UcsStatus;
    fn ucp_rkey_pack(Handle, Handle, *mut *mut c_void, *mut usize) -> UcsStatus;
    fn ucp_rkey_buffer_release(*mut c_void);
    fn ucp_worker_create(Handle, *const WorkerParams, *mut Handle) -> UcsStatus;
    fn ucp_worker_query(Handle, *mut WorkerInfo) -> UcsStatus;
    fn ucp_worker_release_address(Handle, *mut u8);
    fn ucp_worker_set_am_recv_handler(Handle, *const HandlerParams) -> UcsStatus;
    fn ucp_worker_get_efd(Handle, *mut c_int) -> UcsStatus;
    fn ucp_worker_progress(Handle) -> c_uint;
    fn ucp_worker_arm(Handle) -> UcsStatus;
    fn ucp_worker_destroy(Handle);
    fn ucp_ep_create(Handle, *const EndpointParams, *mut Handle) -> UcsStatus;
    fn ucp_ep_print_info(Handle, *mut libc::FILE);
    fn ucp_ep_close_nbx(Handle, *const RequestParams) -> StatusPointer;
    fn ucp_am_send_nbx(
        Handle, c_uint, *const c_void, usize, *const c_void, usize, *const RequestParams
    ) -> StatusPointer;
    fn ucp_am_recv_data_nbx(
        Handle, Handle, *mut c_void, usize, *const RequestParams
    ) -> StatusPointer;
    fn ucp_am_data_release(Handle, Handle);
    fn ucp_request_check_status(Handle) -> UcsStatus;
    fn ucp_request_free(Handle);
}
