"""The attention kernels and their launchers, against attention written without them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp16gemm import Mode
from fp16gemm.kernels.specs import AttentionSpec, Masks
from fp16gemm.numerics import dropout
from tests.support import oracle
from tests.support.oracle import TOLERANCE, assert_close, normal

KEY = 3  # The seed of dropout's.


@dataclasses.dataclass
class Case:
    mode: Mode
    queries: int
    keys: int
    batch: int = 1
    heads: int = 1
    key_heads: int = 1
    dim: int = 32
    packed: bool = False
    window: tuple = (None, None)
    documents: tuple = ()  # For each row of the batch, where its later documents start.
    mask: np.ndarray | None = None
    dropout_rate: float = 0.0
    value_dim: int | None = None
    bias: np.ndarray | None = None
    row_bias: np.ndarray | None = None
    soft_cap: float | None = None

    def ids(self):
        if not self.documents:
            return None
        return np.int32([np.digitize(np.arange(self.keys), row) for row in self.documents])

    def allowed(self):
        allowed = np.ones((self.batch, self.heads, self.queries, self.keys), bool)
        ahead = np.arange(self.keys) - np.arange(self.queries)[:, None]
        left, right = (np.inf if side is None else side for side in self.window)
        allowed &= (ahead >= -left) & (ahead <= right)
        if (ids := self.ids()) is not None:
            allowed &= ids[:, None, :, None] == ids[:, None, None, :]
        return allowed if self.mask is None else allowed & self.mask

    def operands(self):
        """The query, key, value and cotangent."""
        sides = (self.queries, self.heads), *[(self.keys, self.key_heads)] * 2
        dims = self.dim, self.dim, *[self.value_dim or self.dim] * 2
        shapes = [(self.batch, *sides[i % 3], dim) for i, dim in enumerate(dims)]
        return [normal(i, *shape, dtype=self.mode.dtype) for i, shape in enumerate(shapes)]

    def layout(self, *qkv):
        if not self.packed:
            return qkv
        return (jnp.concatenate([x.reshape(*x.shape[:2], -1) for x in qkv], axis=-1),)

    def kernels(self, query, key, value, cotangent):
        from fp16gemm.kernels.mosaic.attention import attention

        allowed, modes = self.allowed(), (self.mode, self.mode)
        spec = AttentionSpec(
            *modes,
            self.heads,
            self.key_heads,
            scale=self.dim**-0.5,
            window=self.window,
            dropout_rate=self.dropout_rate,
            rows_may_be_empty=not allowed.any(axis=-1).all(),
            soft_cap=self.soft_cap,
            bias_is_learned=self.bias is not None,
        )
        seeds = dropout.draw(jax.random.key(KEY), self.dropout_rate, allowed.shape)
        masks = Masks(self.mask, self.ids(), self.ids(), seeds, self.bias, self.row_bias)
        masks = jax.tree.map(jnp.asarray, masks)
        inputs = self.layout(query, key, value)
        out, statistics = attention.forward(spec, inputs, masks)
        return out, attention.backward(spec, inputs, masks, out, statistics, cotangent)

    def reference(self, *operands):
        allowed = self.allowed()
        dropped = oracle.dropout_factors(jax.random.key(KEY), self.dropout_rate, allowed.shape)

        def attend(qkv, bias):
            bias = 0.0 if bias is None else bias
            bias += 0.0 if self.row_bias is None else self.row_bias[..., None]
            return oracle.attention(*qkv, allowed, bias, dropped, self.soft_cap)

        @jax.jit
        def both(*operands):
            *qkv, cotangent = (x.astype(jnp.float32) for x in operands)
            out, pull = jax.vjp(attend, qkv, jax.tree.map(jnp.float32, self.bias))
            grads, bias_grad = pull(cotangent)
            return out, (self.layout(*grads), bias_grad)

        with jax.default_device(jax.devices("cpu")[0]):
            return both(*operands)


def blocks_with_an_empty_row(keys=170):
    """Each head sees a different corner, so most tiles are skipped, and one query sees nothing."""
    mask = np.zeros((1, 2, 150, keys), bool)
    mask[0, 0, :, :40] = mask[0, 1, :, 130:] = True
    mask[0, 1, 70] = False
    return mask


def spans_that_go_back():
    """The last queries see the first keys, the first see the last, and none sees those between."""
    mask = np.zeros((1, 1, 200, 384), bool)
    mask[..., :70, 300:] = mask[..., 70:, :100] = True
    return mask


def swallowing(queries):
    """A bias for whole rows. Beside it, every third row's scores round to nothing."""
    return np.resize(np.float32([0, -1e4, -1e12]), (1, 1, queries))


