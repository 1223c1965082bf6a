//! Each back end and pairing of memories, with and without checksums.

use kvferry::{Backend, Geometry};

use crate::support::{Spec, Storage, Team, transfer};

#[derive(Clone, Copy)]
pub struct Route {
    pub backend: Backend,
    ctx: Storage,
    decode: Storage,
    checksums: bool,
    tcp_sockets: Option<u32>,
}

impl Route {
    /// A ctx team that leaves the choice of checksums to gen.
    pub fn ctx(self, model: &Geometry) -> Spec {
        let spec = Spec::new(model).over(self.backend).storage(self.ctx);
        spec.with(|it| (it.staging_bytes, it.tcp_sockets) = (64 << 20, self.tcp_sockets))
    }

    pub fn decode(self, model: &Geometry) -> Spec {
        self.ctx(model).storage(self.decode).with(|config| config.checksums = self.checksums)
    }

    /// One rank on each side.
    pub fn pair(self, model: &Geometry) -> (Team, Team) {
        (self.ctx(model).start(), self.decode(model).start())
    }

    /// Moves and checks a request, and returns how many bytes the route's back end moved.
    #[track_caller]
    pub fn transfer(self, ctx: &Team, decode: &Team, id: u64, tokens: u32) -> u64 {
        let shipments = transfer(ctx, decode, id, tokens).concat();
        assert!(shipments.iter().all(|it| it.backend == self.backend), "{shipments:?}");
        shipments.iter().map(|shipment| shipment.bytes).sum()
    }
}

/// Declares a test for each case of a list, on the `ROUTE` that is in scope.
macro_rules! tests {
    ($attributes:tt $($module:ident { $($case:ident)* })*) => {
        $($(tests!(@one $attributes $module $case);)*)*
    };
    (@one [$($attribute:meta)?] $module:ident $case:ident) => {
        #[test]
        $(#[$attribute])?
        fn $case() {
            crate::cases::$module::$case(ROUTE);
        }
    };
}

/// The cases in which the kind of memory matters most.
macro_rules! essential {
    ($attributes:tt) => {
        tests! { $attributes
            kinds { every_kind_at_once }
            pages { whole_blocks compressed_entries kernel_blocks_under_mamba_pages }
            shapes { odd_sizes_and_addresses larger_than_staging }
            streaming { gen_copies_before_the_stream_is_finished }
            growth { tables_grow_chunk_by_chunk }
            sharing { a_prefix_of_a_send several_receives_of_one_send }
            interruptions { no_byte_lands_after_a_cancel }
        }
    };
}

macro_rules! all {
    ($attributes:tt) => {
        essential!($attributes);
        tests! { $attributes
            kinds {
                windows_with_sinks mla_with_an_indexer quantised_with_scales mamba
                heads_that_vary_by_layer attention_dp helix prefix_reuse groups_that_share_blocks
            }
            pages {
                prefixes_of_a_stream_whose_tables_grow an_unfinished_whole_block_waits
                sides_that_page_differently_are_refused
            }
            shapes { uneven_and_non_dividing more_ranks_than_heads orders_and_block_sizes }
            streaming {
                layers_and_token_chunks a_late_asker_gets_the_whole_stream
                marks_wait_for_their_events_in_order a_burst_of_marks_moves_each_byte_once
            }
            growth { gen_copies_before_the_last_block_exists a_mark_without_its_blocks_is_a_gap }
            sharing { state_and_dropped_windows_have_no_prefix decode_appends_and_sends_on }
            lifecycle {
                nothing_is_offered_before_ctx_is_ready nothing_is_written_before_gen_is_ready
                aux_arrives_with_the_cache handles_are_waited_polled_and_awaited
                sends_share_blocks blocks_in_use_are_refused mismatches_are_named_on_both_sides
                tokens_that_ctx_lacks_are_a_gap
            }
            interruptions { no_byte_lands_after_a_timeout dropping_a_handle_cancels }
            sync {
                sync_completes_and_no_poll_reports_it sync_refuses_a_duplicate_id
                sync_leaves_nothing_after_a_timeout sync_leaves_nothing_after_an_error
                sync_leaves_nothing_after_a_panic
            }
        }
    };
}

/// Declares a module of tests for each route, with the cases to run without checksums and with.
macro_rules! routes {
    ($($attributes:tt $name:ident: $backend:ident $(* $sockets:literal)?, $ctx:ident to $decode:ident, $plain:ident, $checked:ident;)*) => {
        $(mod $name {
            use crate::route::{Backend, Route, Storage};

            const ROUTE: Route = Route {
                backend: Backend::$backend,
                ctx: Storage::$ctx,
                decode: Storage::$decode,
                checksums: false,
                tcp_sockets: [$(Some($sockets),)? None][0],
            };
            $plain!($attributes);

            mod checksums {
                const ROUTE: super::Route = super::Route { checksums: true, ..super::ROUTE };
                $checked!($attributes);
            }
        })*
    };
}

routes! {
    [] tcp: Tcp, Host to Host, all, all;
    [] shm: Shm, Host to Host, all, all;
    [] tcp_engine_memory: Tcp, Engine to Engine, all, essential;
    [] tcp_data_sockets: Tcp * 4, Host to Engine, essential, essential;
    [] shm_into_engine_memory: Shm, Host to Engine, all, essential;
    [] shm_from_engine_memory: Shm, Engine to Engine, all, essential;
    [ignore = "needs UCX"] ucx: Ucx, Host to Engine, all, all;
    [ignore = "needs a GPU"] gpu_cuda: Cuda, Cuda to Cuda, all, all;
    [ignore = "needs a GPU"] gpu_tcp: Tcp, Cuda to Cuda, all, essential;
    [ignore = "needs a GPU"] gpu_tcp_from_host: Tcp, Host to Cuda, essential, essential;
    [ignore = "needs a GPU"] gpu_tcp_to_host: Tcp, Cuda to Host, essential, essential;
    [ignore = "needs a GPU and UCX"] gpu_ucx: Ucx, Cuda to Cuda, all, essential;
    [ignore = "needs a GPU and UCX"] gpu_ucx_from_host: Ucx, Host to Cuda, essential, essential;
    [ignore = "needs a GPU and UCX"] gpu_ucx_to_host: Ucx, Cuda to Host, essential, essential;
}

/// UCX reads its choice of transports from the environment, so this takes a process of its own.
#[test]
#[ignore = "needs UCX"]
fn ucx_over_tcp() {
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.args(["--ignored", "route::ucx::", "ucx_uses_the_transport"]).env("UCX_TLS", "tcp");
    let output = again.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("route::ucx::mamba ... ok"), "{report}");
}

#[test]
#[ignore = "needs UCX"]
fn ucx_uses_the_transport_that_the_run_is_meant_for() {
    let spec = Spec::new(&crate::models::small()).over(Backend::Ucx);
    let (ctx, decode) = (spec.start(), spec.start());
    transfer(&ctx, &decode, 1, 30);
    let transport = decode[0].status().links.remove(0).transport;
    let over_tcp = std::env::var("UCX_TLS").is_ok_and(|transports| transports == "tcp");
    assert_eq!(!transport.contains("/memory"), over_tcp, "{transport}");
}
