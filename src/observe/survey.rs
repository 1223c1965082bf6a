//! What this host offers the back ends, and what it lacks.

use std::sync::Arc;
use std::task::Waker;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use crate::Config;
use crate::backend::cuda::Device;
use crate::backend::scarcity;
use crate::backend::ucx::{Ucx, UcxOptions};

/// Enough for UCX to serve a few hundred peers on one host.
const AMPLE_DESCRIPTORS: u64 = 4096;

/// This host as a rank with the default [`Config`] would find it, if it listened on the network.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Survey {
    /// Each RDMA port that the kernel lists, as `device:port`, and whether it is active.
    pub rdma_ports: Vec<(String, bool)>,
    /// Each `transport/device` that UCX may use.
    pub ucx_transports: Vec<String>,
    /// The visible GPUs' names.
    pub gpus: Vec<String>,
    /// For each GPU, the others whose memory it can map.
    pub peer_access: Vec<Vec<u32>>,
    /// Whether UCX can let an RDMA adapter reach GPU 0's memory.
    pub gpu_direct: bool,
    /// The bytes that this process may pin, if they are limited.
    pub memlock_limit: Option<u64>,
    /// The descriptors that it may open, if they are limited.
    pub descriptor_limit: Option<u64>,
    /// What is wrong, each with its remedy, in words.
    pub problems: Vec<String>,
}

impl Survey {
    /// Loads UCX and opens GPU 0, if they are there. It listens nowhere.
    pub fn take() -> Self {
        let mut survey = Self {
            rdma_ports: rdma_ports(),
            memlock_limit: scarcity::pinning_limit(),
            descriptor_limit: getrlimit(Resource::Nofile).current,
            ..Self::default()
        };
        if let Some(limit) = survey.descriptor_limit.filter(|&it| it < AMPLE_DESCRIPTORS) {
            survey.problems.push(format!(
                "with {limit} descriptors, UCX gives way to tcp as peers join: raise `ulimit -n` \
                 to {AMPLE_DESCRIPTORS} or more"
            ));
        }
        if !survey.rdma_ports.is_empty() && survey.rdma_ports.iter().all(|port| !port.1) {
            let remedy = "check its cable, its switch and the subnet manager";
            survey.problems.push(format!("no RDMA port is active: {remedy}"));
        }
        let device = Device::open(0).ok();
        if let Some(device) = &device {
            survey.add_gpus(device);
        }
        survey.add_ucx(device);
        survey
    }

    fn add_gpus(&mut self, device: &Device) {
        match device.visible_gpus() {
            Ok(gpus) => (self.gpus, self.peer_access) = gpus.into_iter().unzip(),
            Err(why) => self.problems.push(format!("{}: run `nvidia-smi`", why.detail())),
        }
        if self.peer_access.iter().any(|others| others.len() + 1 < self.gpus.len()) {
            self.problems.push(
                "some GPUs cannot map each other, so they stage through the host: see \
                 `nvidia-smi topo -p2p r`, and pair ctx and gen on GPUs that can"
                    .into(),
            );
        }
    }

    fn add_ucx(&mut self, device: Option<Arc<Device>>) {
        let staging_bytes = Config::default().staging_bytes;
        let options = UcxOptions { loopback_only: false, staging_bytes, transports: None };
        let ucx = match Ucx::open(&options, device, Waker::noop().clone()) {
            Ok(ucx) => ucx,
            Err(why) => return self.problems.push(why.detail().into()),
        };
        (self.ucx_transports, self.gpu_direct) = (ucx.transports(), ucx.has_gpu_direct());
        let has_gpu = !self.gpus.is_empty();
        let checks = [
            (
                self.rdma_ports.iter().any(|port| port.1) && !ucx.has_verbs(),
                "UCX uses no RDMA port: install one that has the InfiniBand module, as \
                 conda-forge's does, give this process /dev/infiniband, and check UCX_TLS and \
                 UCX_NET_DEVICES",
            ),
            (
                has_gpu && !ucx.takes_device_memory(),
                "UCX cannot move GPU memory, so it stages through the host: install a build \
                 with CUDA, and keep cuda_copy in UCX_TLS",
            ),
            (
                ucx.takes_device_memory() && ucx.has_verbs() && !self.gpu_direct,
                "without GPUDirect, RDMA stages through the host: load nvidia_peermem, or use \
                 NVIDIA's open kernel modules, which have dma-buf",
            ),
        ];
        self.problems.extend(checks.into_iter().filter(|it| it.0).map(|it| it.1.into()));
    }
}

fn rdma_ports() -> Vec<(String, bool)> {
    let entries = |path: std::path::PathBuf| path.read_dir().into_iter().flatten().flatten();
    let mut ports = Vec::new();
    for device in entries(crate::backend::ucx::RDMA_DEVICES.into()) {
        for port in entries(device.path().join("ports")) {
            let name = format!("{}:{}", device.file_name().display(), port.file_name().display());
            let state = std::fs::read_to_string(port.path().join("state"));
            ports.push((name, state.is_ok_and(|it| it.trim_end().ends_with("ACTIVE"))));
        }
    }
    ports.sort();
    ports
}
