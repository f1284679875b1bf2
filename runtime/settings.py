"""What a handler and the runtime tell each other, beyond the attributes that its author sets."""

from collections.abc import Sequence
from dataclasses import dataclass

from v2serve.batching.continuous import Stepper
from v2serve.batching.transfer import Transfer

from .precision import Precision


@dataclass
class RuntimeSettings:
    """A handler has it as `runtime_settings` from the start of `load`, where a ready-made one may change it."""

    transfer: Transfer
    precision: Precision
    accepted_rows: Sequence[int] = ()
    """The only row counts that the model takes, ascending. A forward of another count is filled up to one."""
    stepper: Stepper | None = None
    """Its `join`, `step` and `leave` take the place of the handler's `forward`."""
    equal_to_the_bit: bool | None = None
    """Whether the check at load found the same bits alone and in a batch. None for a handler that has no such check."""
