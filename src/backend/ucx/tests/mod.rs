//! The tests that need UCX run with `--ignored`, against the library that kvferry would load.

/// Makes a module of tests that run a function over shared memory and over TCP.
macro_rules! on_each_transport {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::backend::ucx::tests::rig::UcxTransport;

            #[test]
            #[ignore = "needs UCX"]
            fn shared_memory() {
                super::$test(UcxTransport::SharedMemory);
            }

            #[test]
            #[ignore = "needs UCX"]
            fn tcp() {
                super::$test(UcxTransport::Tcp);
            }
        }
    )*};
}

mod bad_input;
mod headers;
mod late_writes;
mod loading;
mod one_process;
mod rig;
mod two_processes;
