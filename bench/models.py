"""The shapes of real models, and random draws from them."""

import random
from collections.abc import Iterator
from typing import NamedTuple

MAX_ROWS = 16384
_SPLITS = (1, 2, 4, 8)


class Model(NamedTuple):
    """A mixture-of-experts layer and its batch."""

    tokens: int
    experts: int
    top: int
    hidden: int
    intermediate: int


MODELS = {
    "Qwen3-30B-A3B": Model(16384, 128, 8, 2048, 768),
    "OLMoE": Model(16384, 64, 8, 2048, 1024),
    "Mixtral": Model(8192, 8, 2, 4096, 14336),
    "DeepSeek-V3 shard": Model(16384, 32, 2, 7168, 2048),
}
FINE_GRAINED = Model(24576, 128, 8, 1536, 256)
SERVED = {
    "Qwen3-30B-A3B": Model(1, 128, 8, 2048, 768),
    "DeepSeek-V3/8": Model(1, 256, 8, 7168, 256),
    "gpt-oss-20b": Model(1, 32, 4, 2880, 2880),
}

# (hidden size, heads, key-value heads, head size, intermediate size of the MLP or of one expert)
_TRANSFORMERS = {
    "Llama-3.2-1B": (2048, 32, 8, 64, 8192),
    "Llama-3-8B": (4096, 32, 8, 128, 14336),
    "Llama-3-70B": (8192, 64, 8, 128, 28672),
    "Qwen2.5-7B": (3584, 28, 4, 128, 18944),
    "Qwen3-4B": (2560, 32, 8, 128, 9728),
    "Qwen3-32B": (5120, 64, 8, 128, 25600),
    "gpt-oss": (2880, 64, 8, 64, 2880),
}


class Projection(NamedTuple):
    """An (n, k) weight. "Llama-3-8B/4" is one rank's share of a 4-way tensor-parallel split."""

    name: str
    n: int
    k: int


def _projections(ways: int) -> Iterator[Projection]:
    layers = {
        "DeepSeek-V3": {
            "q_b": (24576 // ways, 1536),
            "kv_b": (32768 // ways, 512),
            "o": (7168, 16384 // ways),
            "up": (36864 // ways, 7168),
            "down": (7168, 18432 // ways),
            "shared up": (4096 // ways, 7168),
            "shared down": (7168, 2048 // ways),
        }
    }
    if ways == 1:  # every rank holds all of it
        layers["DeepSeek-V3"]["qkv_a"] = (2112, 7168)
    for model, (hidden, heads, kv_heads, size, inner) in _TRANSFORMERS.items():
        if heads % ways == 0:
            layers[model] = {
                "qkv": ((heads // ways + 2 * max(1, kv_heads // ways)) * size, hidden),
                "o": (hidden, heads // ways * size),
                "up": (2 * inner // ways, hidden),
                "down": (hidden, inner // ways),
            }
    split = f"/{ways}" if ways > 1 else ""
    for model, shapes in layers.items():
        for name, shape in shapes.items():
            yield Projection(f"{model}{split} {name}", *shape)


PROJECTIONS = [projection for ways in _SPLITS for projection in _projections(ways)]


class Draw(NamedTuple):
    """Decides the cases of the drawn suites."""

    seed: int = 0
    size: int = 12

    def problems(self, suite: str, multiple: int = 1) -> list[tuple[int, Projection]]:
        """(rows, a projection whose k `multiple` divides). Each suite gets its own.

        Rows are log-uniform. One comes from each of `size` equal parts of that range, so that even
        a small draw has both few and many.
        """
        rng = random.Random(f"{suite} {self.seed}")
        eligible = [projection for projection in PROJECTIONS if projection.k % multiple == 0]
        return [
            (round(MAX_ROWS ** ((i + rng.random()) / self.size)), rng.choice(eligible))
            for i in range(self.size)
        ]
