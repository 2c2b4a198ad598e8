import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from legalizing import count, leaves, mends, one

from npuopt.passes.decompose import norms, reductions
from npuopt.passes.decompose.definitions import expand_definition
from npuopt.passes.decompose.einsum import expand_einsum
from npuopt.testing import add_batchnorm, builders, op_types, shapes
from npuopt.verify.runtime import newest_opset

epsilons = st.sampled_from([None, 0.1])


@st.composite
def shape_and_axis(draw, min_rank=1, min_size=1):
    sizes = draw(shapes(min_rank, 4, min_size=min_size))
    return sizes, draw(st.integers(-len(sizes), len(sizes) - 1))


@given(builders([17, 21]), shape_and_axis(min_size=3), epsilons, st.booleans(), st.integers(1, 3))
def test_layer_norm(net, drawn, epsilon, has_bias, outputs):
    sizes, axis = drawn
    factors = [net.weight(*sizes[axis:]) for _ in range(1 + has_bias)]
    x = net.input(sizes)
    results = net.multi("LayerNormalization", outputs, x, *factors, axis=axis, epsilon=epsilon)

    result = mends(norms.expand_layer_norm, net.finish(*results))
    assert "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul" in " ".join(op_types(result))


@given(builders([23]), shape_and_axis(min_size=2), epsilons)
def test_rms_norm(net, drawn, epsilon):
    sizes, axis = drawn
    scale = net.weight(*sizes[axis:])
    y = net.op("RMSNormalization", net.input(sizes), scale, axis=axis, epsilon=epsilon)

    mends(expand_definition, net.finish(y))


@given(builders([21]), shapes(1, 3, min_size=3), st.sampled_from([1, 2, 3, 6]), epsilons)
def test_group_norm(net, plane, groups, epsilon):
    inputs = net.input([2, 6, *plane]), net.weight(6), net.weight(6)
    y = net.op("GroupNormalization", *inputs, num_groups=groups, epsilon=epsilon)

    mends(norms.group_norm_as_instance_norm, net.finish(y))


@given(shape_and_axis(), st.integers(1, 2))
def test_lp_norm(drawn, p):
    sizes, axis = drawn
    model = one("LpNormalization", sizes, axis=axis, p=p)

    mends(norms.expand_lp_norm, model)
    mends(norms.expand_lp_norm, model, samples=[{"x0": np.zeros(sizes, np.float32)}])


@given(builders(), shapes(5, min_size=2, max_size=3), st.booleans(), st.data())
def test_norms_of_five_axes(net, sizes, is_batch, data):
    x, factors = net.input(sizes), (net.weight(sizes[1]), net.weight(sizes[1]))
    y = (
        add_batchnorm(data.draw, net, x)
        if is_batch
        else net.op("InstanceNormalization", x, *factors)
    )

    mends(norms.flatten_for_norm, net.finish(y))


@given(shape_and_axis(), st.integers(0, 1), st.sampled_from([13, 18]))
def test_log_sum_exp_of_large_and_masked_numbers(drawn, keep, opset):
    sizes, axis = drawn
    model = one("ReduceLogSumExp", sizes, opset=opset, axes=[axis], keepdims=keep)

    mends(reductions.expand_log_sum_exp, model)
    fills = (-np.inf, 1e3) if newest_opset() > 23 else (1e3,)  # onnxruntime 1.23 makes -inf NaN.
    samples = [{"x0": np.full(sizes, fill, np.float32)} for fill in fills]
    mends(reductions.expand_log_sum_exp, model, samples=samples)


@given(shape_and_axis(min_size=2), st.integers(0, 1))
def test_products(drawn, keep):
    sizes, axis = drawn

    mends(
        reductions.product_by_halving,
        one("ReduceProd", sizes, axes=[axis], keepdims=keep),
        "rk3588",
    )


