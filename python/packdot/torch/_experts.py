"""The operator that chooses experts."""

from typing import cast

from torch import Tensor

import packdot
from packdot._experts import Scoring
from packdot.torch._register import operator


@operator("route")
def _route(
    x: Tensor,
    router: Tensor,
    top_k: int,
    bias: Tensor | None,
    norm: Tensor | None,
    eps: float,
    scoring: str,
    choice_bias: Tensor | None,
    normalize: bool,
    scale: float,
    shared: bool,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return packdot.route(
        x,
        router,
        top_k,
        bias=bias,
        norm=norm,
        eps=eps,
        scoring=cast(Scoring, scoring),
        choice_bias=choice_bias,
        normalize=normalize,
        scale=scale,
        shared=shared,
        expert_scales=expert_scales,
    )


def route(
    x: Tensor,
    router: Tensor,
    top_k: int,
    *,
    bias: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 1e-6,
    scoring: Scoring = "softmax",
    choice_bias: Tensor | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    shared: bool = False,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`packdot.route` as an operator."""
    scores = (bias, norm, eps, scoring, choice_bias, normalize, scale, shared, expert_scales)
    return _route(x, router, top_k, *scores)
