"""Every setting of TorchServe 0.12, and what v2serve does with it: follow it, ignore it as harmless, or refuse it.

The readers of `config.properties`, of the model's YAML and of the flags go by this table.
`make docs` writes docs/torchserve-settings.md from it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from v2serve.common.settings import truth, whole_number, word


class Place(StrEnum):
    PROPERTIES = "config.properties"
    MODEL = "The model's YAML"
    ENTRY = "A model's entry in `models` or `model_snapshot`"
    FLAG = "Flags"
    VARIABLE = "Environment variables"


class Verdict(StrEnum):
    FOLLOWED = "followed"
    IGNORED = "ignored"
    REFUSED = "refused"


def _is_empty(value: Any) -> bool:
    return not value


@dataclass(frozen=True)
class Setting:
    names: list[str]
    verdict: Verdict
    note: str
    """What a followed setting does, why an ignored one is harmless, or the cure for a refused one."""
    form: Literal["text", "count", "switch"] = "text"
    least: int = 0
    """The lowest value of a count."""
    is_deployment: bool = False
    """KServe's runtime decides it, so it is ignored in a file that is found in the store."""
    is_harmless: Callable[[Any], bool] = _is_empty
    """Whether a value of a refused setting asks only for what v2serve does anyway."""


def _followed(names: str, meaning: str, **details: Any) -> Setting:
    return Setting(names.split(), Verdict.FOLLOWED, meaning, **details)


def _count(names: str, meaning: str, least: int = 0) -> Setting:
    return _followed(names, meaning, form="count", least=least)


def _switch(names: str, meaning: str, **details: Any) -> Setting:
    return _followed(names, meaning, form="switch", **details)


def _ignored(names: str, reason: str) -> Setting:
    return Setting(names.split(), Verdict.IGNORED, reason)


def _refused(names: str, cure: str, unless: Callable[[Any], bool] = _is_empty) -> Setting:
    return Setting(names.split(), Verdict.REFUSED, cure, is_harmless=unless)


def _is_off(value: Any) -> bool:
    return truth(value) is False


def _is_one_process(value: Any) -> bool:
    return whole_number(value) in (0, 1)


def _starts_one_process(section: Any) -> bool:
    return isinstance(section, dict) and all(_is_one_process(section.get(k, 1)) for k in ("nproc-per-node", "nnodes"))


_PLUGINS = "Java plugins cannot run here, and one may decide who can call. Remove it, and use --api-key-file for keys"
_ONE_PROCESS = "a model runs in one process here. Remove it if the model fits one device, or keep it on TorchServe"
_LOGS = "the log goes to standard error, as --log-level and --log-format say"
_PARALLEL_LEVEL = _refused("parallelLevel", _ONE_PROCESS, unless=_is_one_process)

