"""Linear layers with their weights laid out ahead of time for oneDNN. Results stay equal within float rounding."""

from typing import Any

import torch

# Below this many weights the layout gains less than the call costs.
_MIN_WEIGHTS = 1 << 15
_TYPICAL_ROWS = 64


class PrepackedLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
        self._bias = None if bias is None else bias.detach()
        self._linear = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, rows: torch.Tensor) -> Any:
        return self._linear(rows, self._packed, self._bias, "none", [], "")


def prepack(model: Any) -> bool:
    """Reroutes the model's linear layers in place, eager or exported. Returns whether there were any."""
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
        return False
    if isinstance(model, torch.fx.GraphModule):
        return _prepack_graph(model)
    layers: list[Any] = [m for m in model.modules() if type(m) is torch.nn.Linear and _suits(m.weight)]
    for layer in layers:
        # The layer stays, since some models read its weight's dtype or shape. Pages never touched again cost little.
        layer.forward = PrepackedLinear(layer.weight, layer.bias).forward
    return bool(layers)


def _suits(weight: torch.Tensor) -> bool:
    is_plain = weight.device.type == "cpu" and weight.dtype == torch.float32 and weight.ndim == 2
    return is_plain and weight.numel() >= _MIN_WEIGHTS


def _prepack_graph(model: torch.fx.GraphModule) -> bool:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    changed = False
    for node in list(model.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)):
        rows, *constants = [argument for argument in node.args if argument is not None]
        if node.kwargs or not all(c.op == "get_attr" and c.target in parameters for c in constants):
            continue
        weight, bias = [*(parameters[constant.target] for constant in constants), None][:2]
        if weight is not None and _suits(weight):
            model.add_module(name := f"prepacked_{node.name}", PrepackedLinear(weight, bias))
            with model.graph.inserting_after(node):
                node.replace_all_uses_with(model.graph.call_module(name, (rows,)))
            for unused in (node, *constants):
                if not unused.users:
                    model.graph.erase_node(unused)
            changed = True
    if changed:
        model.recompile()
    return changed