@given(shape_and_axis(), st.integers(0, 1), st.integers(0, 1))
def test_cumulative_sums(drawn, exclusive, reverse):
    sizes, axis = drawn
    model = one("CumSum", sizes, np.int64(axis), exclusive=exclusive, reverse=reverse)

    mends(reductions.cumulate_by_doubling, model, "bm1684")


@given(
    shape_and_axis(),
    st.sampled_from(["ArgMax", "ArgMin"]),
    st.sampled_from([(1, 0), (0, 1), (1, 1)]),
)
def test_arg_reductions_with_ties(drawn, op_type, flags):
    sizes, axis = drawn
    model = one(op_type, sizes, axis=axis, keepdims=flags[0], select_last_index=flags[1])
    ties = np.random.default_rng(0).integers(0, 2, sizes).astype(np.float32)

    mends(reductions.plain_arg, model, samples=[{"x0": ties}])


@st.composite
def einsums(draw):
    sizes = {label: draw(st.integers(1, 3)) for label in "abcde"}
    terms = draw(st.lists(st.text("abcde", min_size=1, max_size=4), min_size=1, max_size=3))
    used = sorted(set("".join(terms)))
    result = "".join(draw(st.permutations(used))[: draw(st.integers(0, len(used)))])
    batch = draw(st.sampled_from([(), (2,), (2, 3)]))
    dots = "..." if batch else ""
    equation = ",".join(dots + term for term in terms) + draw(
        st.sampled_from(["", f"->{dots}{result}"])
    )
    return one("Einsum", *((*batch, *map(sizes.get, term)) for term in terms), equation=equation)


@given(einsums())
def test_any_einsum(model):
    mends(expand_einsum, model)


def test_attention_scores_are_one_matmul():
    model = one("Einsum", (1, 2, 5, 4), (1, 2, 6, 4), equation="bhid, bhjd -> bhij")

    assert count(mends(expand_einsum, model), "MatMul") == 1


@given(
    builders([23]),
    st.integers(0, 1),
    st.sampled_from([1, 2]),
    st.sampled_from([None, "bool", "float"]),
)
def test_attention(net, is_causal, shared_heads, mask_kind):
    q, k, v = net.input([1, 2, 4, 3]), *(net.input([1, shared_heads, 4, 3]) for _ in "kv")
    allowed = np.tril(np.ones((4, 4), bool), 1)
    mask = {"bool": allowed, "float": np.where(allowed, 0, -np.inf).astype("f")}.get(mask_kind)

    mends(expand_definition, net.finish(net.op("Attention", q, k, v, mask, is_causal=is_causal)))


@given(builders([23]), st.integers(0, 1), st.sampled_from([0, 2]))
def test_rotary_embedding(net, interleaved, rotated):
    tables = [net.weight(8, (rotated or 4) // 2) for _ in range(2)]
    settings = {"interleaved": interleaved, "rotary_embedding_dim": rotated}
    y = net.op(
        "RotaryEmbedding", net.input([1, 2, 3, 4]), *tables, np.int64([[4, 0, 7]]), **settings
    )

    mends(expand_definition, net.finish(y))


@pytest.mark.parametrize(
    ("rule", "model", "reason", "chip"),
    [
        (
            norms.expand_layer_norm,
            one("LayerNormalization", (2, 2), [1.0, 2], opset=17),
            None,
            "bm1684",
        ),
        (
            reductions.expand_log_sum_exp,
            one("ReduceLogSumExp", ((2,), np.int32)),
            "integers",
            "rk1808",
        ),
        (reductions.product_by_halving, one("ReduceProd", (0, 2)), "empty", "rk3588"),
        (reductions.cumulate_by_doubling, one("CumSum", (0, 2), np.int64(1)), "empty", "bm1684"),
        (reductions.plain_arg, one("ArgMax", (2, 2), keepdims=0), None, "rk1808"),
        (expand_einsum, one("Einsum", (0, 2), equation="ab->ba"), "empty", "rk1808"),
    ],
)
def test_near_misses(rule, model, reason, chip):
    leaves(rule, model, reason, chip)