TABLE: dict[Place, list[Setting]] = {
    Place.PROPERTIES: [
        _followed("model_store", "the folder of models", is_deployment=True),
        _followed(
            "load_models", "which models to load. Without it, all in the store are loaded; TorchServe loads none"
        ),
        _followed("model_snapshot", "which models to load, with settings that outrank their YAML"),
        _followed("models", "settings by model and version, which the model's YAML outranks"),
        _followed(
            "inference_address management_address metrics_address",
            "where each API listens, and whether with TLS. A unix socket is refused, unless a flag gives a port",
            is_deployment=True,
        ),
        _followed("grpc_inference_address grpc_inference_port", "where gRPC listens", is_deployment=True),
        _switch("enable_grpc_ssl", "TLS for gRPC. Without it, gRPC follows inference_address", is_deployment=True),
        _followed(
            "certificate_file private_key_file",
            "the certificate and its key, in PEM. TLS without them is refused: no certificate is made up",
            is_deployment=True,
        ),
        _switch("disable_token_authorization", "unless it is true, a file that is named turns on TorchServe's tokens"),
        _followed("token_expiration_min", "how many minutes a token lasts"),
        _switch("enable_model_api", "lets callers change models at the management address", is_deployment=True),
        _followed(
            "cors_allowed_origin cors_allowed_methods cors_allowed_headers", "which web pages may call, and with what"
        ),
        _followed("blacklist_env_vars", "a pattern of the environment variables that handlers are not given"),
        _switch("enable_envvars_config", "lets TS_* variables outrank the file"),
        _followed("service_envelope", "kservev2, kserve, json or body, on /predictions. Any other is refused"),
        _switch("decode_input_request", "if false, a handler gets every body as bytes"),
        _followed(
            "ts_header_key_sequence_id ts_header_key_sequence_start ts_header_key_sequence_end",
            "the headers that name a session, and mark its start and its end",
        ),
        _switch("install_py_dep_per_model", "installs an archive's requirements, outside the store"),
        _count("max_request_size max_response_size", "the largest request and reply, in bytes", least=1),
        _count("job_queue_size", "how many requests may wait for a model", least=1),
        _count("number_of_gpu", "how many GPUs may be used"),
        _count(
            "default_workers_per_model default_response_timeout default_startup_timeout",
            "defaults for the model's YAML",
        ),
        _switch("enable_metrics_api", "if false, no metrics are served"),
        _followed("metrics_config", "which of TorchServe's and the handlers' metrics are exported"),
        _switch("model_metrics_auto_detect", "whether a handler's unlisted metrics are exported"),
        _switch("disable_system_metrics", "if true, the host's gauges are not exported"),
        _followed(
            "keystore",
            "refused where TLS is asked for, as only PEM is read: convert it with openssl pkcs12",
            is_deployment=True,
        ),
        _refused("plugins_path", _PLUGINS),
        _refused(
            "ipex_enable ipex_gpu_enable",
            "Intel's extension is not applied here. Remove it, or call ipex.optimize in the handler",
            unless=_is_off,
        ),
        _refused(
            "limit_max_image_pixels",
            "handlers are always told to keep Pillow's limit. Remove it, and set PIL.Image.MAX_IMAGE_PIXELS in the "
            "handler that needs larger images",
            unless=lambda value: word(value) == "true",
        ),
        _ignored("keystore_pass keystore_type", "no keystore is read"),
        _ignored("allowed_urls use_env_allowed_urls", "no URL is ever fetched: only the store's models are loaded"),
        _ignored("default_service_handler", "an archive that names no handler is refused at load"),
        _followed("workflow_store", "the folder of workflows. The default is the model store", is_deployment=True),
        _ignored(
            "grpc_management_address grpc_management_port grpc_management_max_connection_age_ms "
            "grpc_management_max_connection_age_grace_ms",
            "TorchServe's management API is not served over gRPC",
        ),
        _ignored(
            "grpc_inference_max_connection_age_ms grpc_inference_max_connection_age_grace_ms",
            "a connection is not closed for its age, and a token is checked at each call",
        ),
        _ignored("ts_open_inference_protocol", "V2 is always served, to the callers that may infer"),
        _ignored("metrics_mode metrics_format", "metrics are never logged: they are served at the metrics address"),
        _ignored("metric_time_interval system_metrics_cmd", "the host's gauges are read at each scrape"),
        _ignored("unregister_model_timeout", "a model that is unregistered first answers the requests that it has"),
        _ignored("cpu_launcher_enable cpu_launcher_args", "it changes only speed. Workers share the cores as threads"),
        _ignored(
            "vmargs number_of_netty_threads netty_client_threads use_native_io io_ratio prefer_direct_buffer",
            "it tunes TorchServe's Java process",
        ),
        _ignored("initial_worker_port initial_distribution_port", "workers are reached through no port"),
        _ignored("debug async_logging cpp_log_config", _LOGS),
        _ignored("model_server_home python version tsConfigFile", "it describes TorchServe's own installation"),
    ],
    Place.MODEL: [
        _count("minWorkers maxWorkers", "how many workers the model has"),
        _count("batchSize", "the most requests in a batch", least=1),
        _count("maxBatchDelay", "how many ms a batch may wait to fill"),
        _count("responseTimeout startupTimeout", "how many seconds a batch and a load may take", least=1),
        _count("clientTimeoutInMills", "a deadline for each request"),
        _count("jobQueueSize", "how many requests may wait", least=1),
        _followed("deviceType deviceIds", "the CPU, or which GPUs. With no GPU the model runs on the CPU"),
        _followed("handler pt2 micro_batching dali deepspeed pippy", "given to the handler, like any other section"),
        _switch("sequenceBatching", "a session's requests go to one worker, in order"),
        _switch("continuousBatching", "the handler is called for each step, until its stopping_criteria end a request"),
        _count("maxNumSequence", "how many sessions may be open"),
        _count("sequenceMaxIdleMSec sequenceTimeoutMSec", "how many ms a session may be idle, and open"),
        _count("maxSequenceJobQueueSize", "how many requests of one session may wait"),
        _refused(
            "asyncCommunication",
            "a handler's coroutines are not awaited here. Make the handler synchronous and remove it, or keep the "
            "model on TorchServe",
            unless=_is_off,
        ),
        _refused("parallelType", _ONE_PROCESS, unless=lambda value: word(value) in ("", "none")),
        _PARALLEL_LEVEL,
        _refused("torchrun", _ONE_PROCESS, unless=_starts_one_process),
        _ignored("useJobTicket", "a request waits for a busy worker, and gets the same answer. See jobQueueSize"),
        _ignored("useVenv", "each model's requirements are installed apart from the others' anyway"),
        _ignored("maxRetryTimeoutInSec", "a worker that fails to load is tried again for as long as the server runs"),
    ],
    Place.ENTRY: [
        _followed("marName defaultVersion", "in a snapshot, the archive, and whether its version is the default"),
        _count("minWorkers maxWorkers batchSize maxBatchDelay responseTimeout startupTimeout", "as in the YAML"),
        _refused(
            "sequenceBatching continuousBatching", "it counts only in the model's YAML. Move it there", unless=_is_off
        ),
        _PARALLEL_LEVEL,
        _refused(
            "runtimeType",
            "only Python handlers run here. Keep a C++ model on TorchServe",
            unless=lambda value: word(value) in ("python", "python3"),
        ),
    ],
    Place.FLAG: [
        _followed("--ts-config", "names the config.properties"),
        _followed("--model-store --models", "as model_store and load_models. --models also replaces a model_snapshot"),
        _followed("--disable-token-auth --dt --enable-model-api", "as their keys, set to true"),
        _followed("--no-config-snapshots --ncs", "what operators changed is neither read nor kept"),
        _refused("--plugins-path --ppath", _PLUGINS),
        _refused("--stop", "the server stays in the foreground. Send it SIGTERM"),
        _refused("--version -v", "run v2serve --version"),
        _ignored("--start --foreground", "v2serve start always starts the server, in the foreground"),
        _followed("--workflow-store", "as workflow_store"),
        _ignored("--log-config --cpp-log-config", _LOGS),
    ],
    Place.VARIABLE: [
        _followed("TS_CONFIG_FILE", "names the config.properties, and outranks --ts-config"),
        _followed("CUDA_VISIBLE_DEVICES", "which GPUs there are"),
        _followed("PYTHONPATH PATH LD_LIBRARY_PATH ENABLE_TORCH_PROFILER", "given to handlers, like any variable"),
        _followed("JAVA_HOME", "where the torchserve engine finds Java"),
        _ignored(
            "TS_REQUEST_SEQUENCE_ID TS_REQUEST_SEQUENCE_START TS_REQUEST_SEQUENCE_END",
            "a handler's context gets these headers' names from ts_header_key_sequence_id and the like",
        ),
        _ignored("LOG_LOCATION METRICS_LOCATION SM_TELEMETRY_LOG TS_BENCHMARK", _LOGS),
        _ignored("TEMP", "models are unpacked under TMPDIR, and under TEMP only if that is not set"),
        _ignored("AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_DEFAULT_REGION", "no archive is fetched from S3"),
    ],
}

