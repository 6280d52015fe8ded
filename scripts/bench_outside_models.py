"""Times a training step of other people's models, as written and wrapped in `with_precision`.

    python scripts/bench_outside_models.py gpt2 vit --precision bf16 true_fp16

The loop is plain optax: clipping and AdamW on fp32 weights. The wrapper is the only change, but for
the loss scale that fp16 needs. Each ratio is to the same model as written, in the same run.
"""

import argparse
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import optax
import outside_models

import fp16gemm
from fp16gemm.bench.loops import stepping
from fp16gemm.bench.timing import Program, add_speedup, compile_all, race
from fp16gemm.toolkit import align, profile

AS_WRITTEN = "as written"
# Each is a model, and the type that it is written in.
CASES = {name: (name, jnp.bfloat16) for name in outside_models.MODELS}
CASES["vit-fp32"] = "vit", jnp.float32


def _program(case: str, way: str, small: bool) -> Program:
    name, dtype = CASES[case]
    model = outside_models.MODELS[name](dtype, small)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, weight_decay=0.01))
    if way != AS_WRITTEN:
        dtype = fp16gemm.Mode(way).activation_dtype
        loss = fp16gemm.with_precision(model.loss, way, dtype=dtype)
    elif name in ("bert", "t5"):  # Or the peer would spend most of its time on its look-ups.
        loss = outside_models.with_fp32_look_ups(model).loss
    else:
        loss = model.loss
    if is_scaled := dtype == jnp.float16:
        optimizer = fp16gemm.with_loss_scale(optimizer)

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        params, opt_state = state

        def scaled(params: Any) -> jax.Array:
            value = loss(params, batch)
            return fp16gemm.scale_loss(value, opt_state) if is_scaled else value

        value, grads = jax.value_and_grad(scaled)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), value

    params = jax.device_put(outside_models.random_params(model.params))
    state = params, optimizer.init(params)
    batch = jax.device_put(model.batch)
    return stepping({"name": way}, jax.jit(step, donate_argnums=0), state, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    parser.add_argument("--precision", nargs="+", default=["bf16", "true_fp16"], metavar="MODE")
    parser.add_argument("--small", action="store_true", help="tiny copies, to try this on a CPU")
    parser.add_argument("--profile", action="store_true", help="also list each step's kernels")
    args = parser.parse_args()
    rows = [("model", "way", "ms", "spread", "speed-up", "GiB", "memory", "compile s")]
    for case in args.models or CASES:
        ways = AS_WRITTEN, *args.precision
        # One at a time, or each compile would wait for the others' turns in LLVM.
        contenders = [compile_all([_program(case, way, args.small)])[0] for way in ways]
        results = add_speedup(race(contenders, repeats=5, seconds=0.2), AS_WRITTEN)
        for own in results:
            figures = own["ms"], own["spread"], own["speedup"], own["peak_gib"]
            figures += own["peak_gib"] / results[0]["peak_gib"], own["compile_s"]
            formats = ".2f", ".1%", ".2f", ".2f", ".2f", ".0f"
            rows.append((case, own["name"], *map(format, figures, formats)))
        for contender in contenders if args.profile else ():
            with tempfile.TemporaryDirectory() as folder:
                print(case, contender.facts["name"], profile(contender.run, folder), sep="\n")
    print(jax.devices()[0].device_kind, align(rows, numeric=range(2, 8)), sep="\n")


if __name__ == "__main__":
    main()
