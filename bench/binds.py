"""Ways to turn a function and its inputs into the call that is timed."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import hybrid

from .case import GPU, Inputs, Run

_PER_TOKEN = ("x", "topk_ids", "topk_weights")


def in_order(function: Callable[..., Any], x: Inputs) -> Run:
    """With no Python between the timer and the function."""
    return partial(function, *x.values())


def leaves(x: Inputs) -> Inputs:
    return {key: t.detach().requires_grad_(t.is_floating_point()) for key, t in x.items()}


def training(function: Callable[..., Any], x: Inputs) -> Run:
    """Forward, then the gradient of every floating-point input. The result is shaped like x."""
    arguments, grad = list(leaves(x).values()), x["x"].flip(0)
    wanted = [t for t in arguments if t.requires_grad]

    def step() -> Any:
        y = function(*arguments)
        return y.detach(), *torch.autograd.grad(y, wanted, grad)

    return step


def cached_training(function: Callable[..., Any], x: Inputs) -> Run:
    """As `training`, with all calls as the micro-batches of one optimizer step."""
    step = training(function, x)

    def steps() -> Iterator[Any]:
        with hybrid.cache_quantized_weights():
            while True:
                yield step()

    return steps().__next__


def accumulating(function: Callable[..., Any], x: Inputs) -> Run:
    """Each call adds to this contender's own copy of c."""
    total = x["c"].clone()
    return partial(function, **x | {"c": total, "out": total})


class _Replay:
    """A CUDA graph of one call. It holds the call too, since the graph reads its tensors."""

    def __init__(self, call: Run) -> None:
        call()  # compiles and tunes, which a capture does not allow
        self._call, self._graph = call, torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._result = call()

    def __call__(self) -> Any:
        self._graph.replay()
        return self._result


def graph(function: Callable[..., Any], x: Inputs) -> Run:
    call = partial(function, **x)
    return _Replay(call) if GPU else call


def first_tokens(x: Inputs, count: int) -> Inputs:
    return {key: t[:count] if key in _PER_TOKEN else t for key, t in x.items()}


def new_token_counts(function: Callable[..., Any], x: Inputs) -> Run:
    """Each call has a token count that no earlier one had. The first has all the tokens.

    Every third count is spent beforehand, to compile the kernels that its neighbours need.
    """
    tokens = len(x["x"])
    counts = range(tokens * 2 // 5, tokens)
    for count in counts[::3]:
        function(*first_tokens(x, count).values())
    unseen = [*counts[1::3], *counts[2::3]]
    random.Random(0).shuffle(unseen)
    calls = iter([tuple(first_tokens(x, count).values()) for count in (tokens, *unseen)])
    return lambda: function(*next(calls))
