"""A `torch.export` program: its signature, and a call with inputs by name."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from v2serve.envelopes.outputs import DEFAULT_OUTPUT, to_tensor
from v2serve.handlers import InvalidRequest, Spec
from v2serve.handlers.ready_made.weights_only import check_program

Run = Callable[[Mapping[str, Any]], dict[str, Any]]
"""Calls a model on named inputs, and names its outputs."""


def name_outputs(result: Any, names: list[str] | None = None) -> dict[str, Any]:
    """Dicts and named tuples have names of their own. A tuple or a lone tensor takes `names`, or `output_N`."""
    if isinstance(result, torch.Tensor) and not names:
        return {DEFAULT_OUTPUT: result}
    if isinstance(result, Mapping):
        return {name: value for name, value in result.items() if value is not None}
    if hasattr(result, "_asdict"):
        return name_outputs(result._asdict())
    values = list(result) if isinstance(result, list | tuple) else [result]
    if names and len(names) != len(values):
        raise ValueError(f"the model returns {len(values)} outputs, but the YAML names {names}")
    default = [DEFAULT_OUTPUT] if len(values) == 1 else [f"output_{index}" for index in range(len(values))]
    return dict(zip(names or default, values, strict=True))


class Exported:
    def __init__(self, path: Path, device: torch.device, trusted: bool, autocasts: bool = False) -> None:
        if not trusted:
            check_program(path)
        program = torch.export.load(path)
        if device.type != "cpu":
            program = move_to_device_pass(program, device)
        if autocasts:
            _allow_autocast(program.graph_module, device)
        self.module = program.module()
        self._out_layout = program.call_spec.out_spec
        self._ranges = program.range_constraints
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        signature = program.graph_signature
        if signature.buffers_to_mutate or any(_is_training(node, signature) for node in program.graph.nodes):
            raise ValueError(
                "the program is in training mode, where requests would affect each other: export it after .eval()"
            )
        # A constant argument is listed by its value, a tensor by its name.
        self._arguments = [spec.arg for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
        self._inputs = {a.name: values[a.name] for a in self._arguments if type(a) is not ConstantArgument}
        self._results = [values.get(name) if isinstance(name, str) else None for name in signature.user_outputs]
        if not all(isinstance(value, torch.Tensor) for value in self._inputs.values()):
            raise ValueError(f"the program's inputs, {list(self._inputs)}, must all be tensors")
        self._flatten_call()

    def _flatten_call(self) -> None:
        """Makes the module take and return flat tuples. Nesting and unnesting cost more than a small model does."""
        self.module.graph.set_codegen(torch.fx.graph.CodeGen())
        self.module.recompile()
        self.module._in_spec = pytree.tree_structure(((0,) * len(self._arguments), {}))
        if hasattr(self.module, "_guards_fn"):  # the graph checks the shapes itself, so its slow hooks are not needed
            self.module._forward_pre_hooks.clear()
            self.module._forward_hooks.clear()

    def bind(self, model: Callable[..., Any], names: list[str]) -> Run:
        """`model` is `self.module`, or its compiled form. `names` are the outputs that the YAML lists, if any."""
        arguments = self._arguments
        places = {id(result): place for place, result in enumerate(self._results)}
        outputs = [(name, places[id(result)]) for name, result in self._named_results(names).items()]

        def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
            results = model(*[a.value if type(a) is ConstantArgument else inputs[a.name] for a in arguments])
            return {name: results[place] for name, place in outputs}

        return run

    @property
    def batched(self) -> bool:
        """Whether all inputs and outputs share one free first axis."""
        tensors = [*self._inputs.values(), *(result for result in self._results if result is not None)]
        firsts = {str(t.shape[0]) if t.ndim and isinstance(t.shape[0], torch.SymInt) else None for t in tensors}
        return len(firsts) == 1 and None not in firsts

    @property
    def min_rows(self) -> int:
        """An export gives 2 as the lower bound of an axis that has none."""
        least = self._bounds(next(iter(self._inputs.values())).shape[0])[0]
        return least if least > 2 else 1

    @property
    def max_rows(self) -> int | None:
        return self._bounds(next(iter(self._inputs.values())).shape[0])[1]

    @property
    def inputs(self) -> dict[str, Spec]:
        return {name: spec_of(value) for name, value in self._inputs.items()}

    def outputs(self, names: list[str]) -> dict[str, Spec]:
        return {name: spec_of(value) for name, value in self._named_results(names).items()}

    def _named_results(self, names: list[str]) -> dict[str, torch.Tensor]:
        named = name_outputs(pytree.tree_unflatten(self._results, self._out_layout), names)
        for name, value in named.items():
            if not isinstance(value, torch.Tensor):
                raise ValueError(f"the program's output {name!r} is nested: return a flat dict or tuple of tensors")
        if unknown := set(names) - named.keys():
            raise ValueError(f"handler.outputs names {sorted(unknown)}, but the program returns {list(named)}")
        return {name: named[name] for name in names or named}

    def example(self) -> dict[str, torch.Tensor]:
        def length(axis: Any) -> int:
            return max(2, self._bounds(axis)[0]) if isinstance(axis, torch.SymInt) else axis

        return {name: torch.ones([*map(length, t.shape)], dtype=t.dtype) for name, t in self._inputs.items()}

    def check_lengths(self, name: str, shape: tuple[int, ...], first_axis: int) -> None:
        """A length outside what was exported is the request's fault, not a failure of the program."""
        for axis, traced in list(enumerate(self._inputs[name].shape))[first_axis:]:
            low, high = self._bounds(traced)
            least = low if low > 2 else 0
            if isinstance(traced, torch.SymInt) and not least <= shape[axis] <= (high or math.inf):
                raise InvalidRequest(
                    f"input {name!r}: expected axis {axis} from {low} to {high or 'any'} long, got {shape[axis]}"
                )

    @property
    def has_free_lengths(self) -> bool:
        return any(isinstance(axis, torch.SymInt) for t in self._inputs.values() for axis in t.shape[self.batched :])

    def _bounds(self, axis: Any) -> tuple[int, int | None]:
        known = self._ranges.get(axis.node.expr) if isinstance(axis, torch.SymInt) else None
        if known is None:
            return 0, None
        return int(known.lower), int(known.upper) if known.upper < 1 << 62 else None


def _allow_autocast(program: torch.fx.GraphModule, device: torch.device) -> None:
    """Undoes what an export fixes about precision.

    It asserts each tensor's dtype before a cast. And a part that turns autocast off, as rotary embeddings do, names
    the device that it was exported on, so autocast would stay on for any other.
    """
    for part in program.modules():
        if not isinstance(part, torch.fx.GraphModule):
            continue
        for node in list(part.graph.nodes):
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                part.graph.erase_node(node)
            elif node.target is torch.ops.higher_order.wrap_with_autocast and not node.args[2]:
                node.update_arg(0, device.type)
        part.recompile()


def _is_training(node: Any, signature: Any) -> bool:
    """Whether the node writes to a buffer in place, drops out at random, or normalises by the batch's statistics."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return False
    arguments = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False))
    written = getattr(arguments.get("self"), "name", None) if schema.is_mutable else None
    drops_out = arguments.get("train") is True and arguments.get("p", arguments.get("dropout"))
    return bool(written in signature.inputs_to_buffers or arguments.get("training") is True or drops_out)


def spec_of(tensor: torch.Tensor, shape: list[int] | None = None) -> Spec:
    datatype = to_tensor("", torch.empty(0, dtype=tensor.dtype)).datatype
    return Spec(datatype, shape or [-1 if isinstance(axis, torch.SymInt) else int(axis) for axis in tensor.shape])
