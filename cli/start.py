"""`v2serve start`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option, echo

from v2serve.archives.torchserve_settings import SETTINGS, Place, Verdict
from v2serve.server.options import Options, StartError


class EngineName(StrEnum):
    embedded = "embedded"
    torchserve = "torchserve"


LogLevel = StrEnum("LogLevel", ["debug", "info", "warning", "error"])
LogFormat = StrEnum("LogFormat", ["text", "json"])


def _of_torchserve(*names: str) -> Any:
    """A flag that the table of TorchServe's settings ignores or refuses."""
    setting = SETTINGS[Place.FLAG][names[0]]

    def check(value: Any) -> Any:
        if value and setting.verdict is Verdict.REFUSED:
            raise StartError(f"{names[0]} is refused: {setting.note}")
        if value and isinstance(value, str):
            echo(f"ignoring {' and '.join(names)}: {setting.note}", err=True)
        return value

    return Option(*names, hidden=True, callback=check)


def start(
    context: Context,
    model_store: Annotated[
        Path | None, Option(help="A folder of models, or one model.  [default: model_store]")
    ] = None,
    ts_config: Annotated[
        Path | None, Option(help="TorchServe's config.properties, with its tokens. TS_CONFIG_FILE outranks it.")
    ] = None,
    engine: Annotated[EngineName, Option(help="What runs the models.")] = EngineName.embedded,
    host: Annotated[str | None, Option(help="[default: 127.0.0.1]")] = None,
    http_port: Annotated[int | None, Option(min=0, max=65535, help="[default: 8080]")] = None,
    grpc_port: Annotated[int | None, Option(min=0, max=65535, help="[default: 8081]")] = None,
    metrics_port: Annotated[int | None, Option(min=0, max=65535, help="[default: 8082]")] = None,
    model_control: Annotated[
        bool, Option("--model-control", help="Let clients load and unload the store's models.")
    ] = False,
    workers: Annotated[int | None, Option(min=1, help="Workers for each model, whatever its own settings say.")] = None,
    max_request_bytes: Annotated[int | None, Option(min=1, help="After decompression.  [default: 64 MiB]")] = None,
    max_queue_bytes: Annotated[
        int | None, Option(min=1, help="For each model.  [default: 1 GiB, or a quarter of the memory if less]")
    ] = None,
    drain_delay: Annotated[float, Option(min=0, max=20, help="Seconds to keep accepting after SIGTERM.")] = 1.0,
    max_request_strings: Annotated[int | None, Option(min=1, help="In one request.  [default: 131072]")] = None,
    max_request_tensors: Annotated[int | None, Option(min=1, help="In one request.  [default: 1024]")] = None,
    max_connections: Annotated[
        int | None,
        Option(min=1, help="On all ports; past it, idle ones are closed.  [default: what the file limit allows]"),
    ] = None,
    management_port: Annotated[
        int | None, Option(min=0, max=65535, help="For TorchServe's management API.  [default: 8081]")
    ] = None,
    models: Annotated[
        list[str] | None, Option(help="Load only these, each FILE.mar or NAME=FILE.mar.  [default: all]")
    ] = None,
    more_models: Annotated[list[str] | None, Argument(hidden=True)] = None,
    enable_model_api: Annotated[bool, Option("--enable-model-api", help="As enable_model_api=true.")] = False,
    api_key_file: Annotated[
        Path | None, Option(help="One key a line. Every call but a probe then needs Authorization: Bearer KEY.")
    ] = None,
    admin_key_file: Annotated[Path | None, Option(help="The keys for calls that load, unload or scale.")] = None,
    tls_cert_file: Annotated[Path | None, Option(help="In PEM. REST and gRPC then speak only TLS.")] = None,
    tls_key_file: Annotated[Path | None, Option(help="[default: the certificate's file]")] = None,
    tls_client_ca_file: Annotated[
        Path | None, Option(help="Take only clients whose certificate this has signed.")
    ] = None,
    cors_origin: Annotated[list[str] | None, Option(help="Let web pages of this origin, or of *, call it.")] = None,
    log_level: Annotated[LogLevel, Option(case_sensitive=False)] = LogLevel.info,
    log_format: Annotated[LogFormat, Option(case_sensitive=False)] = LogFormat.text,
    access_log: Annotated[bool, Option("--access-log", help="Log a line for each call.")] = False,
    disable_token_auth: Annotated[
        bool, Option("--disable-token-auth", "--dt", help="As disable_token_authorization=true.")
    ] = False,
    state_dir: Annotated[
        Path | None, Option(help="Where rollbacks and other changes are kept.  [default: the user's state folder]")
    ] = None,
    no_config_snapshots: Annotated[
        bool, Option("--ncs", "--no-config-snapshots", help="Ignore the kept changes, and keep no new ones.")
    ] = False,
    parent_socket: Annotated[int | None, Option(hidden=True)] = None,
    foreground: Annotated[bool, _of_torchserve("--foreground", "--start")] = False,
    stop: Annotated[bool, _of_torchserve("--stop")] = False,
    show_version: Annotated[bool, _of_torchserve("--version", "-v")] = False,
    plugins_path: Annotated[str, _of_torchserve("--plugins-path", "--ppath")] = "",
    workflow_store: Annotated[str, _of_torchserve("--workflow-store")] = "",
    log_config: Annotated[str, _of_torchserve("--log-config", "--cpp-log-config")] = "",
) -> None:
    """Serve the store's models over REST and gRPC."""
    from v2serve.server.app import serve  # the other commands should not wait for its imports

    if more_models and not models:  # TorchServe's --models takes several
        raise BadParameter(f"unexpected argument {more_models[0]!r}")
    (context.obj or serve)(  # `v2serve serve` takes these flags, and then the options
        Options(
            model_store=model_store,
            ts_config=ts_config,
            engine=engine.value,
            host=host,
            http_port=http_port,
            grpc_port=grpc_port,
            metrics_port=metrics_port,
            model_control=model_control,
            workers=workers,
            max_request_bytes=max_request_bytes,
            max_queue_bytes=max_queue_bytes,
            max_request_strings=max_request_strings,
            max_request_tensors=max_request_tensors,
            max_connections=max_connections,
            drain_delay=drain_delay,
            management_port=management_port,
            models=",".join([*models, *(more_models or ())]) if models else None,
            enable_model_api=enable_model_api,
            disable_token_auth=disable_token_auth,
            state_dir=state_dir,
            no_config_snapshots=no_config_snapshots,
            api_key_file=api_key_file,
            admin_key_file=admin_key_file,
            tls_cert_file=tls_cert_file,
            tls_key_file=tls_key_file,
            tls_client_ca_file=tls_client_ca_file,
            cors_origins=tuple(cors_origin or ()),
            log_level=log_level.value,
            log_format=log_format.value,
            access_log=access_log,
            parent_socket=parent_socket,
            wait_for_store=os.environ.get("MODEL_INIT_MODE") == "async",
        )
    )
