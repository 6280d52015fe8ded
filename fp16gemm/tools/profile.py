"""Where a step's time goes, by kind of kernel, and how much memory it takes."""

import collections
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

_KINDS = {
    r"nvjet|cutlass|xmma|gemv|cublas|splitK": "cuBLAS GEMM",
    r"cudnn": "cuDNN",
    r"(?i)memcpy|memset": "copy",
}


def _kind(name: str) -> str:
    for pattern, kind in _KINDS.items():
        if re.search(pattern, name):
            return kind
    return re.sub(r"([._]+(\d+|clone))+$", "", name)[:60]


def kernel_events(directory: str | os.PathLike[str]) -> Iterator[Any]:
    """The kernels of the newest trace: the first GPU's, or else XLA's operations on the CPU."""
    newest = max(Path(directory).rglob("*.xplane.pb"), key=os.path.getmtime)
    planes = list(jax.profiler.ProfileData.from_file(str(newest)).planes)
    gpus = [plane for plane in planes if plane.name.startswith("/device:GPU")]
    for plane in gpus[:1] or planes:
        for line in plane.lines:
            if gpus:
                yield from line.events if line.name.startswith("Stream") else ()
                continue
            for event in line.events:
                # A loop's time is already counted in its body.
                is_loop = re.match(r"(while|call|cond)\b", event.name)
                if not is_loop and any(name == "hlo_op" for name, _ in event.stats):
                    yield event


def profile(run_step: Callable[[], Any], directory: str | os.PathLike[str], steps: int = 5) -> str:
    """Traces `steps` calls into `directory`, and returns a table of time per kind of kernel."""
    jax.block_until_ready(run_step())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(str(directory), create_perfetto_trace=True, profiler_options=options):
        jax.block_until_ready([run_step() for _ in range(steps)])

    durations: dict[str, list[float]] = collections.defaultdict(list)
    for event in kernel_events(directory):
        durations[_kind(event.name)].append(event.duration_ns / 1e6 / steps)
    total = sum(map(sum, durations.values()))
    lines = [f"{'ms/step':>9} {'share':>6} {'calls':>6}  kernel"]
    for kind, times in sorted(durations.items(), key=lambda item: -sum(item[1])):
        lines.append(
            f"{sum(times):9.3f} {sum(times) / total:6.1%} {len(times) / steps:6.0f}  {kind}"
        )
    lines.append(f"{total:9.3f} {'':13}  total")
    lines.append(
        f"Open perfetto_trace.json.gz under {directory} in Perfetto, or that folder in TensorBoard."
    )
    return "\n".join(lines)


def planned_bytes(usage: Any) -> int:
    """The peak on one device, from `Compiled.memory_analysis()`. A donated argument counts once."""
    needed: int = usage.argument_size_in_bytes + usage.temp_size_in_bytes
    needed += usage.output_size_in_bytes - usage.alias_size_in_bytes
    return needed
