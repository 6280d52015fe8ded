"""The devices and processes of a run: the mesh, putting arrays on it, and its memory."""

import argparse
import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from fp16gemm.toolkit import planned_bytes

from ..errors import InputError
from ..progress import package_log
from .settings import Settings

Tree = TypeVar("Tree")
Rows: TypeAlias = jax.Array | np.ndarray

_LESS_MEMORY = (
    "raise --accumulation (the batch stays the same), add --remat, "
    "or lower --batch-size or --seq-len"
)
_PASS_BYTES = 2**33
_BYTES_PER_PARAMETER = 16  # fp32 weight, gradient and Adam's two moments


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument(
        "--distributed", action="store_true", help="join the other tasks of a Slurm or MPI job"
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or name process 0's address,")
    group.add_argument("--num-processes", type=int, metavar="N", help="the number of processes")
    group.add_argument("--process-id", type=int, metavar="N", help="and this one's number")


def join_cluster(arguments: argparse.Namespace) -> None:
    """Connect to the other processes if asked to. Only process 0 goes on reporting progress."""
    manual = (arguments.coordinator, arguments.num_processes, arguments.process_id)
    if not arguments.distributed:
        if manual == (None, None, None):
            return
        if None in manual:
            raise InputError("--coordinator, --num-processes and --process-id go together")
    if not arguments.out:
        raise InputError("several processes need --out, a folder that all of them can read")
    # That service would swallow a SIGTERM, and nothing here asks it about one.
    jax.config.update("jax_enable_preemption_service", False)
    options: dict[str, Any] = {}
    if _is_only_task_on_its_node():  # JAX would take each task of a job to have one GPU
        if None not in manual:
            options = {"cluster_detection_method": "deactivate"}
        elif "JAX_LOCAL_DEVICE_IDS" not in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES"):
            gpus = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
            options = {"local_device_ids": list(range(gpus))}
    try:
        jax.distributed.initialize(*manual, **options)
    except ValueError as error:
        raise InputError(
            f"cannot join the other processes ({error}); outside Slurm or MPI, "
            "give --coordinator, --num-processes and --process-id"
        ) from None
    if jax.process_index():
        package_log.setLevel(logging.ERROR)


def _is_only_task_on_its_node() -> bool:
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    # Slurm writes "1(x4)" for one task on each of four nodes.
    return bool(re.fullmatch(r"1(\(x\d+\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")))


def from_all_processes(value: int) -> list[int]:
    """Every process's `value`. All of them wait here for each other."""
    if jax.process_count() == 1:
        return [value]
    return [int(x) for x in multihost_utils.process_allgather(np.array(value, np.uint32))]


def cache_compilations(root: Path) -> None:
    """Compiling a large step for a GPU takes longer than a short run."""
    if jax.default_backend() == "gpu" and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(root / "compiled"))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            # The dozens of tiny programs that make the starting state add up to seconds.
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class Devices:
    """Data parallelism: every device holds the whole state and a slice of each batch."""

    def __init__(self, settings: Settings) -> None:
        default = jax.config.jax_default_device  # None, a platform's name or a device
        devices = jax.devices(getattr(default, "platform", default))
        count = settings.devices or len(devices)
        if count > len(devices):
            raise InputError(f"--devices {count} is more than the {len(devices)} that JAX sees")
        if count < len(devices) and jax.process_count() > 1:
            raise InputError("--devices is for one process; hide GPUs with CUDA_VISIBLE_DEVICES")
        if settings.batch_size % (count * settings.accumulation):
            raise InputError(
                f"--batch-size {settings.batch_size} is not a multiple of {count} device(s) "
                f"times --accumulation {settings.accumulation}; change one, or use --devices"
            )
        self._mesh = Mesh(np.array(devices[:count]), ("data",))
        self._local = self._mesh.local_devices[0]
        self.count = count
        self.is_gpu = self._local.platform == "gpu"
        self.mesh = self._mesh if count > 1 else None

    def __str__(self) -> str:
        processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
        return f"{self.count} x {self._local.device_kind}{processes}"

    def split(self, rows: np.ndarray) -> Rows:
        """Give each device its share of `rows`. A lone one gets them faster from a step's call."""
        return rows if self.mesh is None else self._put(rows, PartitionSpec("data"))

    def replicate(self, tree: Tree) -> Tree:
        """Give each device a copy of `tree`."""
        return self._put(tree, PartitionSpec())

    def describe_replicated(self, shapes: Tree) -> Tree:
        """What `replicate` would return, to compile for before there are any arrays."""
        sharding = self._sharding(PartitionSpec())
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes
        )

    def _sharding(self, spec: PartitionSpec) -> jax.sharding.Sharding:
        if not self.mesh:
            return make_single_device_sharding(self._local)
        return NamedSharding(self.mesh, spec)

    def _put(self, tree: Any, spec: PartitionSpec) -> Any:
        if self.mesh is None:
            return jax.device_put(tree, self._local)
        sharding = self._sharding(spec)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            jax.device_get(tree),
        )

    def check_model_fits(self, parameters: int) -> None:
        needed, limit = parameters * _BYTES_PER_PARAMETER, self._memory()
        if limit and needed > limit:
            raise InputError(
                f"a model of {parameters:,} parameters needs {needed / 2**30:,.1f} GiB for weights "
                f"and optimizer, and a device has {limit / 2**30:,.1f}; choose a smaller --config"
            )

    def check_step_fits(self, step: jax.stages.Compiled) -> int | None:
        """Return the bytes that `step` needs on a device, if the compiler tells."""
        usage: Any = step.memory_analysis()
        if usage is None:
            return None
        needed, limit = planned_bytes(usage), self._memory()
        if limit and needed > limit:
            raise MemoryError(
                f"out of memory: a step needs {needed / 2**30:,.1f} GiB and a device has "
                f"{limit / 2**30:,.1f}; {_LESS_MEMORY}"
            )
        return needed

    def tokens_that_fit(self, bytes_per_token: int) -> int:
        """How many tokens' activations a pass should keep. A few GiB of them keep a GPU busy."""
        return min(_PASS_BYTES, (self._memory() or 3 * _PASS_BYTES) // 3) // bytes_per_token

    def _memory(self) -> int | None:
        if self._local.platform != "cpu":
            return (self._local.memory_stats() or {}).get("bytes_limit")
        # The kernel would kill the process without a word, so look before leaping.
        if hasattr(os, "sysconf"):
            return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return None


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "out of memory" not in str(error).lower():
            raise
        raise MemoryError(f"out of device memory: {_LESS_MEMORY}") from error
