"""Describes this machine's GPUs to the planner."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ..catalog.architectures import ARCHITECTURES, BUILDABLE
from ..catalog.geometry import MAX_CLUSTER
from ..host.driver import cuda_version
from ..planner.gpus import Gpu
from ..planner.support import runs_on
from .launcher import installed_launcher
from .libraries import LibraryError

FIRST_ARCH_WITH_CLUSTERS = 90
_PROBE_THREADS = 128
_DRIVER_FILE = Path("/proc/driver/nvidia/version")
# By the ID of the context.
_partitions: dict[int, tuple[int, ...]] = {}


@cache
def describe(index: int) -> Gpu:
    gpu = identify(index)
    # The probe is a kernel of the launcher, which has no code for other GPUs.
    if gpu.arch >= FIRST_ARCH_WITH_CLUSTERS and any(runs_on(arch, gpu) for arch in BUILDABLE):
        return replace(gpu, resident_clusters=_resident_clusters(index))
    return gpu


def partition(index: int) -> tuple[int, ...]:
    """The resident clusters of the current stream's context, unless that is the primary one."""
    driver, stream = _driver(), torch.cuda.current_stream(index).cuda_stream
    # The null stream is of the current context, which may be none, or another device's.
    if stream:
        context = _call("cuStreamGetCtx", driver.CUstream(stream))
    elif not int(context := _call("cuCtxGetCurrent")) or int(_call("cuCtxGetDevice")) != index:
        return ()
    if int(context) == int(_primary_context(index)):
        return ()
    if (number := int(_call("cuCtxGetId", context))) not in _partitions:
        kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        # `resource.sm` points into `resource` without owning it, so that needs a variable.
        resource = _call("cuCtxGetDevResource", context, kind)
        sms = resource.sm.smCount
        has_clusters = describe(index).resident_clusters
        counts = _resident_clusters(index, context) if has_clusters else (sms,)
        _partitions[number] = tuple(min(n, sms // size) for size, n in enumerate(counts, 1))
    return _partitions[number]


def identify(index: int) -> Gpu:
    """Describes a GPU without making a context, since in exclusive mode it allows only one."""
    properties = torch.cuda.get_device_properties(index)
    arch = 10 * properties.major + properties.minor
    kilohertz = _attribute(index, "MEMORY_CLOCK_RATE")
    bus_bytes = _attribute(index, "GLOBAL_MEMORY_BUS_WIDTH") / 8
    return Gpu(
        name=properties.name,
        arch=arch,
        sms=properties.multi_processor_count,
        l2_bytes=properties.L2_cache_size,
        bandwidth=2 * 1000 * kilohertz * bus_bytes,  # Two transfers a cycle.
    )


def has_run(gpu: Gpu) -> bool:
    """Whether we have run our kernels on its architecture, and not only compiled them."""
    return gpu.arch in ARCHITECTURES and ARCHITECTURES[gpu.arch].has_run


def driver_versions() -> dict[str, str]:
    """The driver's release and the CUDA version that it supports, as far as they can be found."""
    versions = {}
    with suppress(OSError):
        if release := re.search(r"\d+(\.\d+)+", _DRIVER_FILE.read_text(errors="replace")):
            versions["release"] = release[0]
    if version := cuda_version():
        versions["cuda"] = ".".join(map(str, version))
    return versions


@cache
def _primary_context(index: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


def _resident_clusters(index: int, context: Any = None) -> tuple[int, ...]:
    """How many clusters of each size fit at once, in `context` or else the primary one."""
    try:
        launcher = installed_launcher()
    except LibraryError:
        # Nothing can be launched, but `torch-cutlass info` still describes the GPU.
        return ()
    driver = _driver()
    # With all the shared memory, one block fills an SM.
    smem_bytes = _attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    previous = _call("cuCtxGetCurrent")
    try:
        _call("cuCtxSetCurrent", _primary_context(index) if context is None else context)
        probe = driver.CUfunction(launcher.occupancy_probe(index))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", probe, limit, smem_bytes)
        # A partition may have no room for a large cluster.
        query, no_room = "cuOccupancyMaxActiveClusters", "CUDA_ERROR_INVALID_CLUSTER_SIZE"
        configs = (_one_cluster(size, smem_bytes) for size in range(1, MAX_CLUSTER + 1))
        return tuple(int(_call(query, probe, config, none_if=no_room) or 0) for config in configs)
    finally:
        # Not through `_call`: a second Ctrl-C could raise on entering a Python function.
        driver.cuCtxSetCurrent(previous)


def _one_cluster(size: int, smem_bytes: int) -> Any:
    driver = _driver()
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = size, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = _PROBE_THREADS, 1, 1
    config.sharedMemBytes = smem_bytes
    config.attrs, config.numAttrs = [cluster], 1
    return config


def _attribute(index: int, name: str) -> int:
    attribute = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call("cuDeviceGetAttribute", attribute, _call("cuDeviceGet", index)))


def _call(function: str, *arguments: object, none_if: str = "") -> Any:
    status, *answers = getattr(_driver(), function)(*arguments)
    if status.name == none_if:
        return None
    if int(status):
        raise RuntimeError(f"torch_cutlass cannot query the GPU: {function} gave {status.name}")
    return answers[0] if answers else None


def _driver() -> Any:
    """Imported late: only a machine with a GPU needs cuda-python."""
    try:
        return import_module("cuda.bindings.driver")
    except ImportError as error:
        raise RuntimeError("torch_cutlass needs `pip install cuda-bindings` on a GPU") from error
