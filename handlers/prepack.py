"""Linear layers with their weights laid out ahead of time for oneDNN. Results stay equal within float rounding."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# Below this many weights the layout gains less than the call costs.
_MIN_WEIGHTS = 1 << 15
_TYPICAL_ROWS = 64


def _prepacked_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], Any]:
    is_large = weight.numel() >= _MIN_WEIGHTS
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS) if is_large else None
    packed_linear, width = torch.ops.mkldnn._linear_pointwise.default, weight.shape[1]
    one_row = _by_numpy(weight, bias) if _numpy_has_one_thread() else None

    def prepacked_linear(input: torch.Tensor) -> Any:  # the name is Linear.forward's
        is_plain = type(input) is torch.Tensor and input.dtype is torch.float32 and not input.is_nested
        if is_plain and not (input.requires_grad or torch.is_autocast_enabled("cpu")):
            if input.numel() != width:
                if packed is not None:
                    return packed_linear(input, packed, bias, "none", [], "")
            elif one_row:
                return one_row(input)
        return torch.nn.functional.linear(input, weight, bias)

    return prepacked_linear


def _by_numpy(weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[torch.Tensor], torch.Tensor]:
    """One row is a matrix-vector product. numpy's is quicker than torch's, and both are than oneDNN's."""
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
        layer.forward = _prepacked_linear(layer.weight, layer.bias)
    return bool(layers)


def keep_few_kernels() -> None:
    """oneDNN keeps a kernel for each shape, up to 1024: hundreds of MB, of no use where shapes seldom repeat.

    It reads these at its first use in the process.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "16")


def _is_plain_linear(module: torch.nn.Module) -> bool:
    """A hook may change its weights, and a `forward` that was set on it is the model's own."""
    return type(module) is torch.nn.Linear and not module._forward_pre_hooks and "forward" not in vars(module)


def _suits(weight: torch.Tensor) -> bool:
    # What is no Parameter is computed anew for each call, as under weight_norm or pruning.
    is_plain = type(weight) is torch.nn.Parameter and weight.device.type == "cpu" and weight.dtype == torch.float32
    return is_plain and weight.ndim == 2 and weight.numel() > 0 and weight.is_contiguous()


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
                node.replace_all_uses_with(model.graph.call_function(_prepacked_linear(weight, bias), (rows,)))
            for unused in (node, *constants):
                if not unused.users:
                    model.graph.erase_node(unused)
            changed = True
    if changed:
        model.recompile()
    return changed
