"""Linear layers with their weights laid out ahead of time for oneDNN. Results stay equal within float rounding."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from v2serve.batching.proof import proves_itself, require_same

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
        self._matrix: torch.Tensor | None = None
        if self._state and not proves_itself("prepack for one layer", lambda: self._pack(weight, bias)):
            self._state = None

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._matrix = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
        rows = torch.randn(2, self._width, generator=torch.Generator().manual_seed(0))
        require_same(self.multiply(rows, weight, bias), torch.nn.functional.linear(rows, weight, bias), 1e-4)

    def multiply(self, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        """None where the plain product is as quick, or the parameters are no longer those that were packed."""
        if rows.numel() == self._width or _state_of(weight, bias) != self._state:
            return None
        return self._linear(rows, self._matrix, bias, "none", [], "")


def _state_of(weight: torch.Tensor, bias: torch.Tensor | None) -> tuple[int, ...]:
    return id(weight), weight.data_ptr(), weight._version, 0 if bias is None else bias.data_ptr()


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
    is_large = weight.ndim == 2 and weight.numel() >= _MIN_WEIGHTS
    return is_plain and is_large and weight.is_contiguous() and not weight.is_inference()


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