FP16, ACC32, BF16 = Mode.TRUE_FP16, Mode.FP16_ACC32, Mode.BF16
GROUPED = {"heads": 4, "key_heads": 2}
DOCUMENTS = Case(
    FP16, 256, 256, 2, dim=64, packed=True, documents=([128, 200], [70]), dropout_rate=0.25
)
CASES = {
    "short, packed, grouped": Case(
        FP16, 100, 100, 2, **GROUPED, packed=True, documents=([30], [70]), dropout_rate=0.25
    ),
    "short, window, empty rows": Case(BF16, 60, 20, dim=128, window=(5, 2)),
    "one pass, documents": DOCUMENTS,
    "documents": DOCUMENTS,
    "causal, packed, grouped": Case(BF16, 130, 130, **GROUPED, packed=True, window=(None, 0)),
    "one pass, causal, grouped": Case(BF16, 250, 250, **GROUPED, window=(None, 0)),
    "one pass, mask": Case(FP16, 200, 384, heads=2, key_heads=2, mask=spans_that_go_back()),
    "one pass, empty row": Case(
        BF16, 150, 250, heads=2, key_heads=2, mask=blocks_with_an_empty_row(250), dropout_rate=0.25
    ),
    "one pass, fewer queries": Case(ACC32, 70, 380, heads=3, key_heads=3, window=(1, 65)),
    # Each side reaches exactly one token into another tile, and first tiles hide whole rows.
    "window": Case(FP16, 384, 384, window=(65, 1)),
    "window, fewer queries": Case(ACC32, 70, 300, heads=2, window=(1, 65)),
    "window, more queries": Case(ACC32, 200, 70, window=(10, None)),
    "mask": Case(ACC32, 150, 170, heads=2, key_heads=2, mask=blocks_with_an_empty_row()),
    "short, cap, row bias": Case(
        ACC32, 99, 99, mask=np.tri(99, dtype=bool)[None, None], row_bias=swallowing(99), soft_cap=2
    ),
    "one pass, bias": Case(
        *(FP16, 131, 250, 2),
        dim=64,
        bias=normal(7, 1, 1, 131, 250, dtype=np.float16),
        mask=np.arange(250) < np.reshape([100, 250], (2, 1, 1, 1)),
        row_bias=swallowing(131),
    ),
    "bias, cap, empty row": Case(
        *(ACC32, 150, 170, 1, 2, 2),
        bias=normal(7, 1, 2, 150, 170),
        mask=blocks_with_an_empty_row(),
        soft_cap=2,
        dropout_rate=0.25,
    ),
    "one pass, bias, few keys": Case(BF16, 70, 99, bias=normal(7, 1, 1, 70, 99, dtype=BF16.dtype)),
    "bias of keys": Case(BF16, 70, 70, 2, bias=normal(7, 2, 1, 1, 70), window=(None, 0)),
    "wide heads": Case(BF16, 70, 131, dim=184, value_dim=136, window=(None, 0)),
}


def check(run, case):
    operands = case.operands()
    results, expected = run(case.kernels, *operands), case.reference(*operands)
    assert_close(results, expected, 1.5 * TOLERANCE[case.mode])
    # A norm would hide one lost key among hundreds of rows.
    for got, want in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        error = np.abs(np.float32(got) - want).max()
        assert error < 5 * TOLERANCE[case.mode] * np.abs(want).max()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.sampled(1)
def test_values_and_gradients(run, case, request, monkeypatch):
    from fp16gemm.kernels.mosaic.attention import one_pass

    # So few heads would never get the kernel that takes them whole.
    least_load = 0 if "one pass" in request.node.name else 2
    monkeypatch.setattr(one_pass, "_LEAST_LOAD", least_load)
    check(run, case)


def launched(monkeypatch, case):
    """The names of the kernels that a case runs."""
    from fp16gemm.kernels.mosaic import common

    names = []

    def launch(body, name, inputs, out_type, **_):
        names.append(name)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), out_type)

    with monkeypatch.context() as patch:
        patch.setattr(common, "launch", launch)
        jax.eval_shape(lambda *operands: case.kernels(*operands), *case.operands())
    return names


STORED = {
    "causal, packed, grouped": Case(
        BF16, 300, 300, **GROUPED, dim=128, packed=True, window=(None, 0)
    ),
    "documents": dataclasses.replace(DOCUMENTS, dim=96, heads=2, key_heads=2),
    "mask": Case(ACC32, 200, 384, heads=3, key_heads=3, dim=128, mask=spans_that_go_back()),
    "window": Case(FP16, 380, 300, dim=256, window=(65, 1)),
    "weights too, window": Case(BF16, 150, 330, heads=3, dim=256, window=(1, 65)),
    "weights too, cap, empty row": Case(
        *(ACC32, 150, 170, 1, 2, 2),
        dim=160,
        mask=blocks_with_an_empty_row(),
        soft_cap=2,
        dropout_rate=0.25,
    ),
}


@pytest.fixture
def always_stored(monkeypatch):
    """The buffer holds two heads here, so three leave the last turn half empty."""
    from fp16gemm.kernels.mosaic.attention import layout, stored

    monkeypatch.setattr(layout, "LONG", 0)
    monkeypatch.setattr(stored, "fits", lambda problem, masks: True)
    monkeypatch.setattr(stored._Plan, "room", 2)


@pytest.mark.parametrize("case", STORED.values(), ids=STORED)
@pytest.mark.sampled(0)
def test_the_backward_pass_that_stores_the_scores_gradient(run, always_stored, case):
    check(run, case)


