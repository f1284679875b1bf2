"""The KV cache under real models: its limits, preemption, reused prefixes, and the same bits through all of them."""

import json
import random
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers

from support.exactness import assert_same, checked_claim
from support.paged_attention import paged_attention_on_the_cpu
from support.tiny_models import tiny_decoder
from v2serve.common.archive_info import INFO_FILE, ArchiveInfo
from v2serve.common.worker_config import WorkerConfig
from v2serve.envelopes import V2Error
from v2serve.handlers.ready_made.generation import attention
from v2serve.handlers.ready_made.generation.attention import BlockwiseAttention, Span, TiledAttention
from v2serve.handlers.ready_made.generation.handler import GenerationHandler
from v2serve.handlers.ready_made.generation.scheduler import Scheduler
from v2serve.handlers.testing import Harness

# With these heads and two layers, a megabyte holds 256 tokens in FP32.
WIDE_HEADS = {"head_dim": 128, "eos_token_id": None}
ARCHITECTURES = {
    "Llama": {
        **WIDE_HEADS,
        "hidden_size": 264,
        "num_attention_heads": 6,
        "intermediate_size": 300,
        "dtype": "bfloat16",
    },
    "Qwen3": {**WIDE_HEADS, "num_attention_heads": 2, "intermediate_size": 24},
    "Gemma3Text": {**WIDE_HEADS, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
}


def ask(ids, count=4, **parameters):
    parameters |= {"max_tokens": count, "prompt_format": "token_ids", "logprobs": True, "cached_tokens": True}
    return {"inputs": {"text": [json.dumps(ids)]}, "parameters": parameters}


def made_up_ids(seed, count):
    return random.Random(seed).choices(range(4, 270), k=count)


def said(outputs):
    return [json.loads(token)["id"] for token in outputs["tokens"][0]]


def cached(harness, ids, **parameters):
    return harness.infer(**ask(ids, **parameters))["cached_tokens"].item()


@pytest.fixture
def preempted(monkeypatch):
    """The rows that have given up their blocks."""
    rows, next_step = set(), Scheduler.next_step

    def watched(scheduler):
        step = next_step(scheduler)
        rows.update(row for row in scheduler.rows.values() if row.has_started and not row.blocks)
        return step

    monkeypatch.setattr(Scheduler, "next_step", watched)
    return rows


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_decoder(tmp_path_factory.mktemp("llama"), max_position_embeddings=4200, eos_token_id=None)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny_decoder(tmp_path_factory.mktemp("wide"), **WIDE_HEADS, initializer_range=0.1)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_same_bits_alone_in_a_batch_from_a_cached_prefix_and_after_preemption(tmp_path, architecture, preempted):
    folder, pick = tiny_decoder(tmp_path, architecture, **ARCHITECTURES[architecture]), random.Random(architecture)
    plain = Harness(GenerationHandler, folder, {"handler": {"prefix_cache": False, "prompt_piece": 999}})
    small = Harness(GenerationHandler, folder, {"handler": {"cache_mb": 1, "prompt_piece": pick.randint(5, 50)}})
    is_exact = checked_claim(small.handler.runtime_settings.equal_to_the_bit)
    prompts, reused = [made_up_ids("system", pick.choice([0, 40])) + made_up_ids(n, 1 + 7 * n) for n in range(5)], 0
    for _ in range(2):  # the second turn's prompts hold the first's answers
        options = [pick.choice([{}, {"temperature": 1.5, "seed": 5}]) for _ in prompts]
        requests = [ask(ids, pick.randint(36, 48), **more) for ids, more in zip(prompts, options, strict=True)]
        for ids, request, result in zip(prompts, requests, small.infer_batch(requests), strict=True):
            alone = plain.infer(**request)
            assert said(result.outputs) == said(alone) and alone["cached_tokens"] == 0
            assert_same(result.outputs["logprobs"], alone["logprobs"], is_exact)
            reused += result.outputs["cached_tokens"].item()
            ids += [*said(alone), 7, 8]
        prompts.reverse()
    assert reused and preempted


def test_a_model_whose_bits_depend_on_the_batch_is_served_and_says_so(llama, monkeypatch):
    plain = attention.scaled_dot_product_attention
    monkeypatch.setattr(
        attention, "scaled_dot_product_attention", lambda q, *rest, scale: plain(q, *rest) * (1 + 1e-7 * q.shape[2])
    )
    harness = Harness(GenerationHandler, llama)
    assert harness.handler.lm.pool and harness.handler.runtime_settings.equal_to_the_bit is False


def test_a_prompt_and_its_answer_fill_the_models_context(llama):
    harness, ids = Harness(GenerationHandler, llama), made_up_ids(0, 4200)
    answer = harness.infer(**ask(ids[:4197], 10**9))
    assert (answer["completion_tokens"], answer["finish_reason"]) == (3, "length")
    logits = transformers.AutoModelForCausalLM.from_pretrained(llama)(torch.tensor([ids[:4197]])).logits[0, -1]
    np.testing.assert_allclose(answer["logprobs"][0, 0], logits.log_softmax(0).max().item(), atol=1e-3)
    assert harness.infer(**ask(ids[:3], 260))["completion_tokens"] == 260
    with pytest.raises(V2Error, match="4199") as refusal:
        harness.infer(**ask(ids))
    assert "setting" not in refusal.value.message


@pytest.mark.parametrize(
    ("setting", "value", "limit", "count"), [("cache_mb", 1, 256, 1), ("max_prompt_tokens", 9, 9, 4)]
)
def test_a_limit_of_ours_names_its_setting(wide, setting, value, limit, count):
    harness = Harness(GenerationHandler, wide, {"handler": {setting: value}})
    assert harness.infer(**ask(made_up_ids(0, limit)))["completion_tokens"] == count
    with pytest.raises(V2Error, match=f"{limit}.*{setting}"):
        harness.infer(**ask(made_up_ids(0, limit + 1)))


@pytest.mark.parametrize(("gpu_id", "tokens"), [(None, 2048), (0, 512)])
def test_the_default_cache_follows_the_memory_budget(tmp_path, request, wide, gpu_id, tokens):
    """On a CPU it still holds the context, as only what is used takes memory."""
    folder = shutil.copytree(wide, tmp_path / "model")
    (folder / INFO_FILE).write_text(ArchiveInfo("generation", serving=WorkerConfig(memory_bytes=6 << 20)).dumps())
    if gpu_id is not None:
        request.getfixturevalue("stand_in")
    pool = Harness(GenerationHandler, folder, gpu_id=gpu_id).handler.lm.pool
    assert pool.blocks * pool.block_size == tokens


def test_whole_blocks_of_a_prompt_and_of_its_answer_are_reused_under_one_salt(llama):
    harness, ids = Harness(GenerationHandler, llama), made_up_ids(0, 48)
    answer = said(harness.infer(**ask(ids, 20)))
    assert cached(harness, ids) == 32  # the last token is always read
    assert cached(harness, [*ids, *answer, 5]) == 64
    assert cached(harness, [*ids[:20], 5, *ids[21:]]) == 16
    assert cached(harness, ids[16:]) == 0
    assert [cached(harness, ids, cache_salt=salt) for salt in ("a", "b", "a")] == [0, 0, 32]


def test_requests_that_arrive_together_compute_their_common_prefix_once(llama):
    results = Harness(GenerationHandler, llama).infer_batch([ask([*made_up_ids(0, 320), 4 + n]) for n in range(4)])
    assert [result.outputs["cached_tokens"].item() for result in results] == [0, 320, 320, 320]


def test_blocks_that_a_nan_has_spoilt_are_not_reused(llama):
    harness, ids = Harness(GenerationHandler, llama), made_up_ids(0, 40)
    with torch.inference_mode():
        harness.handler.lm.model.get_input_embeddings().weight[3] = torch.nan
    with pytest.raises(V2Error, match="not finite"):
        harness.infer(**ask([*ids, 3]))
    assert np.isfinite(harness.infer(**ask(ids))["logprobs"]).all()


@pytest.mark.parametrize("kind", [TiledAttention, BlockwiseAttention])
def test_one_long_row_does_not_make_the_short_ones_read_more(kind, monkeypatch):
    spans = [Span(range(1, 257), 4089, 1), *(Span([257 + 3 * n, 258 + 3 * n, 259 + 3 * n], 39, 1) for n in range(127))]
    keys, read, select = torch.full((640 * 16, 1, 8), torch.nan), [], torch.Tensor.index_select
    for span in spans:
        keys[span.cells(np.arange(span.end), 16)] = 1.0
    monkeypatch.setattr(
        torch.Tensor,
        "index_select",
        lambda pool, dim, at: (pool is keys and read.append(len(at))) or select(pool, dim, at),
    )
    attend = kind().bind(spans, [torch.tensor(table) for table in kind().tables(spans)])
    assert torch.allclose(attend(torch.ones(128, 2, 8), keys, keys.clone(), None, None), torch.ones(()))
    assert sum(read) <= 2 * sum(span.end for span in spans)


def require_the_cpus_log_probabilities(harness, folder, requests, tolerance):
    """Each answer is scored by transformers, as rounding may choose another token than the CPU would."""
    results, model = harness.infer_batch(requests), transformers.AutoModelForCausalLM.from_pretrained(folder)
    for request, result in zip(requests, results, strict=True):
        ids, answer = json.loads(request["inputs"]["text"][0]), said(result.outputs)
        scores = model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1].detach().log_softmax(1)
        np.testing.assert_allclose(result.outputs["logprobs"][0], scores[range(len(answer)), answer], atol=tolerance)
    return [result.outputs["cached_tokens"].item() for result in results]


