"""What `v2serve start` was told."""

from dataclasses import dataclass
from pathlib import Path

LOOPBACK = "127.0.0.1"
STATUS_PATH = "/v2serve/status"


class StartError(Exception):
    """The server cannot start. The message is one line for the operator."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a value to `config.properties`, and then to the default."""

    model_store: Path | None = None
    workflow_store: Path | None = None
    ts_config: Path | None = None
    engine: str = "embedded"
    host: str | None = None
    http_port: int | None = None
    grpc_port: int | None = None
    metrics_port: int | None = None
    model_control: bool = False
    workers: int | None = None
    required_gpus: int | None = None
    install_requirements: bool = False
    max_memory: int | None = None
    max_gpu_memory: int | None = None
    max_request_bytes: int | None = None
    max_queue_bytes: int | None = None
    max_request_strings: int | None = None
    max_request_tensors: int | None = None
    max_connections: int | None = None
    drain_delay: float = 1.0
    stream_grace: float = 60.0
    wait_for_store: bool = False
    management_port: int | None = None
    models: str | None = None
    """The models to load, in the syntax of `load_models`."""
    enable_model_api: bool = False
    disable_token_auth: bool = False
    state_dir: Path | None = None
    no_config_snapshots: bool = False
    """With --ncs, what operators chose is neither read nor written."""
    api_key_file: Path | None = None
    admin_key_file: Path | None = None
    tls_cert_file: Path | None = None
    tls_key_file: Path | None = None
    tls_client_ca_file: Path | None = None
    cors_origins: tuple[str, ...] = ()
    refuses_web_pages: bool = False
    log_level: str = "info"
    log_format: str = "text"
    access_log: bool = False
    parent_socket: int | None = None
    """The descriptor on which `v2serve.serve` is told the addresses. The server stops when its other end closes."""


@dataclass(frozen=True)
class Management:
    """Where TorchServe's management API answers."""

    roles: tuple[str, ...] = ()
    host: str = LOOPBACK
    """TorchServe would answer only there, though the port may be bound more widely, for gRPC."""
    is_elsewhere_too: bool = False
    """True if no address was set. On other hosts the API can then read, and make changes under --model-control."""