SETTINGS = {place: {name: row for row in rows for name in row.names} for place, rows in TABLE.items()}
"""The table's rows, by place and name."""

_WITHOUT_A_VARIABLE = {
    *("models", "model_snapshot", "enable_envvars_config", "use_env_allowed_urls", "plugins_path", "vmargs"),
    *("use_native_io", "io_ratio", "metric_time_interval", "system_metrics_cmd", "metrics_format"),
    *("python", "version", "tsConfigFile"),
}
VARIABLES = {
    key: "TS_" + key.removeprefix("ts_").upper() for key in SETTINGS[Place.PROPERTIES] if key not in _WITHOUT_A_VARIABLE
} | {"token_expiration_min": "TS_TOKEN_EXPIRATION_TIME_MIN"}
"""The variable that outranks each key of config.properties, under enable_envvars_config."""


def counts(place: Place) -> dict[str, int]:
    """Returns the settings that are whole numbers, each with its lowest value."""
    return {name: row.least for name, row in SETTINGS[place].items() if row.form == "count"}


def check_refused(settings: Mapping[str, Any], place: Place) -> None:
    """Raises ValueError for the first setting that the table refuses."""
    for name, value in settings.items():
        row = SETTINGS[place].get(name)
        if row and row.verdict is Verdict.REFUSED and value is not None and not row.is_harmless(value):
            raise ValueError(f"{name} is refused: {row.note}")
