"""Gated DeltaNet, the recurrent mixer of Qwen3.5."""

from typing import Literal, TypeAlias

from packdot import _core
from packdot._arrays import Array, ArrayT, check_optional, output, run, shape_of
from packdot._device import DeviceLike

HeadOrder: TypeAlias = Literal["grouped", "tiled"]

TAPS = 4


def delta_state_shape(slots: int, heads: int, head_size: int) -> tuple[int, int, int, int]:
    """The shape of the `states` of `delta_net`. Of a head's rows, the first `head_size` are S."""
    return slots, heads, head_size + 3 * (TAPS - 1), head_size


def delta_net(
    qkv: Array,
    z: ArrayT,
    b: Array,
    a: Array,
    states: Array,
    *,
    taps: Array,
    rates: Array,
    a_bias: Array,
    norm: Array,
    cu_seqlens: Array,
    sources: Array,
    targets: Array | None = None,
    snapshots: Array | None = None,
    snapshot_tokens: Array | None = None,
    eps: float = 1e-6,
    head_order: HeadOrder = "grouped",
    out: ArrayT | None = None,
    device: DeviceLike | None = None,
) -> ArrayT:
    """All of a DeltaNet layer between its projections, for a ragged batch. No gradient is recorded.

    That is the causal convolution with silu, the norms of q and k, the gated delta rule with
    beta = sigmoid(b) and g = rates * softplus(a + a_bias), and rms_norm(o) * silu(z).

    Args:
        qkv: [tokens, 2 * key_heads + heads, head_size], where key_heads divides heads.
        z: [tokens, heads, head_size], with a head size that is a multiple of 16 up to 128.
        b, a: [tokens, heads].
        states: float32, contiguous, of `delta_state_shape`. It is changed in place.
        taps: float32 [4, channels of qkv]. The last row multiplies a token's own input.
        rates: float32 [heads]: -exp(A_log).
        a_bias: float32 [heads].
        norm: [head_size].
        cu_seqlens: int32 [sequences + 1], where each sequence's tokens start.
        sources: int32 [sequences], the slots that they start from. -1 starts a new sequence.
        targets: The slots that they end in, by default `sources`. -1 keeps nothing. A slot that is
            written must not be another sequence's source or target.
        snapshots: Slots that get the state after the first `snapshot_tokens` of each sequence.
        head_order: "grouped" gives neighbouring heads the same key head, as transformers does.
            With "tiled", they take the key heads in turn.
        out: Takes the result, which is shaped like `z`.
        device: A back end for the arrays, in place of the usual one for where they lie.
    """
    tokens, heads, size = shape_of("z", z, "tokens", "heads", "head_size")
    _, all_heads, _ = shape_of("qkv", qkv, tokens, "2 * key_heads + heads", size)
    shape_of("b", b, tokens, heads)
    shape_of("a", a, tokens, heads)
    shape_of("states", states, "slots", *delta_state_shape(0, heads, size)[1:])
    shape_of("taps", taps, TAPS, all_heads * size)
    shape_of("rates", rates, heads)
    shape_of("a_bias", a_bias, heads)
    shape_of("norm", norm, size)
    (sequences,) = shape_of("sources", sources, "sequences")
    shape_of("cu_seqlens", cu_seqlens, sequences + 1)
    check_optional("targets", targets, sequences)
    check_optional("snapshots", snapshots, sequences)
    check_optional("snapshot_tokens", snapshot_tokens, sequences)
    if (snapshots is None) != (snapshot_tokens is None):
        raise ValueError("snapshots and snapshot_tokens must be given together")
    y = output(out, z, (tokens, heads, size))
    inputs, weights = (qkv, z, b, a), (taps, rates, a_bias, norm)
    slots = (sources, sources if targets is None else targets, snapshots, snapshot_tokens)
    rest = (eps, head_order, cu_seqlens, states, *slots)
    run(_core.delta_net, "z", z, device, *inputs, y, *weights, *rest)
    return y