@pytest.mark.parametrize(("precision", "block"), [("fp32", 16), ("fp16", 256)])
def test_preemption_and_prefixes_on_a_gpu(gpu, wide, caplog, preempted, precision, block):
    """In half precision this runs torch's paged attention. The cache holds 512 tokens, or twice that in half."""
    with nullcontext() if torch.cuda.is_available() else paged_attention_on_the_cpu():
        harness = Harness(GenerationHandler, wide, {"precision": precision, "handler": {"cache_mb": 2}}, gpu)
        assert (
            harness.handler.lm.pool.block_size == block and harness.handler.runtime_settings.equal_to_the_bit is False
        )
        # The long rows each need one more block after two tokens, and there is only one.
        lengths = {"fp32": (254, 238), "fp16": (510, 254)}[precision]
        requests = [ask(made_up_ids(length, length), 5) for length in lengths]
        assert require_the_cpus_log_probabilities(harness, wide, requests, 2e-2) == [0, 0] and preempted
        assert require_the_cpus_log_probabilities(harness, wide, requests[:1], 2e-2)[0] >= block
    assert "running without" not in caplog.text


def test_a_paged_kernel_that_is_wrong_is_not_used(stand_in, wide, caplog):
    with paged_attention_on_the_cpu(pages_in_order=True):
        harness = Harness(GenerationHandler, wide, {"precision": "fp16"}, 0)
    assert "running without paged attention: its result differs" in caplog.text
    require_the_cpus_log_probabilities(harness, wide, [ask(made_up_ids(0, 20), 3)], 2e-2)
