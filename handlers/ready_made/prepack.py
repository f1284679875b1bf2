"""Gives a model's linear layers packed weights in place of their plain ones. Results stay equal within rounding."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from v2serve.batching.fast_paths import passes_check
from v2serve.common.allocator import return_freed_memory

from .activations import fix_activations
from .half_linear import HalfLinear, fits_half
from .packed_linear import PackedLinear, can_pack
from .released_weights import ReleasedWeight, drop_mapped_pages, mapped_files, release

# Below this many weights the layout gains less than the call costs.
_MIN_WEIGHTS = 1 << 15

Product = Callable[[Tensor], Any]
_in_inference, _in_autocast = torch.is_inference_mode_enabled, torch.is_autocast_enabled
_in_functorch = torch._C._are_functorch_transforms_active


def prepack_pretrained(model: torch.nn.Module) -> None:
    """Packs every linear layer of a transformers model now, so that a row's bits do not depend on the other rows."""
    files = mapped_files()
    tables = {id(part.weight) for part in model.modules() if isinstance(part, torch.nn.Embedding)}
    layers: list[Any] = list(model.modules())
    for layer in filter(_is_packable, layers):
        passes_check("prepack for one layer", partial(_pack_layers, [layer], files, id(layer.weight) in tables))
    if any(type(weight) is ReleasedWeight for weight in model.parameters()):
        fix_activations(model)
    return_freed_memory()


def join_layers(layers: Sequence[Any]) -> Product | None:
    """Packs layers that take the same rows into one product, with their outputs side by side.

    It comes before `prepack_pretrained`. Each layer can still be called, at the cost of them all.
    """
    if not all(map(_is_packable, layers)) or len({layer.bias is None for layer in layers}) > 1:
        return None
    return _pack_layers(layers, mapped_files())


def _is_packable(layer: Any) -> bool:
    is_linear = _is_plain_linear(layer) or (_is_transposed(layer) and "forward" not in vars(layer))
    return is_linear and _suits(layer.weight) and can_pack()


def _is_transposed(layer: Any) -> bool:
    """GPT-2's linear layers hold their weights as inputs by outputs."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _pack_layers(layers: Sequence[Any], files: list[range], is_tied: bool = False) -> Product:
    weights = [layer.weight.detach().T if _is_transposed(layer) else layer.weight.detach() for layer in layers]
    weight = torch.cat(weights) if len(layers) > 1 else weights[0]
    bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
    packed = HalfLinear(weight, bias, is_tied) if fits_half(weight) else PackedLinear(weight, bias, narrow=True)

    def read_back(span: slice, is_transposed: bool) -> Tensor:
        plain = packed.plain()[span]
        return plain.T.contiguous() if is_transposed else plain

    start = 0
    for layer, plain in zip(layers, weights, strict=True):
        span, start = slice(start, start + len(plain)), start + len(plain)
        layer.forward = packed if len(layers) == 1 else partial(lambda span, rows: packed(rows)[..., span], span)
        drop_mapped_pages(layer.weight, files)
        release(layer.weight, partial(read_back, span, _is_transposed(layer)), packed.look_up if is_tied else None)
    return packed


def prepack(model: Any) -> bool:
    """Reroutes the linear layers of a user's model, eager or exported. Returns whether there were any."""
    if not can_pack():
        return False
    if isinstance(model, torch.fx.GraphModule):
        return _prepack_graph(model)
    layers: list[Any] = [m for m in model.modules() if _is_plain_linear(m) and _suits(m.weight)]
    for layer in layers:
        layer.forward = _prepacked_linear(layer._parameters)
    return bool(layers)


def _prepacked_linear(parameters: Mapping[str, Any]) -> Product:
    """The layer's `parameters` are packed at its first call, as a model may set them in its `forward`."""
    quick: _QuickLayer | None = None

    # This runs for each layer in each forward, so it calls few helpers. `input` is Linear.forward's name for it.
    def prepacked_linear(input: Tensor) -> Any:
        nonlocal quick
        weight, bias = parameters["weight"], parameters["bias"]
        is_plain = type(input) is Tensor and input.dtype is torch.float32
        if is_plain and _in_inference() and not _in_autocast("cpu") and not _in_functorch():
            try:
                quick = quick or _QuickLayer(weight, bias)
                if weight is quick.weight:
                    return quick.multiply(input, bias)
            except (RuntimeError, TypeError, ValueError, IndexError):
                # The input is sparse, nested or wrong, and torch's own error says so best.
                weight = weight.read_back() if type(weight) is ReleasedWeight else weight
        return torch.nn.functional.linear(input, weight, bias)

    return prepacked_linear


