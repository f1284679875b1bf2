"""Chooses the config.properties to follow. A file that asks for tokens or TLS is never silently ignored."""

import logging
import os
from pathlib import Path

from v2serve.archives.errors import ArchiveError
from v2serve.archives.paths import real_path
from v2serve.server.options import Options, StartError

from .server_config import ServerConfig, read_server_config

logger = logging.getLogger("v2serve")

_IN_WORKING_FOLDER = Path("config.properties")


def read_named_config(options: Options) -> ServerConfig:
    """With no file named, the result holds only the flags."""
    path = options.ts_config
    variable = os.environ.get("TS_CONFIG_FILE")
    if variable:
        if path and real_path(path) != real_path(Path(variable)):
            logger.warning("reading %s and not %s: as in TorchServe, TS_CONFIG_FILE outranks the flag", variable, path)
        path = Path(variable)
    return read_server_config(path, flags=_flags(options))


def read_store_config(path: Path, options: Options) -> ServerConfig:
    """A KServe store's own file turns on neither tokens nor TLS, so it may ask only for what the flags give."""
    config = read_server_config(path, in_store=True, flags=_flags(options))
    if config.asks_for_tokens and not options.api_key_file:
        raise StartError(
            f"{path} asks for tokens (disable_token_authorization), which a store's own file does not turn on: give "
            "--api-key-file, name the file with --ts-config, or give --disable-token-auth to serve without keys"
        )
    if config.asks_for_tls and not options.tls_cert_file:
        raise StartError(
            f"{path} asks for TLS (an https:// address, or enable_grpc_ssl), which a store's own file does not turn "
            "on: give --tls-cert-file, name the file with --ts-config, or take TLS out of it"
        )
    return config


def check_working_folder(options: Options, store_file: Path | None) -> None:
    """TorchServe reads ./config.properties unasked. We do not, so a file there that matters stops the start."""
    path = _IN_WORKING_FOLDER
    if not path.is_file() or (store_file and store_file.samefile(path)):
        return
    cure = f"give --ts-config {path} to follow it, or start in another folder"
    try:
        config = read_server_config(path, flags=_flags(options))
    except ArchiveError as error:
        raise StartError(f"TorchServe would read {path.absolute()}: mend it and {cure}. {error}") from None
    at_stake = {
        "disable_token_authorization": config.asks_for_tokens and not options.api_key_file,
        "TLS": config.asks_for_tls and not options.tls_cert_file,
        "a list of models": config.named is not None and options.models is None,
        "blacklist_env_vars": config.hidden_variables,
        "enable_metrics_api": not config.metrics_api,
        "service_envelope": config.envelope,
        "decode_input_request": not config.decodes_bodies,
    }
    names = [name for name, is_set in at_stake.items() if is_set]
    if names:
        raise StartError(f"TorchServe would read {path.absolute()}, which sets {', '.join(names)}: {cure}")
    logger.debug("not reading %s: give --ts-config to follow it", path.absolute())


def log_what_is_ignored(config: ServerConfig) -> None:
    for key, reason in config.ignored.items():
        logger.info("config.properties: ignoring %s: %s", key, reason)
    for warning in config.warnings:
        logger.warning("config.properties: %s", warning)


def _flags(options: Options) -> dict[str, str]:
    flags = {
        "model_store": options.model_store,
        "workflow_store": options.workflow_store,
        "load_models": options.models,
        "enable_model_api": options.enable_model_api,
        "disable_token_authorization": options.disable_token_auth,
    }
    return {key: str(value) for key, value in flags.items() if value}
