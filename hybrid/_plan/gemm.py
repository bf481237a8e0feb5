"""`Gemm`: the launches of one GEMM call, planned when it is first made."""

from dataclasses import replace
from typing import NamedTuple

from hybrid._backends import Launch
from hybrid._core import device as devices
from hybrid._core.call import GemmOptions
from hybrid._core.layouts import make_problem
from hybrid._core.operands import Operands
from hybrid._core.problem import Problem, Sizes
from hybrid.config import GemmConfig

from . import autotune, passes
from .dispatch import Decision

_DEFAULT_CONFIG = GemmConfig()


class Tokens(NamedTuple):
    """Makes the token count a run-time argument. It is the first extent of a, or of a_idx.

    Attributes:
        axis: "m" or "k", which of the product's extents that is.
        rows, source_rows: the most that it may be, and that of a gathered a.
    """

    axis: str
    rows: int
    source_rows: int


class Gemm:
    """Run it with all operands, results included, on the current device. It checks nothing.

    Every call must have the metadata of the first, apart from the token count.

    Args:
        transposed: the operands whose tensors are passed as their transposes, which saves a view.
        zero_padding: as in `Problem`.
    """

    def __init__(
        self,
        options: GemmOptions,
        tokens: Tokens | None = None,
        transposed: tuple[str, ...] = (),
        zero_padding: tuple[str, ...] = (),
    ) -> None:
        self._options, self._tokens = options, tokens
        self._transposed, self._zero_padding = transposed, zero_padding
        self._planned: tuple[Launch, Sizes] | None = None

    def run(self, operands: Operands) -> None:
        """A bound method takes less host time to call than an object does."""
        launch, sizes = self._planned or self._build(operands)
        if tokens := self._tokens:
            source = operands.a.shape[0]
            rows = source if operands.a_idx is None else operands.a_idx.shape[0]
            sizes = (rows, sizes[1], source) if tokens.axis == "m" else (sizes[0], rows, source)
        launch(operands, sizes)

    def steps(self, operands: Operands) -> tuple[Decision, ...]:
        """What a call would launch."""
        return self._choose(operands)[0].steps

    def _build(self, operands: Operands) -> tuple[Launch, Sizes]:
        if operands.a.is_meta and not devices.dry_run.get():
            self._planned = (lambda operands, sizes: None), (0, 0, 0)
        else:
            plan, problem = self._choose(operands)
            self._planned = plan.build(), problem.sizes
        return self._planned

    def _choose(self, operands: Operands) -> tuple[passes.Plan, Problem]:
        options, device = self._options, devices.describe(operands.a.device)
        views = {
            name: getattr(operands, name)
            for name in Operands._fields
            if name.removesuffix("_up") in self._transposed
        }
        operands = operands._replace(**{name: t.mT for name, t in views.items() if t is not None})
        problem = make_problem(options, operands, device)
        if problem.grouping.ragged_rows:
            problem = replace(problem, zero_padding=self._zero_padding)
        if self._tokens:
            axis, rows, source = self._tokens
            m, k = (rows, problem.k) if axis == "m" else (problem.m, rows)
            problem = problem.resized((m, k, rows if operands.a_idx is None else source))
        wanted = options.config or _DEFAULT_CONFIG
        request = passes.Request(options.op, device, wanted, options.backend)
        find = autotune.find if autotune.tuning.active else passes.find
        return find(request, problem), problem
