"""The transformers quantizer behind `load`.

Before transformers loads the plain tensors, it replaces each module whose tensors are quantized
with an empty one. Afterwards it fills those from the files. Importing this registers it.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from hybrid._core.checks import check_shape

from .files import CALIBRATION, StoredMatrix, quantized_matrices
from .fill import Read, fill_experts, fill_linear, fill_plain
from .modules import QuantizedExperts, QuantizedLinear, QuantizedLlama4Moe
from .schemes import read
from .weights import Request, Weight

METHOD = "hybrid"

_PER_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Small modules that do more than multiply by their (rows, K) weight, by the name of their class.
_DEQUANTIZED = re.compile(r".*(Router|Gate|Gating|Embedding|GroupedLinear)")
# Small linear layers whose parents read their weights: in Mamba, DeepSeek-V3.2 and LongCat.
_READ_BY_PARENT = (".dt_proj", ".weights_proj", ".router.classifier")
# What transformers' registry of experts would say of Llama 4's, which are not in it.
_LLAMA4_FLAGS = {"has_gate": True, "has_bias": False, "is_transposed": True}


@register_quantization_config(METHOD)
class LoadConfig(QuantizationConfigMixin):
    """Carries `load`'s arguments through `from_pretrained`."""

    def __init__(self, **arguments: Any) -> None:
        self.__dict__.update(arguments)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True  # with adapters
    is_compileable = True

    def __init__(self, quantization_config: LoadConfig, **_: Any) -> None:
        # transformers would leave a pre-quantized model's renamed tensors in the files' dtype.
        super().__init__(quantization_config, pre_quantized=False)
        self.fills: list[Callable[[Read], None]] = []
        self.nbytes: dict[str, int] = {}
        self.shapes: dict[str, torch.Size] = {}

    def is_serializable(self) -> bool:
        logging.get_logger("transformers").warning(
            "hybrid holds the weights in its kernels' layouts, which no other loader reads. "
            "Save model.state_dict(), and load that into a model from the same checkpoint."
        )
        return False

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """A placeholder weighs as much as its module will, for ``device_map="auto"``."""
        return self.nbytes.get(param_name, param.element_size())

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **_: Any
    ) -> None:
        modules = dict(model.named_modules())
        locate = _locator(model, self.quantization_config.key_mapping)
        experts: dict[str, dict[tuple[str, int], StoredMatrix]] = defaultdict(dict)
        filled: list[str] = []  # as the model names them, and as the files do
        for stored in quantized_matrices(checkpoint_files):
            name, projection, index, conversions = locate(stored)
            if (module := modules.get(name)) is None:
                continue  # such as a multi-token prediction layer, which transformers reports
            kind = type(module)
            stored.module_name = f"{name}.{index}.{projection}" if projection else name
            if isinstance(module, nn.Embedding):
                stored.module_class = "Embedding"
            if kind.__name__ == "Llama4TextExperts":
                vars(module).update(_LLAMA4_FLAGS)
            is_linear = kind.forward is nn.Linear.forward or kind.__name__ == "FalconLinear"
            if projection and hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
                experts[name] |= _expert_matrices(module, stored, projection, index, conversions)
            elif conversions or projection:
                raise _unsupported(stored, module)
            elif is_linear and not name.endswith(_READ_BY_PARENT):
                linear = QuantizedLinear(module.in_features, module.out_features, module.bias)
                self._replace(model, name, linear, stored.nbytes)
                self.fills.append(partial(fill_linear, linear, stored))
                filled += name, stored.name
            elif is_linear or (_DEQUANTIZED.fullmatch(kind.__name__) and hasattr(module, "weight")):
                stored.taken.update(module.state_dict())  # transformers loads the others
                self.fills.append(partial(fill_plain, module, stored))
                weight = module._parameters.pop("weight").data
                module.register_buffer("weight", weight, persistent=False)  # allocated, not loaded
                filled += name, stored.name
            else:
                raise _unsupported(stored, module)
        for name, matrices in experts.items():
            layer = QuantizedExperts(len(modules[name].down_proj))
            nbytes = sum({stored.name: stored.nbytes for stored in matrices.values()}.values())
            self._replace(model, name, layer, nbytes)
            if type(modules[name]).__name__ == "Llama4TextExperts":
                block = name.rpartition(".")[0]
                model.set_submodule(block, QuantizedLlama4Moe(modules[block]))
            complete = _complete(name, modules[name], matrices)
            self.fills.append(partial(fill_experts, layer, modules[name], complete))
        _take_over(model, [*filled, *experts])
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}

    def _replace(self, model: Any, name: str, module: nn.Module, nbytes: int) -> None:
        module.register_buffer("placeholder", torch.empty(1, 1), persistent=False)
        model.set_submodule(name, module)
        self.nbytes[f"{name}.placeholder"] = nbytes

    @torch.no_grad()
    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        arguments = self.quantization_config
        # With a quantizer, transformers 5.17 checks no shapes.
        for key, tensor in model.state_dict().items():
            check_shape(key, tensor, self.shapes.get(key, tensor.shape))
        if not self.fills:
            self.remove_quantization_config(model)
        elif any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("device_map offloads some modules; expected all of them on GPUs")
        else:
            model.config.quantization_config = arguments.scheme
        if arguments.device:
            model.to(arguments.device)
        for fill in logging.tqdm(self.fills, desc="Loading quantized weights"):
            fill(self._read)
        self.fills = []  # closes the files

    def _read(self, request: Request) -> Weight:
        weight = read(self.quantization_config.scheme, request)
        if not self.quantization_config.quantize_activations:
            weight.activation_format = None
        return weight


