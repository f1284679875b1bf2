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

Product = Callable[[torch.Tensor], Any]
_in_inference, _in_autocast = torch.is_inference_mode_enabled, torch.is_autocast_enabled
_in_functorch = torch._C._are_functorch_transforms_active


def _prepacked_linear(parameters: Mapping[str, Any]) -> Product:
    """The layer's `parameters` are packed at its first call, as a model may set them in its `forward`."""
    packed: _Packed | None = None

    # This runs for each layer in each forward, so it calls no helpers. `input` is Linear.forward's name for it.
    def prepacked_linear(input: torch.Tensor) -> Any:
        nonlocal packed
        weight, bias = parameters["weight"], parameters["bias"]
        is_plain = type(input) is torch.Tensor and input.dtype is torch.float32
        if is_plain and _in_inference() and not _in_autocast("cpu") and not _in_functorch():
            try:
                packed = packed or _Packed(weight, bias)
                multiply = packed.one_row if input.numel() == packed.width else packed.many_rows
                if multiply and packed.is_current(weight, bias):
                    return multiply(input)
            except (RuntimeError, TypeError, ValueError):
                pass  # the input is sparse, nested or wrong, and torch's own error says so best
        return torch.nn.functional.linear(input, weight, bias)

    return prepacked_linear


class _Packed:
    """A layer's quick products. Each is None where the plain product is as quick, or the quick one is wrong."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.width = weight.shape[-1]
        self.one_row: Product | None = None
        self.many_rows: Product | None = None
        # These are held, so that no other tensor can get their addresses.
        self._weight, self._storages = weight, (weight.data, None if bias is None else bias.data)
        if _suits(weight):
            self._state = weight.data_ptr(), weight._version, bias is None or bias.data_ptr()
            passes_check("prepack for one layer", lambda: self._pack(weight, bias))

    def is_current(self, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
        """Whether the parameters are still those that were packed."""
        state = weight.data_ptr(), weight._version, bias is None or bias.data_ptr()
        return weight is self._weight and state == self._state

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        one_row = _by_numpy(weight, bias) if _numpy_has_one_thread() else None
        many_rows = _by_onednn(weight, bias) if weight.numel() >= _MIN_WEIGHTS else None
        for count, multiply in ((1, one_row), (2, many_rows)):
            if multiply:
                rows = torch.randn(count, self.width, generator=torch.Generator().manual_seed(0))
                require_same(multiply(rows), rows @ weight.T + (0 if bias is None else bias), 1e-3)
        self.one_row, self.many_rows = one_row, many_rows


def _by_onednn(weight: torch.Tensor, bias: torch.Tensor | None) -> Product:
    matrix = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
    multiply, offset = torch.ops.mkldnn._linear_pointwise.default, None if bias is None else bias.detach()
    return lambda rows: multiply(rows, matrix, offset, "none", [], "")


def _by_numpy(weight: torch.Tensor, bias: torch.Tensor | None) -> Product:
    """One row is a matrix-vector product. Without numpy's, a lone request to a small model takes 15% longer."""
    matrix, offset = weight.detach().numpy().T, None if bias is None else bias.detach().numpy()

    @np.errstate(all="ignore")  # torch gives no warning of an overflow either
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
    """With more, numpy's threads would fight torch's for the cores."""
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
