"""What transformers asks about a packed model, while it loads and saves it."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.quantizers.base import HfQuantizer

from .. import enable, switch
from . import guards, places
from .config import StoredConfig, int4_entries
from .layouts import INT4, module_of
from .reading import contents_of, header_of
from .rounding import GROUP, to_int4
from .schemes import Scheme
from .tensor import PackedTensor, expand
from .writing import Original


class _Quantizer(HfQuantizer):
    """The model keeps its modules, and only some of its parameters become `PackedTensor`s.

    Attributes:
        sizes: the bytes of the parameters that are packed, by name. It is known before they are read.
        is_whole: whether all of those stayed packed, and `count` how many there were then.
        written: the names that the last save gave to packed weights' tensors.
    """

    quantization_config: Any
    is_trainable = is_compileable = True

    def __init__(self, entries: dict[str, Any], *, pre_quantized: bool) -> None:
        super().__init__(StoredConfig(entries), pre_quantized=pre_quantized)
        self.original, self.is_whole, self.count = Original(), True, 0
        self.sizes: Counter[str] = Counter()
        self.written: set[str] = set()

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if is_on_disk(device_map):
            raise ValueError(
                "expected a device map that keeps packed weights on GPUs or the CPU, got one with 'disk'. "
                "Allow more memory with max_memory, or call hub_kernels.disable() before loading it"
            )

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        size = param.element_size()
        return min(self.sizes[param_name] / param.numel(), size) if param_name in self.sizes else size

    def load(self, stock: Callable[..., Any], model: Any, tensors: dict[str, Any], config: Any, **options: Any) -> Any:
        """In place of transformers' function that converts a checkpoint's tensors and puts them into the model."""
        result = stock(model, tensors, config, **options)
        expanded = self._settle(model)
        if expanded:
            self.is_whole = False
            model._why_not_packed = f"no kernel reads some of its weights as they are stored, such as {expanded[0]}"
            warnings.warn(f"{len(expanded)} packed weights were expanded: {model._why_not_packed}", stacklevel=2)
        return result

    def _settle(self, model: Any) -> list[str]:
        """Gives each packed parameter the form that its kernel takes. Returns the names of those that have none."""
        expanded = []
        for full_name, module, name, weight in places.weights_of(model):
            if isinstance(weight, PackedTensor):
                module._parameters[name] = weight = _settled(weight.detach(), places.flip_of(module, name))
            if full_name in self.sizes and not isinstance(weight, PackedTensor) and not weight.is_meta:
                expanded.append(full_name)
        self.count = len(places.packed_weights(model))
        return expanded

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        guards.install()
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """By default a weight keeps its dtype. The config's may be out of date."""
        for module, name in [one[1:3] for one in places.packed_weights(model)]:
            expand(module, name, dtype).requires_grad_(not hasattr(model, "peft_config"))
        self.remove_quantization_config(model)
        switch.update(model, everything=True)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return None, {}
        state = model.state_dict()
        packed: dict[str, Any] = {
            name: load_offloaded_parameter(model, name) if one.is_meta else one
            for name, one in state.items()
            if isinstance(one, PackedTensor)
        }
        plain = {name: one for name, one in state.items() if name not in packed}
        if self.is_whole and len(packed) == self.count and (tensors := self._tensors_of(model, packed, plain)):
            self.written = set(tensors)
            return plain | tensors, {}
        # Some weights have been expanded, as by merging an adapter. Other tools could not read such a mixture.
        self.written = set()
        for config in (model.config, model.config.get_text_config(decoder=True)):
            vars(config).pop("quantization_config", None)
        return state | {name: one.unpacked().cpu() for name, one in packed.items()}, {}

    def _tensors_of(self, model: Any, packed: dict[str, Any], plain: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """None if the family's checkpoints reorder packed rows, or join them with plain ones in one tensor."""
        weights = {}
        others = conversions.revert_weight_conversion(model, {name: one.to("meta") for name, one in plain.items()})
        for name, one in conversions.revert_weight_conversion(model, packed).items():
            if isinstance(one, PackedTensor) and one.is_flipped:
                one = one.contiguous() if one.format == "fp8" else one.mT
            if name in others or not isinstance(one, PackedTensor) or (weight := one.packed()) is None:
                warnings.warn(f"{name} can't be stored packed, so the model is saved in 16 bits", stacklevel=2)
                return None
            weights[name] = weight
        return self.original.tensors_of(weights)


class Keeper(_Quantizer):
    """For a checkpoint that is packed."""

    def __init__(self, entries: dict[str, Any], schemes: Sequence[Scheme]) -> None:
        super().__init__(entries, pre_quantized=True)
        self._method, self._schemes = entries["quant_method"], schemes

    def _convert_model_for_quantization(self, model: Any) -> None:
        """transformers would give Llama 4 a module for each expert. That waits until the checkpoint shows the need."""

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        with ExitStack() as stack, torch.device("cpu"):  # transformers has made "meta" the default.
            names = [name for name in checkpoint_files or () if name.endswith(".safetensors")]
            files = [stack.enter_context(safe_open(name, "pt")) for name in names]
            tensors = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118
            if any(".experts.0." in name for name in tensors):
                with torch.device("meta"):
                    super()._convert_model_for_quantization(model)
            target_of = _finder(model, get_model_conversion_mapping(model))
            for name, stored in contents_of(tensors, self._method, self._schemes, target_of).packed.items():
                self.sizes[target_of(name)] += stored.size()

    def load(self, stock: Callable[..., Any], model: Any, tensors: dict[str, Any], config: Any, **options: Any) -> Any:
        target_of = _finder(model, config.weight_mapping)
        contents = contents_of(tensors, self._method, self._schemes, target_of)
        self.original.note(contents)
        flips = {full_name: places.flip_of(module, name) for full_name, module, name, _ in places.weights_of(model)}
        for name, stored in contents.packed.items():
            stored.dtype = config.dtype
            if len(stored.shape) == 3 and stored.layout.format != "fp8":  # 4-bit codes always run along the input.
                stored.is_flipped = bool(flips.get(target_of(name)))
        for transform in config.weight_mapping or ():
            if isinstance(transform, conversions.WeightConverter):
                transform.force_cpu = True  # On a GPU, the pieces that are read ahead could take as much as the model.
        # The loader now sees an ordinary checkpoint. Told of a quantizer, it would skip casts and checks of sizes.
        ordinary = dataclasses.replace(config, hf_quantizer=None)
        return super().load(stock, model, contents.plain | contents.packed, ordinary, **options)


class Packer(_Quantizer):
    """For a 16-bit checkpoint. transformers reads one weight at a time, and hands it to `convert`."""

    def __init__(self, skipped: Sequence[str]) -> None:
        super().__init__(int4_entries([]), pre_quantized=False)
        self.original.layouts[INT4.format] = INT4
        self._skipped = skipped
        self._faults: list[str] = []  # If `convert` raised, transformers would only say that something had failed.
        self._flips: dict[str, bool] = {}
        self._like: dict[str, tuple[torch.Size, torch.dtype]] = {}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        names = [f".{name}." for name, _ in model.named_modules()]
        if unknown := [part for part in self._skipped if not any(f".{part}." in name for name in names)]:
            raise ValueError(f"expected names of this model's modules in skip, got {unknown}; see print(model)")
        self._flips = places.worth_packing(model, self._skipped)
        if not self._flips:
            raise ValueError(
                f"expected experts or nn.Linear layers to pack, whose inputs are a multiple of {GROUP}, but this "
                f"{type(model).__name__} has none{' outside skip' * bool(self._skipped)}; load it without PackedConfig"
            )
        for name in self._flips:
            weight = model.get_parameter(name)
            self.sizes[name] = weight.numel() // GROUP * (GROUP // 2 + 2)
            self._like[name] = weight.shape, weight.dtype

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._flips

    def get_quantize_ops(self) -> Any:
        return self

    def convert(self, weights: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        tensors = {name: one[0] if isinstance(one, list) else one for name, one in weights.items()}
        return {name: self._packed(name, one) if name in self._flips else one for name, one in tensors.items()}

    def _packed(self, name: str, weight: Tensor) -> Tensor:
        (shape, dtype), is_flipped = self._like[name], self._flips[name]
        if weight.shape != shape:
            self._faults.append(f"expected {name} of size {list(shape)}, as the config says, got {list(weight.shape)}")
        if self._faults:
            return weight.to("meta")
        packed = to_int4(weight.mT if is_flipped else weight)
        if not packed.scales.isfinite().all():
            self._faults.append(f"expected finite weights, but {name} has an infinity or a NaN")
        tensor = PackedTensor(packed, dtype)
        return nn.Parameter(tensor.mT if is_flipped else tensor, requires_grad=False)

    def load(self, stock: Callable[..., Any], model: Any, tensors: dict[str, Any], config: Any, **options: Any) -> Any:
        # Other tools look the plain layers up by their names in the checkpoint, and transformers by its own.
        matrices = [
            name for name, one in tensors.items() if name.endswith(".weight") and len(header_of(one).shape) == 2
        ]
        targets = dict(zip(matrices, map(_finder(model, config.weight_mapping), matrices), strict=True))
        targets |= {name: name for name, module, *_ in places.weights_of(model) if isinstance(module, nn.Linear)}
        plain = {name for name, target in targets.items() if name.endswith(".weight") and target not in self._flips}
        self.quantization_config.entries["ignore"] = sorted(map(module_of, plain))
        result = super().load(stock, model, tensors, config, **options)
        if self._faults:
            raise ValueError(self._faults[0])
        return result

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if not switch.is_on_everywhere("moe"):
            enable(model, kernels=["moe", "gemm"])
        return super()._process_model_after_weight_loading(model)


def is_on_disk(device_map: Any) -> bool:
    return isinstance(device_map, dict) and "disk" in device_map.values()


def _settled(weight: Any, is_flipped: bool | None) -> nn.Parameter:
    if is_flipped is None:
        weight = weight.unpacked().contiguous()
    elif weight.is_flipped is not is_flipped:
        matrix = (weight.mT if is_flipped else weight).clone(memory_format=torch.contiguous_format)
        weight = matrix.mT if is_flipped else matrix
    parameter = nn.Parameter(weight, requires_grad=not isinstance(weight, PackedTensor))
    vars(parameter)["_is_hf_initialized"] = True  # or transformers would draw new values for it
    return parameter


def _finder(model: Any, transforms: Sequence[Any] | None) -> Callable[[str], str]:
    """Gives the name of the parameter into which a checkpoint's tensor goes, or ""."""
    renamings = [one for one in transforms or () if isinstance(one, conversions.WeightRenaming)]
    converters = [one for one in transforms or () if isinstance(one, conversions.WeightConverter)]
    state, prefix = model.state_dict(), model.base_model_prefix

    def target_of(name: str) -> str:
        target: str = conversions.rename_source_key(name, renamings, converters, prefix, state)[0]
        return target if target in state else name if name in state else ""

    return target_of