def _unsupported(stored: StoredMatrix, module: nn.Module) -> ValueError:
    return ValueError(
        f"{stored.name} is quantized, but hybrid cannot load it into a {type(module).__name__}; "
        "expected a linear layer that transformers does not rearrange, or experts of its registry"
    )


def _locator(
    model: Any, key_mapping: Any
) -> Callable[[StoredMatrix], tuple[str, str, int, list[str]]]:
    """A function from a stored matrix to its place, by transformers' own renaming.

    A place is the module's name; for experts, the projection and the expert's index; and the
    conversions that transformers would apply to a plain weight.
    """
    transforms = get_model_conversion_mapping(model, key_mapping)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    operations = {
        pattern: [type(operation).__name__ for operation in converter.operations]
        for converter in converters
        for pattern in converter.source_patterns
    }
    keys = model.state_dict()

    def locate(stored: StoredMatrix) -> tuple[str, str, int, list[str]]:
        key = stored.name if stored.stacked else f"{stored.name}.weight"
        renamed, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, keys
        )
        if renamed not in keys and key in keys:
            renamed, pattern = key, None
        name, _, last = renamed.rpartition(".")
        conversions = operations.get(pattern, [])
        expert = _PER_EXPERT.fullmatch(stored.name)
        if stored.stacked or not expert or (renamed in keys and not conversions):
            return name, last if stored.stacked else "", 0, conversions
        name = name if conversions else name.rsplit(".", 2)[0]
        return name, _PROJECTIONS.get(expert[3], expert[3]), int(expert[2]), conversions

    return locate


def _expert_matrices(
    experts: Any, stored: StoredMatrix, projection: str, index: int, conversions: list[str]
) -> dict[tuple[str, int], StoredMatrix]:
    count = len(experts.down_proj)
    if not stored.stacked and conversions in (
        [],
        ["MergeModulelist"],
        ["MergeModulelist", "Concatenate"],
    ):
        return {(projection, index): stored}
    if not stored.stacked or conversions not in ([], ["Transpose"]):
        raise _unsupported(stored, experts)
    transposed = False
    if "weight" in stored:  # it lies as a plain weight would. gpt-oss's blocks always have K last
        key, file = stored.parts["weight"]
        differs = tuple(file.get_slice(key).get_shape()) != getattr(experts, projection).shape
        transposed = experts.is_transposed != (bool(conversions) and differs)
    return {
        (projection, index): replace(stored, expert=(index, count), transposed=transposed)
        for index in range(count)
    }


def _complete(
    name: str, experts: Any, matrices: dict[tuple[str, int], StoredMatrix]
) -> dict[str, list[StoredMatrix]]:
    """Every expert's matrix for each projection, in the order in which the projections run."""
    count, sample = len(experts.down_proj), next(iter(matrices.values()))
    gated = ["gate_up_proj"] if sample.stacked else ["gate_proj", "up_proj"]
    projections = [*(gated if experts.has_gate else ["up_proj"]), "down_proj"]
    for (projection, index), stored in matrices.items():
        if projection not in projections or index >= count:
            raise ValueError(f"{stored.name} is not among the {count} experts of {name}")
    for projection in projections:
        for index in range(count):
            if (projection, index) not in matrices:
                missing = (
                    f"{name}.{projection}" if sample.stacked else f"{name}.{index}.{projection}"
                )
                raise ValueError(
                    f"the checkpoint has no quantized {missing}; expected one like {sample.name}"
                )
    return {each: [matrices[each, index] for index in range(count)] for each in projections}


def _take_over(model: Any, names: list[str]) -> None:
    """Keeps transformers from tying the weights of these modules, or reporting their tensors."""
    if not names:
        return
    for target, source in list(model.all_tied_weights_keys.items()):
        if target.removesuffix(".weight") in names or source.removesuffix(".weight") in names:
            del model.all_tied_weights_keys[target]
            model.config.tie_word_embeddings = False
    prefix = f"{model.base_model_prefix}."
    modules = "|".join({re.escape(name.removeprefix(prefix)) for name in names})
    known = model._keys_to_ignore_on_load_unexpected or ()
    ours = rf"^(?:{prefix})?(?:{modules})\."
    model._keys_to_ignore_on_load_unexpected = {*known, ours, CALIBRATION.pattern}
