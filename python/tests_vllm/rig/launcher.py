"""The process from which servers fork, so that vLLM is imported once."""

import gc
import importlib
import os

import uvloop
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.entry import run_server
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from . import kernels, models  # noqa: F401

for module in (
    "vllm.model_executor.models.llama",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
):
    importlib.import_module(module)

_parser = make_arg_parser(FlexibleArgumentParser())
_configure = CpuPlatform.check_and_update_config


def _configure_as_on_a_gpu(config):
    """The CPU platform would spawn its workers, and turn asynchronous scheduling off."""
    overlapped = config.scheduler_config.async_scheduling
    _configure(config)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    config.scheduler_config.async_scheduling = overlapped


CpuPlatform.check_and_update_config = staticmethod(_configure_as_on_a_gpu)
gc.freeze()


def serve(arguments):
    uvloop.run(run_server(_parser.parse_args(arguments)))
