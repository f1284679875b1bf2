"""Beam search: transformers' `generate` on one row at a time, paused after each token so that other rows go on."""

from collections.abc import Callable, Generator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from v2serve.envelopes.outputs import from_torch
from v2serve.handlers.ready_made.saved_generation import RowConfig

from .detokenizer import Vocabulary
from .generations import NO_STEP, Generation, OutputBuilder, Step
from .sampling import log_probabilities
from .static_batches import pausing

# A token's text depends on no more than this many before it.
_CONTEXT_TOKENS = 8


class _SeededDraws(torch.overrides.TorchFunctionMode):
    """`generate` takes no generator, and the process's random stream belongs to the host program."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.multinomial:
            return func(*args, **(kwargs or {}), generator=self._generator)
        return func(*args, **(kwargs or {}))


class Beams:
    """The best beam is known only when the search ends. Its tokens are then given out, one in each step."""

    def __init__(self, builder: OutputBuilder, vocabulary: Vocabulary) -> None:
        self._builder = builder
        self._vocabulary = vocabulary
        self.searches: dict[int, Generator[Step, None, None]] = {}

    def add(self, generation: Generation, row: RowConfig, seed: int, stops: tuple[str, ...]) -> None:
        self.searches[generation.id] = self._steps(generation, row, seed, stops)

    def leave(self, rows: list[int]) -> None:
        for row_id in self.searches.keys() & rows:
            self.searches.pop(row_id).close()

    def step(self) -> Step:
        return next(next(iter(self.searches.values())))

    def _steps(
        self, generation: Generation, row: RowConfig, seed: int, stops: tuple[str, ...]
    ) -> Generator[Step, None, None]:
        search = pausing(partial(self._generate, row, seed, stops, generation.sampler.alternatives is not None))
        try:
            result = next(search)
            while isinstance(result, torch.Tensor):
                if result.isnan().any():
                    yield self._output(generation, [torch.tensor([0]), torch.tensor([torch.nan])])
                yield NO_STEP
                result = search.send(True)
        finally:
            search.close()
        tokens = result.sequences[0, len(row.start) :]
        if int(tokens[-1]) not in generation.end_tokens:
            generation.budget = len(tokens)
        for place, token in enumerate(tokens.split(1)):
            chosen = [token, torch.zeros(1)]
            if generation.sampler.alternatives is not None:
                logits = result.logits[place][result.beam_indices[0, place]]
                chosen += log_probabilities(logits[None], token, generation.sampler.alternatives)
            yield self._output(generation, chosen)

    def _output(self, generation: Generation, chosen: list[torch.Tensor]) -> Step:
        return self._builder.build([generation], [from_torch(tensor) for tensor in chosen])

    def _generate(
        self, row: RowConfig, seed: int, stops: tuple[str, ...], with_logits: bool, pause: Callable[[Any], Any]
    ) -> None:
        """Pauses with each step's scores, and last with the result."""

        def wait(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            pause(scores)
            return scores

        ids = torch.tensor([row.prompt], device=row.model.device)
        row.config.return_dict_in_generate, row.config.output_logits = True, with_logits
        with _SeededDraws(ids.device, seed) if row.config.do_sample else nullcontext():
            result = row.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                generation_config=row.config,
                logits_processor=[*row.penalties, wait],
                stopping_criteria=[partial(self._have_stopped, row.start, stops)] if stops else None,
            )
        pause(result)

    def _have_stopped(self, start: list[int], stops: tuple[str, ...], ids: torch.Tensor, scores: Any) -> torch.Tensor:
        """A stop string ends a beam, so that what would follow it does not count in the beam's score."""
        decode, before = self._vocabulary.decode, start[-_CONTEXT_TOKENS:]
        texts = [decode(before + beam).removeprefix(decode(before)) for beam in ids[:, len(start) :].tolist()]
        return torch.tensor([any(stop in text for stop in stops) for text in texts], device=ids.device)
