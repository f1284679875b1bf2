"""Running out of memory, in each form that it takes, costs neither a request that fits nor the graphs."""

import gc

import pytest
import torch

from support.affine import Affine, batch_of, check
from support.tiny_models import tiny_decoder
from v2serve.batching.retries import is_out_of_memory
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.testing import Harness

GRAPHED = {"batching": {"buckets": [2, 8], "cuda_graphs": True}}
NO_MEMORY = [
    "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported at some other API call",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    "CUDA driver error: out of memory",
    "Triton Error [CUDA]: out of memory",
    "The following operation failed in the TorchScript interpreter.\nRuntimeError: CUDA out of memory. Tried to",
]


@pytest.mark.parametrize("message", NO_MEMORY)
def test_a_request_that_fits_in_parts_is_answered(stand_in, message):
    class Small(Affine):
        def forward(self, batch):
            if batch.rows > 2:
                raise RuntimeError(message)
            return super().forward(batch)

    result = Harness(Small, gpu_id=0).infer({"x": [[n] * 4 for n in range(7)], "w": [1] * 7})
    assert result["y"].tolist() == [[2 * n] * 4 for n in range(7)]


def test_only_an_error_of_memory_or_one_that_it_led_to_counts():
    wrapped = RuntimeError("operation failed due to a previous error during capture")
    assert not is_out_of_memory(wrapped) and not is_out_of_memory(ValueError(NO_MEMORY[0]))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
    wrapped.__context__ = torch.OutOfMemoryError()
    assert is_out_of_memory(wrapped)


def is_recording(stand_in):
    return stand_in.recording is not None


def test_a_shape_that_found_no_memory_is_recorded_later_and_ever_less_often(stand_in):
    tries = []

    class Tight(Affine):
        def forward(self, batch):
            if is_recording(stand_in):
                tries.append(forward)
                if len(tries) < 3:
                    raise torch.OutOfMemoryError("CUDA out of memory")
            return super().forward(batch)

    harness, forward = Harness(Tight, settings=GRAPHED, gpu_id=0), 0
    for forward in range(55):
        check(harness.infer_batch(batch_of(2, forward)), forward)
        if forward < 2:
            gc.collect()  # the failed graph goes, and with it its pool
    assert (tries, stand_in.counts["graphs"], stand_in.counts["replays"]) == ([0, 17, 50], 1, 5)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_a_shape_that_cannot_be_recorded_leaves_the_others_their_graphs(stand_in, error):
    class Narrow(Affine):
        def forward(self, batch):
            if is_recording(stand_in) and len(batch["x"]) == 8:
                raise error("not this shape")
            return super().forward(batch)

    harness = Harness(Narrow, settings=GRAPHED, gpu_id=0)
    for start, count in enumerate([2, 8, 2, 7, 1, 2]):
        check(harness.infer_batch(batch_of(count, start)), start)
    assert (stand_in.counts["graphs"], stand_in.counts["replays"]) == (1, 4)


def test_decoding_records_again_after_it_found_no_memory(stand_in, tmp_path):
    folder, request = tiny_decoder(tmp_path), ({"text": ["the cat"]}, {"max_tokens": 24})
    expected = Harness(GenerationHandler, folder).infer(*request)
    harness, errors = Harness(GenerationHandler, folder, {}, 0), [RuntimeError(NO_MEMORY[0])]

    def fail_once(*_):
        if is_recording(stand_in) and errors:
            raise errors.pop()

    harness.handler.lm.model.register_forward_pre_hook(fail_once)
    assert harness.infer(*request)["text"] == expected["text"]
    assert not errors and stand_in.counts["replays"] > 1


@pytest.mark.gpu
def test_a_graph_is_recorded_when_the_allocators_cache_has_most_of_the_device(caplog):
    size = int(torch.cuda.mem_get_info()[0] * 0.6)

    class Large(Affine):
        def forward(self, batch):
            torch.empty(size, dtype=torch.uint8, device=self.device)
            return super().forward(batch)

    check(Harness(Large, settings=GRAPHED, gpu_id=0).infer_batch(batch_of(2)))
    assert "running without" not in caplog.text
    gc.collect()
    torch.cuda.empty_cache()
