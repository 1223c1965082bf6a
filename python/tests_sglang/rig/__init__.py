"""Runs SGLang on the CPU. Import it before SGLang or PyTorch."""

import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import types

# Without SGLANG_HOST_IP, SGLang finds its own address by pointing a socket at a public one.
os.environ.update(
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    UCX_NET_DEVICES="lo",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    SGLANG_USE_CPU_ENGINE="1",
    # Needed to start more ranks than NUMA nodes. Only the compiled kernels would bind them.
    SGLANG_CPU_OMP_THREADS_BIND="|".join("0" * 8),
    SGLANG_MAMBA_CONV_DTYPE="float32",
    OMP_NUM_THREADS="1",
    MKL_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    TORCH_COMPILE_DISABLE="1",
    TORCHDYNAMO_DISABLE="1",
)
os.environ.pop("KVFERRY_SECRET", None)


class _Missing(type):
    """Anything of a package that is not installed. It can be named, but not used."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Missing(name, (), {})

    def __call__(cls, *arguments, **more):
        raise NotImplementedError(f"the rig has no {cls.__name__}")


class _MissingPackages:
    """Lets SGLang, and nothing else, import the packages that need a GPU's build of PyTorch."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in ("sgl_kernel", "torchvision"):
            return None
        importer = sys._getframe(1)
        while importer.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            importer = importer.f_back
        if importer.f_globals["__name__"].startswith("sglang."):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        stand_in = _Missing(module.__name__, (), {})
        module.__getattr__ = lambda name: getattr(stand_in, name)


def allow_sglang():
    """Call it before importing SGLang."""
    from transformers.utils import is_torchvision_available

    # Its answer is cached, and must not come from the stand-in.
    is_torchvision_available()
    sys.meta_path.insert(0, _MissingPackages())
    # SGLang would import some hundreds of models.
    root = importlib.util.find_spec("sglang").submodule_search_locations[0]
    models = {it.name for it in pkgutil.iter_modules([f"{root}/srt/models"])}
    used = {"qwen3", "olmo2", "deepseek_v2", "falcon_h1"}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(models - used)