@pytest.mark.parametrize("mode, total", [(FP16, 2048), (ACC32, 2056)], ids=str)
@pytest.mark.sampled(0)
def test_the_stored_gradient_is_summed_in_one_accumulator(run, always_stored, mode, total):
    """Each score's gradient is 1 or -1, so a query's sums 2048 and 255 terms of 1 / 32."""
    case, signs = Case(mode, 64, 256, dim=256), np.resize([1, -1], 256)
    query, key, value, cotangent = map(np.zeros_like, case.operands())
    key[0, :, 0, 1] = signs * np.array([2048] + [1 / 32] * 255)
    value[0, :, 0, 0], cotangent[..., 0] = 256 * signs, 1
    _, ((query_grad, _, _), _) = run(case.kernels, query, key, value, cotangent)
    np.testing.assert_array_equal(query_grad[..., 1], total * case.dim**-0.5)


LONG_PASSES = {
    "packed, grouped": Case(BF16, 300, 300, heads=2, dim=64, packed=True),
    "causal, fewer queries": Case(FP16, 270, 700, dim=64, window=(None, 0)),
    "window, empty rows": Case(ACC32, 600, 200, window=(130, 70)),
}


@pytest.mark.parametrize("case", LONG_PASSES.values(), ids=LONG_PASSES)
@pytest.mark.sampled(0)
def test_the_backward_passes_of_long_rows(run, case, monkeypatch):
    from fp16gemm.kernels.mosaic.attention import layout, long_passes, one_pass, scores

    for module in layout, long_passes, scores:
        monkeypatch.setattr(module, "LONG", 0)
    monkeypatch.setattr(long_passes, "_LEAST_LOAD", 0)
    monkeypatch.setattr(one_pass, "_LEAST_LOAD", 2)
    assert "attention_grad_of_keys" in launched(monkeypatch, case)
    check(run, case)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "case, kernel",
    [
        (Case(FP16, 1100, 1100, 1, 32, 8, 128, window=(None, 0)), "attention_grad_stored"),
        (Case(BF16, 1100, 1100, 1, 32, 8, 256, window=(None, 0)), "attention_grad_stored"),
        (Case(BF16, 1020, 1020, 1, 33, 11, 64), "attention_grad_of_keys"),
        (Case(BF16, 1020, 1020, 1, 96, 8, 64, window=(None, 0)), "attention_grad_one_pass"),
    ],
)
def test_long_rows_get_the_same_bits_every_time(case, kernel):
    kernels, operands, mode = jax.jit(case.kernels), case.operands(), case.mode
    assert kernel in kernels.lower(*operands).as_text()
    first, second = (jax.device_get(kernels(*operands)) for _ in range(2))
    assert_close(first, case.reference(*operands), 1.5 * TOLERANCE[mode])
    assert_close(second, first, 0)


@pytest.mark.hopper
@pytest.mark.parametrize("length", [320, 384], ids=["two passes", "one pass"])
def test_more_tokens_than_a_cards_warpgroups_take_at_once(length):
    """The interpreted card is so small that the cases above take several turns there."""
    options = {"window": (None, 0), "dropout_rate": 0.25, "documents": ([9], [200], [70], [300])}
    case = Case(FP16, length, length, 4, heads=48, key_heads=48, **options)
    operands = case.operands()
    results = jax.device_get(jax.jit(case.kernels)(*operands))
    assert_close(results, case.reference(*operands), 1.5 * TOLERANCE[FP16])


@pytest.mark.parametrize(
    "case",
    [
        Case(FP16, 250, 200, dim=64),
        Case(BF16, 250, 200, dim=128),
        Case(FP16, 380, 300, dim=128, window=(130, 70)),
        Case(ACC32, 200, 384, dim=128, mask=spans_that_go_back()),
        Case(BF16, 380, 380, dim=128, mask=np.tri(380, k=-1, dtype=bool)[None, None]),
    ],
    ids=["plain 64", "plain 128", "window", "mask", "mask, three warpgroups"],
)
@pytest.mark.sampled(0)
def test_the_large_blocks_of_long_rows(run, case, monkeypatch):
    from fp16gemm.kernels.mosaic import common
    from fp16gemm.kernels.mosaic.attention import forward_pass, layout

    for module in forward_pass, layout:
        monkeypatch.setattr(module, "LONG", 0)
    monkeypatch.setattr(common, "cores", lambda: 1)
    operands = (case := dataclasses.replace(case, batch=2)).operands()
    assert_close(
        run(case.kernels, *operands), case.reference(*operands), 1.5 * TOLERANCE[case.mode]
    )


@pytest.mark.parametrize("hidden_by", [{"window": (0, 0)}, {"documents": ([128],)}], ids=str)
@pytest.mark.sampled(1)
def test_hidden_tiles_are_never_read(run, hidden_by):
    """A weight of zero would not stop a NaN, so the first half stays finite only by skipping."""
    case = Case(FP16, 256, 256, **hidden_by)
    operands = case.operands()
    for x in operands:
        x[:, 128:] = np.nan
    for result in jax.tree.leaves(run(case.kernels, *operands)):
        assert np.isfinite(result[:, :128]).all()
