"""Chooses the next token of all the rows in a few operations, each by its own settings and random stream.

Every operation is exact, or works along one row, so that a row's choice does not depend on its neighbours.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from v2serve.envelopes.datatypes import Array
from v2serve.handlers.ready_made.saved_generation import RowConfig

MAX_ALTERNATIVES = 20
# A draw picks a group of this many tokens, and then one token of the group.
_GROUP = 256
_MIN_TEMPERATURE = 1e-6
# A draw divides by its noise, which therefore must not be zero.
_MIN_NOISE = 1e-30
# What each byte of a constraint's bits adds to the scores of its eight tokens.
_MASKS = np.where(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), 0, -np.inf)


class Constraint(Protocol):
    def allowed(self) -> bytes:
        """A bit for each token that may come next, lowest first."""

    def add(self, token: int) -> None:
        """Raises V2Error if the token was not allowed."""


class Sampler:
    """One row's settings and state. It is told each of the row's tokens before the next is chosen."""

    def __init__(
        self,
        params: Mapping[str, Any],
        seed: int,
        prompt: Sequence[int],
        alternatives: int | None,
        row: RowConfig | None = None,
    ) -> None:
        """`alternatives` is None where no log-probabilities are wanted.

        With `row`, transformers' own processors apply all the settings. Some of them wait for a GPU.
        """
        self.alternatives = alternatives
        self.constraint: Constraint | None = None
        self.temperature, self.top_p, self.top_k = params["temperature"], params["top_p"], params["top_k"]
        self.random = np.random.default_rng(seed % (1 << 64)) if self.temperature else None
        self.penalties: _Penalties | None = None
        self.processors = None
        if row:
            self.processors, self.ids = row.processors(), list(row.start)
            self.temperature, self.top_p, self.top_k = 1.0, 1.0, 0
        elif params["repetition_penalty"] != 1 or any(params[name] for name in _Penalties.OFFSETS):
            self.penalties = _Penalties(params, prompt)

    def add(self, token: int) -> None:
        if self.penalties:
            self.penalties.add(token)
        if self.processors is not None:
            self.ids.append(token)
        if self.constraint:
            self.constraint.add(token)


class _Penalties:
    """The tokens whose scores change, each with a factor and an offset.

    Repetition counts the prompt too, as in transformers. Presence and frequency do not, as in OpenAI's API.
    """

    OFFSETS = ("presence_penalty", "frequency_penalty", "logit_bias")

    def __init__(self, params: Mapping[str, Any], prompt: Sequence[int]) -> None:
        self._repetition = params["repetition_penalty"]
        self._presence, self._frequency = params["presence_penalty"], params["frequency_penalty"]
        self._generated: set[int] = set()
        bias = {int(token): amount for token, amount in params["logit_bias"].items()}
        repeated = set(prompt) if self._repetition != 1 else set()
        self._places = {token: place for place, token in enumerate(repeated | bias.keys())}
        columns = [(token, self._repetition if token in repeated else 1, bias.get(token, 0)) for token in self._places]
        self.table: Array = np.array(columns, np.float64).reshape(-1, 3)

    def add(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place == len(self.table):
            self.table = np.concatenate([self.table, [(token, 1, 0)]])
        self.table[place, 1] = self._repetition
        self.table[place, 2] -= self._frequency
        if token not in self._generated:
            self._generated.add(token)
            self.table[place, 2] -= self._presence


def choose(logits: torch.Tensor, samplers: Sequence[Sampler]) -> list[torch.Tensor]:
    """The tokens, and each row's highest score. If any row wants them, also log-probabilities: the token's own, and
    the best alternatives' with their ids. They are the model's, before any penalty, grammar or temperature."""
    scores = logits = logits.float()
    highest, tokens = logits.max(1)
    if any(sampler.penalties or sampler.constraint or sampler.processors is not None for sampler in samplers):
        scores = _adjusted(logits, samplers)
        tokens = scores.max(1).indices
    drawing = [row for row, sampler in enumerate(samplers) if sampler.random]
    if len(drawing) == len(samplers):
        tokens = _sample(scores, samplers)
    elif drawing:
        rows = _send(drawing, np.int64, scores)
        tokens = tokens.index_copy(0, rows, _sample(scores[rows], [samplers[row] for row in drawing]))
    wanted = [sampler.alternatives for sampler in samplers if sampler.alternatives is not None]
    if not wanted:
        return [tokens, highest]
    # The order of tied alternatives would depend on how many a neighbour asks for.
    return [tokens, highest, *log_probabilities(logits, tokens, MAX_ALTERNATIVES if any(wanted) else 0)]


def log_probabilities(logits: torch.Tensor, tokens: torch.Tensor, alternatives: int) -> list[torch.Tensor]:
    logprobs = logits.log_softmax(1)
    return [logprobs.gather(1, tokens[:, None]), *logprobs.topk(min(alternatives, logits.shape[1]))]


def draw(probabilities: torch.Tensor, streams: Sequence[Any]) -> torch.Tensor:
    """Takes the largest probability over exponential noise, as `multinomial` does, but in two rounds.

    A row then needs a few hundred random numbers, and not one for each token. Unlike a walk along cumulative sums, it
    seldom changes its choice when the probabilities are rounded differently.
    """
    rows, width = probabilities.shape
    groups = torch.nn.functional.pad(probabilities, (0, -width % _GROUP)).view(rows, -1, _GROUP)
    count = groups.shape[1]
    drawn = np.stack([stream.standard_exponential(count + _GROUP) for stream in streams])
    noise = _send(np.maximum(drawn, _MIN_NOISE), np.float32, groups)
    group = (groups.sum(2) / noise[:, :count]).argmax(1)
    members = groups.gather(1, group[:, None, None].expand(rows, 1, _GROUP))[:, 0]
    return group * _GROUP + (members / noise[:, count:]).argmax(1)


def _adjusted(logits: torch.Tensor, samplers: Sequence[Sampler]) -> torch.Tensor:
    scores, width = logits.clone(memory_format=torch.contiguous_format), logits.shape[1]
    tables = {row: sampler.penalties.table for row, sampler in enumerate(samplers) if sampler.penalties}
    if tables:
        starts = np.repeat([row * width for row in tables], [len(table) for table in tables.values()])
        table = np.concatenate(list(tables.values()))
        inside = table[:, 0] < width  # a few models read tokens that they cannot write
        cells = _send((starts + table[:, 0])[inside], np.int64, scores)
        factors, offsets = _send(table[inside, 1:].T, np.float32, scores)
        before = scores.view(-1)[cells]
        scores.view(-1).index_copy_(0, cells, torch.where(before < 0, before * factors, before / factors) + offsets)
    constraints = {row: sampler.constraint for row, sampler in enumerate(samplers) if sampler.constraint}
    if constraints:
        size = -(-width // 8)
        bits = np.full((len(samplers), size), 0xFF, np.int32)
        for row, constraint in constraints.items():
            # A model may have more scores than its tokenizer has tokens.
            bits[row] = np.frombuffer(constraint.allowed().ljust(size, b"\0"), np.uint8, size)
        masks = torch.nn.functional.embedding(_send(bits, np.int32, scores), _send(_MASKS, np.float32, scores))
        scores += masks.flatten(1)[:, :width]
    for row, sampler in enumerate(samplers):
        if sampler.processors is not None:
            scores[row] = sampler.processors(_send([sampler.ids], np.int64, scores), scores[row : row + 1])[0]
    return scores


def _sample(scores: torch.Tensor, samplers: Sequence[Sampler]) -> torch.Tensor:
    temperatures = _send([[max(sampler.temperature, _MIN_TEMPERATURE)] for sampler in samplers], np.float32, scores)
    scores = (scores - scores.amax(1, keepdim=True)) / temperatures  # shifted, so that nothing overflows
    width = scores.shape[1]
    narrowed = [row for row, sampler in enumerate(samplers) if sampler.top_p < 1 or 0 < sampler.top_k < width]
    if narrowed:
        rows = _send(narrowed, np.int64, scores)
        scores.index_copy_(0, rows, _narrow(scores[rows], [samplers[row] for row in narrowed]))
    return draw(scores.softmax(1), [sampler.random for sampler in samplers])


def _narrow(scores: torch.Tensor, samplers: Sequence[Sampler]) -> torch.Tensor:
    """Applies top-k and then top-p, as transformers does. Tokens that tie with the last one kept are kept too."""
    width = scores.shape[1]
    kth = [[width - sampler.top_k if 0 < sampler.top_k < width else 0] for sampler in samplers]
    # numpy sorts many times faster than torch on a CPU.
    ascending = torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values
    lowest = ascending.gather(1, _send(kth, np.int64, scores))
    mass_below = ascending.masked_fill(ascending < lowest, -torch.inf).softmax(1).cumsum(1)
    outside = mass_below <= _send([[1 - sampler.top_p] for sampler in samplers], np.float32, scores)
    lowest = lowest.maximum(ascending.gather(1, outside.sum(1, keepdim=True).clamp(max=width - 1)))
    return scores.masked_fill(scores < lowest, -torch.inf)


def _send(values: Any, dtype: type, beside: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, dtype)).to(beside.device, non_blocking=True)
