"""Runs vLLM on the CPU, for the tests and the benchmark. Import it before vLLM or PyTorch."""

import os
import tempfile

# Without VLLM_HOST_IP, vLLM finds its own address by pointing a socket at a public one.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    UCX_NET_DEVICES="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
    MKL_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    TORCH_COMPILE_DISABLE="1",
    TORCHDYNAMO_DISABLE="1",
    VLLM_LOG_STATS_INTERVAL="1",
)
for name in ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"):
    os.environ.setdefault(name, os.path.join(tempfile.gettempdir(), f"kvferry-vllm-{os.getuid()}"))
