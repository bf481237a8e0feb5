"""`load`: `from_pretrained`, with a quantizer that keeps a checkpoint's weights quantized."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch

from hybrid._core.checks import check_shape

from .._register import register
from .schemes import check_scheme

_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_REFUSED_KEYWORDS = (
    "device_mesh",
    "distributed_config",
    "gguf_file",
    "ignore_mismatched_sizes",
    "quantization_config",
    "state_dict",
    "tp_plan",
    "tp_size",
)
# Types that transformers lacks, of checkpoints that are another model under a name of their own.
_SAME_MODEL_TYPE = {"kimi_k2": "deepseek_v3"}


def load(
    name_or_path: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    *,
    quantize_activations: bool = True,
    **kwargs: Any,
) -> Any:
    """A transformers model whose quantized linear layers and experts run on hybrid's kernels.

    Args:
        name_or_path: a model on the Hugging Face Hub, or a folder, with safetensors weights.
        device: where the model goes, by default the GPU if there is one. For several GPUs, pass
            `device_map` instead.
        quantize_activations: whether FP8 weights get FP8 inputs if the checkpoint asks for them.
        kwargs: as in `from_pretrained`.

    Raises:
        ValueError: for a scheme that hybrid cannot run, or a missing or misshapen tensor.
    """
    from .quantizer import METHOD  # it imports transformers

    for keyword in _REFUSED_KEYWORDS:
        if kwargs.get(keyword):
            raise ValueError(f"{keyword} is given; expected none, since load does not support it")
    if kwargs.get("device_map") is None:
        device = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        device = str(torch.empty(0, device=device).device)  # fails before any download
    elif device is not None:
        raise ValueError(f"device is {device!r}; expected None, since device_map is given")

    hub = {keyword: kwargs.pop(keyword) for keyword in _HUB_KEYWORDS if keyword in kwargs}
    remote = kwargs.pop("trust_remote_code", None)
    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))
    wants_info = kwargs.pop("output_loading_info", False)
    config, kwargs = _config(name_or_path, hub, remote, kwargs)
    scheme = _scheme(config, name_or_path, hub)
    check_scheme(scheme)
    config.quantization_config = {
        "quant_method": METHOD,
        "scheme": scheme,
        "device": device,
        "quantize_activations": quantize_activations,
        "key_mapping": kwargs.get("key_mapping"),
    }
    register()
    model, info = _model_class(config, remote).from_pretrained(
        name_or_path,
        config=config,
        dtype=dtype,
        trust_remote_code=remote,
        output_loading_info=True,
        **hub | kwargs | {"use_safetensors": True, "ignore_mismatched_sizes": True},
    )
    for key, shape, expected in sorted(info["mismatched_keys"]):
        check_shape(key, shape, expected)
    if missing := sorted(info["missing_keys"]):  # transformers has made up their values
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise ValueError(f"the checkpoint has no {', '.join(missing[:5])}{more}")
    return (model, info) if wants_info else model


def _config(
    name: Any, hub: dict[str, Any], trust_remote_code: bool | None, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """A config that is ours to change, and the keywords that are not its fields."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    config = kwargs.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        return copy.deepcopy(config), kwargs
    name, kwargs = config or name, kwargs | {"return_unused_kwargs": True}
    fields, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if not trust_remote_code and (same := _SAME_MODEL_TYPE.get(fields.get("model_type", ""))):
        return CONFIG_MAPPING[same].from_dict(fields | {"model_type": same}, **kwargs)
    return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **hub, **kwargs)


def _scheme(config: Any, name: Any, hub: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's `quantization_config`, which is empty if it is not quantized."""
    from transformers.utils import cached_file

    for owner in (config, config.get_text_config(decoder=True)):
        if scheme := getattr(owner, "quantization_config", None):
            scheme = scheme if isinstance(scheme, dict) else scheme.to_dict()
            return {"quant_method": "modelopt", **scheme} if "quant_algo" in scheme else scheme
    # Older releases of ModelOpt leave config.json as it was.
    path = cached_file(
        name, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **hub
    )
    if path is None:
        return {}
    return {"quant_method": "modelopt", **json.loads(Path(path).read_bytes())["quantization"]}


def _model_class(config: Any, trust_remote_code: bool | None) -> Any:
    """The class that the config names, if that is one for this config, or else an auto class."""
    import transformers

    if trust_remote_code and hasattr(config, "auto_map"):
        return transformers.AutoModelForCausalLM
    named = getattr(transformers, config.architectures[0], None) if config.architectures else None
    if getattr(named, "config_class", None) is type(config):
        return named
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return named or transformers.AutoModelForCausalLM
