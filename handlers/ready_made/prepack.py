"""Linear layers with their weights laid out ahead of time for oneDNN. Results stay equal within float rounding."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from v2serve.batching.fast_paths import passes_check, require_same

# Below this many weights the layout gains less than the call costs.
_MIN_WEIGHTS = 1 << 15
_TYPICAL_ROWS = 64


def _prepacked_linear(parameters: Mapping[str, Any]) -> Callable[[torch.Tensor], Any]:
    """`parameters` are the layer's own. They are packed at its first call, as a model may set them in `forward`."""
    packed: _Packed | None = None

    def prepacked_linear(input: torch.Tensor) -> Any:  # the name is Linear.forward's
        nonlocal packed
        weight, bias = parameters["weight"], parameters["bias"]
        if _is_plain_inference(input):
            try:
                packed = packed or _Packed(weight, bias)
                if (result := packed.multiply(input, weight, bias)) is not None:
                    return result
            except (RuntimeError, TypeError, ValueError):
                pass  # a sparse or nested input, or a wrong one, which torch words best
        return torch.nn.functional.linear(input, weight, bias)

    return prepacked_linear


def _is_plain_inference(rows: torch.Tensor) -> bool:
    if type(rows) is not torch.Tensor or rows.dtype is not torch.float32 or not torch.is_inference_mode_enabled():
        return False
    return not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())


class _Packed:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._state = _state_of(weight, bias) if _suits(weight) else None
        self._width = weight.shape[-1]
        # Held, so that no other tensor can get their addresses.
        self._held = (weight, weight.data, bias if bias is None else bias.data)
        self._linear = torch.ops.mkldnn._linear_pointwise.default
        if self._state and not passes_check("prepack for one layer", lambda: self._pack(weight, bias)):
            self._state = None

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._one_row = _by_numpy(weight, bias) if _numpy_has_one_thread() else None
        is_large = weight.numel() >= _MIN_WEIGHTS
        self._matrix = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS) if is_large else None
        for count in (1, 2):
            rows = torch.randn(count, self._width, generator=torch.Generator().manual_seed(0))
            if (result := self.multiply(rows, weight, bias)) is not None:
                require_same(result, rows @ weight.T + (0 if bias is None else bias), 1e-3)

    def multiply(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        """None where the plain product is as quick, or the parameters are no longer those that were packed."""
        if _state_of(weight, bias) != self._state:
            return None
        if rows.numel() == self._width:
            return self._one_row and self._one_row(rows)
        return None if self._matrix is None else self._linear(rows, self._matrix, bias, "none", [], "")


def _state_of(weight: torch.Tensor, bias: torch.Tensor | None) -> tuple[int, ...]:
    return id(weight), weight.data_ptr(), weight._version, 0 if bias is None else bias.data_ptr()


def _by_numpy(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], torch.Tensor]:
    """One row is a matrix-vector product. Without numpy's, a lone request to a small model takes 15% longer."""
    matrix, offset = weight.detach().numpy().T, None if bias is None else bias.detach().numpy()

    @np.errstate(all="ignore")  # torch overflows without a word
    def one_row(row: torch.Tensor) -> torch.Tensor:
        array = row.numpy()
        if array.ndim > 2:  # numpy would not use BLAS
            result = array.reshape(-1, array.shape[-1]).dot(matrix).reshape(*array.shape[:-1], -1)
        else:
            result = array.dot(matrix)
        if offset is not None:
            result += offset
        return torch.from_numpy(result)

    return one_row


def _numpy_has_one_thread() -> bool:
    """Else its pool of threads would fight torch's for the cores."""
    return (os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")) == "1"


def prepack(model: Any) -> bool:
    """Reroutes the model's linear layers in place, eager or exported. Returns whether there were any."""
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return False
    if isinstance(model, torch.fx.GraphModule):
        return _prepack_graph(model)
    layers: list[Any] = [m for m in model.modules() if _is_plain_linear(m) and _suits(m.weight)]
    for layer in layers:
        # The layer stays, since some models read its weight's dtype or shape. Pages never touched again cost little.
        layer.forward = _prepacked_linear(layer._parameters)
    return bool(layers)


def keep_few_kernels() -> None:
    """oneDNN keeps a kernel for each shape, up to 1024: hundreds of MB, of no use where shapes seldom repeat.

    It reads these at its first use in the process.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "16")


def _is_plain_linear(module: torch.nn.Module) -> bool:
    """A hook may change its weights, and a `forward` that was set on it is the model's own."""
    is_as_made = not module._forward_pre_hooks and "forward" not in vars(module)
    return type(module) is torch.nn.Linear and is_as_made and module._parameters.keys() >= {"weight", "bias"}


def _suits(weight: torch.Tensor) -> bool:
    # What is no Parameter is computed anew for each call, as under weight_norm or pruning.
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
