"""`v2serve start`, and the options that `v2serve serve` shares with it."""

import os
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option, echo

from v2serve.archives.torchserve_settings import SETTINGS, Place, Verdict
from v2serve.common.sizes import read_size
from v2serve.server.options import Options, StartError

from .option_groups import option_group

BackendName = StrEnum("BackendName", ["embedded", "torchserve"])
LogLevel = StrEnum("LogLevel", ["debug", "info", "warning", "error"])
LogFormat = StrEnum("LogFormat", ["text", "json"])


def _port(api: str, default: int) -> Any:
    return Option(min=0, max=65535, help=f"The port of {api}. 0 picks a free one.  [default: {default}]")


def _limit(what: str, default: object) -> Any:
    return Option(min=1, help=f"The most {what}.  [default: {default}]")


def _size(text: str) -> Any:
    def parse(given: str) -> int:
        try:
            return read_size(given)
        except ValueError as error:
            raise BadParameter(str(error)) from None

    return Option(parser=parse, metavar="SIZE", help=text)


def _torchserve_flag(*names: str) -> Any:
    """A hidden flag that the table of TorchServe's settings ignores or refuses."""
    setting = SETTINGS[Place.FLAG][names[0]]

    def check(value: Any) -> Any:
        if value and setting.verdict is Verdict.REFUSED:
            raise StartError(f"{names[0]} is refused: {setting.note}")
        if value and isinstance(value, str):
            echo(f"ignoring {' and '.join(names)}: {setting.note}", err=True)
        return value

    return Option(*names, hidden=True, callback=check)


