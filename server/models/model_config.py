"""A model's settings as Triton's model configuration."""

from typing import Any

from v2serve.envelopes.messages import TensorMetadata

from .model import Model

# Even a model that streams answers a plain call.
ALWAYS = {"platform": "pytorch", "backend": "python", "model_transaction_policy": {"decoupled": False}}


def config_of(model: Model) -> dict[str, Any]:
    """If the model batches, `dims` leave out the axis of rows."""
    instance = model.loaded()
    info, plan, workers = instance.pool.info, instance.plan, model.workers
    gpus = sorted({gpu for gpu in plan.gpu_ids if gpu is not None and info.device != "cpu"})

    def tensor(spec: TensorMetadata) -> dict[str, Any]:
        datatype = "STRING" if spec["datatype"] == "BYTES" else spec["datatype"]
        return {"name": spec["name"], "data_type": f"TYPE_{datatype}", "dims": spec["shape"][info.batched :]}

    batching = {
        "max_queue_delay_microseconds": 1000 * plan.delay_ms,
        "priority_levels": plan.priority_levels,
        "default_priority_level": plan.default_priority,
        "default_queue_policy": {"allow_timeout_override": plan.takes_timeout, "max_queue_size": plan.queue_size},
    }
    group = {"kind": "KIND_GPU" if gpus else "KIND_CPU", "count": -(-workers // (len(gpus) or 1)), "gpus": gpus}
    config: dict[str, Any] = {
        "name": model.name,
        **ALWAYS,
        "max_batch_size": min(plan.batch_size, info.max_rows or plan.batch_size) if info.batched else 0,
        "input": [
            tensor(spec) | {"format": "FORMAT_NONE", "optional": spec["name"] in info.optional} for spec in info.inputs
        ],
        "output": list(map(tensor, info.outputs)),
        "instance_group": [group],
    }
    if model.source.version_policy:
        config["version_policy"] = model.source.version_policy
    if info.sessions:  # Triton's configuration has one of these two sections
        oldest = {
            "max_candidate_sequences": plan.session_limits.most,
            "max_queue_delay_microseconds": 1000 * plan.delay_ms,
        }
        idle = round(plan.session_limits.idle_seconds * 1e6)
        config["sequence_batching"] = {"max_sequence_idle_microseconds": idle, "oldest": oldest}
    elif info.batched:
        config["dynamic_batching"] = batching
    return config
