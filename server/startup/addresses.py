"""Where the server listens: by its flags, then by `config.properties`, then by default.

With a named file, no API is on a wider address, or has less TLS, than TorchServe would give it.
"""

import ipaddress
import logging
from dataclasses import replace

from v2serve.server.config.server_config import ServerConfig
from v2serve.server.options import LOOPBACK, Management, Options, StartError
from v2serve.server.transport.certificates import Certificates
from v2serve.server.transport.listeners import Address

logger = logging.getLogger("v2serve")

_DEFAULT_PORTS = {"http": 8080, "grpc": 8081, "metrics": 8082}
_TORCHSERVE_MANAGEMENT_PORT, _TORCHSERVE_GRPC_PORT = 8081, 7070
_EVERYWHERE = {"0.0.0.0", "::"}
_TORCHSERVE_GRPC = "TorchServe gRPC"


def choose_addresses(options: Options, config: ServerConfig) -> tuple[dict[str, Address], Management]:
    """Returns the address of each role ("http", "grpc", "metrics", "management"), and where management answers."""
    certificates = _certificates(options, config)
    secured = config.secured | ({"http", "grpc", "management"} if options.tls_cert_file else set())
    flags = {"http": options.http_port, "grpc": options.grpc_port, "metrics": options.metrics_port}
    flags["management"] = options.management_port
    for role, problem in config.address_problems.items():
        if flags[role] is None:
            raise StartError(f"config.properties: {problem}: change it, or give --{role}-port")
    ports = config.ports | {role: port for role, port in flags.items() if port is not None}

    def address(role: str, default_port: int, is_needed: bool = True) -> Address:
        host = _host(role, flags[role] is not None, options, config)
        return Address(host, ports.get(role, default_port), is_needed, certificates if role in secured else None)

    addresses = {role: address(role, port) for role, port in _DEFAULT_PORTS.items()}
    if not config.metrics_api and options.metrics_port is None:  # With the flag, the port still answers probes.
        del addresses["metrics"]
    if options.engine != "embedded":
        return addresses, Management()
    taken = {listener.port: role for role, listener in addresses.items() if listener.port}
    if "grpc" not in ports and _TORCHSERVE_GRPC_PORT not in taken:
        addresses[_TORCHSERVE_GRPC] = address("grpc", _TORCHSERVE_GRPC_PORT, is_needed=False)
    management = address("management", _TORCHSERVE_MANAGEMENT_PORT, is_needed=options.management_port is not None)
    # Tokens are renewed on the management API. With no port of its own, that answers on gRPC's.
    is_only_way_to_renew = config.wants_tokens and (
        "management" in ports or not _covers(addresses["grpc"].host, management.host)
    )
    if is_only_way_to_renew:
        management = replace(management, is_needed=True)
    if "management" in ports:
        return _with_management(addresses, management, taken.get(management.port))
    if is_only_way_to_renew or (options.grpc_port is None and management.port not in taken):
        addresses["management"] = management
    is_local = all(_is_loopback(listener.host) for listener in addresses.values())
    is_elsewhere_too = is_local or options.model_control or not config.is_named
    return addresses, Management(("management", "grpc"), management.host, is_elsewhere_too)


def withheld_apis(addresses: dict[str, Address], config: ServerConfig) -> dict[str, set[str]]:
    """Returns, for each role, the APIs ("rest", "grpc") that its port would expose more widely than the file allows."""
    homes = {"rest": addresses["http"], "grpc": addresses["grpc"]} if config.is_named else {}
    return {
        role: {api for api, home in homes.items() if not _covers(home.host, at.host) or (home.tls and not at.tls)}
        for role, at in addresses.items()
        if role != "metrics"
    }


def _host(role: str, has_port_flag: bool, options: Options, config: ServerConfig) -> str:
    """With a named file, --host moves inference. It narrows any other API, and widens none that the file places."""
    written = config.hosts.get(role)
    if not options.host:
        return written or LOOPBACK
    if role == "http":
        return options.host
    if written:
        is_narrower = written in _EVERYWHERE or (_is_loopback(options.host) and not _is_loopback(written))
        return options.host if is_narrower else written
    has_torchserves_default = config.is_named or role == "management"
    return LOOPBACK if has_torchserves_default and not has_port_flag else options.host


def _with_management(
    addresses: dict[str, Address], management: Address, sharer: str | None
) -> tuple[dict[str, Address], Management]:
    """Places a management port that was set. `sharer` is the role that has the same port, if one has."""
    apart = Management(("management",), management.host)
    if sharer is None or sharer == "metrics":
        return addresses | {"management": management}, apart
    other = addresses[sharer]
    if not _covers(management.host, other.host) and not _covers(other.host, management.host):
        return addresses | {"management": management}, apart
    is_wide_enough, has_same_tls = _covers(other.host, management.host), other.tls is management.tls
    if sharer == "grpc" and _TORCHSERVE_GRPC in addresses and not (is_wide_enough and has_same_tls):
        logger.info("port %d is management's, whose host or TLS differs from gRPC's: gRPC is on 7070", other.port)
        addresses["grpc"] = replace(addresses.pop(_TORCHSERVE_GRPC), is_needed=True)
        return addresses | {"management": management}, apart
    if not has_same_tls:
        raise StartError(f"management shares port {other.port} with {sharer}, but only one of them has TLS")
    if not is_wide_enough:
        logger.warning("management shares port %d with %s, so it listens only on %s", other.port, sharer, other)
    return addresses, Management((sharer,), management.host)


def _certificates(options: Options, config: ServerConfig) -> Certificates | None:
    if options.tls_cert_file:
        key = options.tls_key_file or options.tls_cert_file
        return Certificates(options.tls_cert_file, key, options.tls_client_ca_file)
    if config.secured and config.has_keystore:
        raise StartError(
            "config.properties: keystore is refused, as only PEM is read. Convert it (openssl pkcs12 -in KEYSTORE "
            "-nodes -out server.pem), and set certificate_file=server.pem in its place"
        )
    if config.secured and config.certificate_file:
        key = options.tls_key_file or config.private_key_file or config.certificate_file
        return Certificates(config.certificate_file, key, options.tls_client_ca_file)
    if config.secured:
        raise StartError(
            "config.properties asks for TLS (an https:// address, or enable_grpc_ssl), and v2serve makes up no "
            "certificate: set certificate_file and private_key_file, or give --tls-cert-file"
        )
    if options.tls_key_file or options.tls_client_ca_file:
        raise StartError("--tls-key-file and --tls-client-ca-file need --tls-cert-file")
    if config.certificate_file or config.has_keystore:
        logger.warning("SERVING WITH NO TLS, as TorchServe would: config.properties has no https:// address")
    return None


def _covers(host: str, other: str) -> bool:
    """Whether all who can reach `other` can reach `host`."""
    return host in _EVERYWHERE or _resolved(host) == _resolved(other)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(_resolved(host)).is_loopback
    except ValueError:
        return False


def _resolved(host: str) -> str:
    return LOOPBACK if host == "localhost" else host