def server_options(
    host: Annotated[
        str | None, Option(help="The address to listen on. 0.0.0.0 lets other machines call.  [default: 127.0.0.1]")
    ] = None,
    http_port: Annotated[int | None, _port("the REST API", 8080)] = None,
    grpc_port: Annotated[int | None, _port("the gRPC API", 8081)] = None,
    metrics_port: Annotated[int | None, _port("the Prometheus metrics", 8082)] = None,
    management_port: Annotated[int | None, _port("TorchServe's management API", 8081)] = None,
    workers: Annotated[
        int | None, Option(min=1, help="How many worker processes each model gets, whatever its YAML says.")
    ] = None,
    require_gpus: Annotated[
        int | None, Option(min=0, help="Refuse to start, and say why, unless this many GPUs can be used.")
    ] = None,
    model_control: Annotated[
        bool, Option("--model-control", help="Let clients load and unload the store's models.")
    ] = False,
    install_requirements: Annotated[
        bool, Option("--install-requirements", help="Install each archive's requirements.txt with pip before it loads.")
    ] = False,
    max_memory: Annotated[
        int | None,
        _size(
            "The RAM for the server and its models, like 1500MB or 2Gi. Models that do not fit load on demand.  "
            "[default: 90% of the container's]"
        ),
    ] = None,
    max_gpu_memory: Annotated[int | None, _size("The same for each GPU.  [default: 90% of the GPU's]")] = None,
    max_request_bytes: Annotated[int | None, _limit("bytes in one request, after decompression", "64 MiB")] = None,
    max_request_strings: Annotated[int | None, _limit("strings in one request", 131072)] = None,
    max_request_tensors: Annotated[int | None, _limit("tensors in one request", 1024)] = None,
    max_queue_bytes: Annotated[
        int | None, _limit("bytes of requests that one model holds", "1 GiB, or a quarter of the memory if less")
    ] = None,
    max_connections: Annotated[
        int | None, _limit("connections on all ports. Past it, idle ones are closed", "what the file limit allows")
    ] = None,
    drain_delay: Annotated[
        float, Option(min=0, max=20, help="How many seconds to go on accepting requests after SIGTERM.")
    ] = 1.0,
    stream_grace: Annotated[
        float, Option(min=0, help="How many seconds open streams may go on after a reload, an unload or scaling down.")
    ] = 60.0,
    api_key_file: Annotated[
        Path | None,
        Option(help="A file of API keys, one on each line. All calls but probes then need Authorization: Bearer KEY."),
    ] = None,
    admin_key_file: Annotated[
        Path | None, Option(help="A file of the keys for calls that load, unload or scale models.")
    ] = None,
    tls_cert_file: Annotated[
        Path | None, Option(help="The server's certificate, in PEM. REST and gRPC then speak only TLS.")
    ] = None,
    tls_key_file: Annotated[
        Path | None, Option(help="The certificate's private key, in PEM.  [default: the certificate's file]")
    ] = None,
    tls_client_ca_file: Annotated[
        Path | None, Option(help="Accept only clients whose certificates were signed by this one.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(help="Let web pages of this origin call the server. * allows any. May be repeated.")
    ] = None,
    refuse_web_pages: Annotated[
        bool,
        Option("--refuse-web-pages", help="Refuse keyless calls from web pages on any address, as on loopback."),
    ] = False,
    log_level: Annotated[LogLevel, Option(case_sensitive=False, help="The lowest level to log.")] = LogLevel.info,
    log_format: Annotated[
        LogFormat, Option(case_sensitive=False, help="Log plain lines, or one JSON object on each line.")
    ] = LogFormat.text,
    access_log: Annotated[bool, Option("--access-log", help="Log a line for each call.")] = False,
    engine: Annotated[
        BackendName, Option(help="What runs the models: v2serve's workers, or a real TorchServe, which needs Java.")
    ] = BackendName.embedded,
    ts_config: Annotated[
        Path | None,
        Option(help="A config.properties to follow. It turns on TorchServe's tokens. TS_CONFIG_FILE outranks this."),
    ] = None,
    disable_token_auth: Annotated[
        bool, Option("--disable-token-auth", "--dt", help="Do not ask callers for TorchServe's tokens.")
    ] = False,
    enable_model_api: Annotated[
        bool, Option("--enable-model-api", help="Let callers of TorchServe's management API change models.")
    ] = False,
    no_config_snapshots: Annotated[
        bool,
        Option("--ncs", "--no-config-snapshots", help="Ignore saved rollbacks and other changes, and save no more."),
    ] = False,
    parent_socket: Annotated[int | None, Option(hidden=True)] = None,
    foreground: Annotated[bool, _torchserve_flag("--foreground", "--start")] = False,
    stop: Annotated[bool, _torchserve_flag("--stop")] = False,
    show_version: Annotated[bool, _torchserve_flag("--version", "-v")] = False,
    plugins_path: Annotated[str, _torchserve_flag("--plugins-path", "--ppath")] = "",
    log_config: Annotated[str, _torchserve_flag("--log-config", "--cpp-log-config")] = "",
) -> Options:
    return Options(
        ts_config=ts_config,
        engine=engine.value,
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        metrics_port=metrics_port,
        management_port=management_port,
        model_control=model_control,
        workers=workers,
        required_gpus=require_gpus,
        install_requirements=install_requirements,
        max_memory=max_memory,
        max_gpu_memory=max_gpu_memory,
        max_request_bytes=max_request_bytes,
        max_queue_bytes=max_queue_bytes,
        max_request_strings=max_request_strings,
        max_request_tensors=max_request_tensors,
        max_connections=max_connections,
        drain_delay=drain_delay,
        stream_grace=stream_grace,
        enable_model_api=enable_model_api,
        disable_token_auth=disable_token_auth,
        no_config_snapshots=no_config_snapshots,
        api_key_file=api_key_file,
        admin_key_file=admin_key_file,
        tls_cert_file=tls_cert_file,
        tls_key_file=tls_key_file,
        tls_client_ca_file=tls_client_ca_file,
        cors_origins=tuple(cors_origin or ()),
        refuses_web_pages=refuse_web_pages,
        log_level=log_level.value,
        log_format=log_format.value,
        access_log=access_log,
        parent_socket=parent_socket,
    )


@option_group("options", server_options)
def start(
    options: Options,
    model_store: Annotated[
        Path | None, Option(help="A folder of models, or one model.  [default: model_store]")
    ] = None,
    workflow_store: Annotated[
        Path | None, Option(help="A folder of TorchServe's workflows, to register.  [default: the model store]")
    ] = None,
    models: Annotated[
        list[str] | None, Option(help="Load only these models, each FILE.mar or NAME=FILE.mar.  [default: all]")
    ] = None,
    more_models: Annotated[list[str] | None, Argument(hidden=True)] = None,
    state_dir: Annotated[
        Path | None, Option(help="Where rollbacks and other changes are saved.  [default: the user's state folder]")
    ] = None,
) -> None:
    """Serve the store's models over REST and gRPC."""
    from v2serve.server.app import serve  # The other commands should not wait for the server's imports.

    if more_models and not models:  # TorchServe's --models takes several values.
        raise BadParameter(f"unexpected argument {more_models[0]!r}")
    listed = ",".join([*models, *(more_models or ())]) if models else None
    wait_for_store = os.environ.get("MODEL_INIT_MODE") == "async"
    options = replace(
        options,
        model_store=model_store,
        workflow_store=workflow_store,
        models=listed,
        state_dir=state_dir,
        wait_for_store=wait_for_store,
    )
    try:
        serve(options)
    except PermissionError as error:
        if not wait_for_store:
            raise
        raise StartError(
            f"cannot read {error.filename}: {error.strerror}. With oci://, the server must run as the same user as "
            "the model's sidecar: set uidModelcar in KServe's storageInitializer settings"
        ) from None