class _QuickLayer:
    """A user's layer. If the model reads or changes the weights itself, they come back, and the packed ones go."""

    def __init__(self, weight: Any, bias: Tensor | None) -> None:
        self.weight, self._width = weight, weight.shape[-1]
        self._packed: PackedLinear | None = None
        self._one_row: Product | None = None
        if not _suits(weight):
            return
        # Another tensor that shares the memory would keep it, and could change it unseen.
        is_shared = torch._C._storage_Use_Count(weight.untyped_storage()._cdata) > 2
        if weight.numel() >= _MIN_WEIGHTS and not is_shared:
            passes_check("prepack for one layer", self._pack)
        packed = self._packed
        if _numpy_has_one_thread() and not (packed and packed.blocks is None):
            matrix = packed.blocks[:, : self._width] if packed and packed.blocks is not None else weight.detach().T
            # numpy's arrays hold the memory, so no other tensor can get these addresses.
            self._addresses = bool(packed) or weight.data_ptr(), bias is None or bias.data_ptr()
            self._one_row = _by_numpy(matrix, weight.shape[0], bias)

    def _pack(self) -> None:
        self._packed = packed = PackedLinear(self.weight, None)
        release(self.weight, packed.plain, packed.look_up)

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Any:
        packed, weight = self._packed, self.weight
        if packed and type(weight) is not ReleasedWeight:
            self._packed = self._one_row = packed = None
        if self._one_row and rows.numel() == self._width:
            addresses = bool(packed) or weight.data_ptr(), bias is None or bias.data_ptr()
            if addresses == self._addresses:
                return self._one_row(rows)
        if packed:
            packed.bias = bias
            return packed(rows)
        return torch.nn.functional.linear(rows, weight, bias)


def _by_numpy(weights: Tensor, outputs: int, bias: Tensor | None) -> Product:
    """Multiplies one row. Without numpy, a lone request to a small model takes 15% longer.

    `weights` is inputs by outputs, or a stack of such blocks, of which the last may be padded.
    """
    matrix, offset = weights.numpy(), None if bias is None else bias.detach().numpy()

    @np.errstate(all="ignore")  # torch gives no warning of an overflow either
    def one_row(row: Tensor) -> Tensor:
        array = row.numpy()
        result = (array.reshape(array.shape[-1]) @ matrix).ravel()[:outputs]
        if offset is not None:
            result += offset
        return torch.from_numpy(result.reshape(*array.shape[:-1], outputs))

    return one_row


def _numpy_has_one_thread() -> bool:
    """With more, numpy's threads would fight torch's for the cores."""
    return (os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")) == "1"


def keep_few_kernels() -> None:
    """oneDNN keeps a kernel for each shape, up to 1024: hundreds of MB, of no use where shapes seldom repeat.

    oneDNN reads these variables at its first use in the process.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "16")


def _is_plain_linear(module: torch.nn.Module) -> bool:
    """A hook may change a layer's weights, and a `forward` that the model has set on a layer must stay."""
    is_untouched = not module._forward_pre_hooks and "forward" not in vars(module)
    return type(module) is torch.nn.Linear and is_untouched and module._parameters.keys() >= {"weight", "bias"}


def _suits(weight: torch.Tensor) -> bool:
    # A weight that is no Parameter is computed anew for each call, as under weight_norm or pruning.
    is_plain = type(weight) is torch.nn.Parameter and weight.device.type == "cpu" and weight.dtype == torch.float32
    return is_plain and weight.ndim == 2 and weight.numel() > 0 and weight.is_contiguous() and not weight.is_inference()


def _prepack_graph(model: torch.fx.GraphModule) -> bool:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    changed = False
    for node in list(model.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)):
        rows, *constants = [argument for argument in node.args if argument is not None]
        if node.kwargs or not all(c.op == "get_attr" and c.target in parameters for c in constants):
            continue
        weight, bias = [*(parameters[constant.target] for constant in constants), None][:2]
        if weight is not None and _suits(weight):
            with model.graph.inserting_after(node):
                node.replace_all_uses_with(
                    model.graph.call_function(_prepacked_linear({"weight": weight, "bias": bias}), (rows,))
                )
            for unused in (node, *constants):
                if not unused.users:
                    model.graph.erase_node(unused)
            changed = True
    if changed:
        model.recompile()
    return changed
