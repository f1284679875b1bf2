"""Where the server listens: by its flags, then by `config.properties`, then by default."""

import logging
from dataclasses import replace

from v2serve.archives.server_config import ServerConfig

from .options import LOOPBACK, Management, Options, StartError
from .transport.certificates import Certificates
from .transport.listeners import Address

logger = logging.getLogger("v2serve")

_DEFAULT_PORTS = {"http": 8080, "grpc": 8081, "metrics": 8082}
_TORCHSERVE_MANAGEMENT_PORT, _TORCHSERVE_GRPC_PORT = 8081, 7070
_TORCHSERVE_GRPC = "TorchServe gRPC"


def choose_addresses(options: Options, config: ServerConfig) -> tuple[dict[str, Address], Management]:
    certificates = _certificates(options, config)
    config = config if certificates else _without_tls(config)
    addresses, management = _places(options, config)
    secured = config.secured | ({"http", "grpc", "management"} if options.tls_cert_file else set())
    if "management" in secured:  # it may share another's port
        secured |= {role for role in management.roles if not management.is_elsewhere_too}
    for role, address in addresses.items():
        if ("grpc" if role == _TORCHSERVE_GRPC else role) in secured:
            addresses[role] = replace(address, tls=certificates)
    if "http" in secured and "grpc" not in secured:
        logger.warning("enable_grpc_ssl is false, so the gRPC ports take every API with no TLS")
    return addresses, replace(management, is_alone="http" in secured and "management" not in secured)


def _certificates(options: Options, config: ServerConfig) -> Certificates | None:
    certificate = options.tls_cert_file or (config.certificate_file if config.secured else None)
    if certificate:
        key = options.tls_key_file or options.tls_cert_file or config.private_key_file or certificate
        return Certificates(certificate, key, options.tls_client_ca_file)
    if options.tls_key_file or options.tls_client_ca_file:
        raise StartError("--tls-key-file and --tls-client-ca-file need --tls-cert-file")
    if config.certificate_file:
        logger.warning("SERVING WITH NO TLS: config.properties has a certificate_file, but no https:// address")
    return None


def _without_tls(config: ServerConfig) -> ServerConfig:
    """An https address that has no certificate is one that cannot be used."""
    asking = config.secured & config.ports.keys() - {"grpc"}
    problem = "config.properties asks for TLS, which needs certificate_file and private_key_file (no keystore is read)"
    if config.secured and not asking:
        logger.warning("SERVING gRPC WITH NO TLS: %s", problem)
    hosts = {role: host for role, host in config.hosts.items() if role not in asking}
    ports = {role: port for role, port in config.ports.items() if role not in asking}
    problems = config.address_problems | dict.fromkeys(asking, problem)
    return replace(config, secured=set(), hosts=hosts, ports=ports, address_problems=problems)


def _places(options: Options, config: ServerConfig) -> tuple[dict[str, Address], Management]:
    flags = {"http": options.http_port, "grpc": options.grpc_port, "metrics": options.metrics_port}
    flags |= {"management": options.management_port}
    for role, problem in config.address_problems.items():
        if flags[role] is None and role != "management":
            raise StartError(f"{problem}: change it, or give --{role}-port")
        logger.warning("%s; it is not used", problem)
    host = options.host or config.hosts.get("http") or LOOPBACK
    addresses = {}
    for role, default in _DEFAULT_PORTS.items():
        own_host = host if options.host or flags[role] is not None else config.hosts.get(role, host)
        addresses[role] = Address(own_host, config.ports.get(role, default) if (port := flags[role]) is None else port)
    if options.engine != "embedded":
        return addresses, Management()
    taken = {own.port: role for role, own in addresses.items() if own.port}
    if options.grpc_port is None and "grpc" not in config.ports and _TORCHSERVE_GRPC_PORT not in taken:
        addresses[_TORCHSERVE_GRPC] = Address(
            options.host or config.hosts.get("grpc", LOOPBACK), _TORCHSERVE_GRPC_PORT, False
        )
    port = config.ports.get("management") if options.management_port is None else options.management_port
    host = config.hosts.get("management") or (options.host if port is not None else None) or LOOPBACK
    if port is None:
        is_apart = options.grpc_port is None and _TORCHSERVE_MANAGEMENT_PORT not in taken
        addresses |= {"management": Address(host, _TORCHSERVE_MANAGEMENT_PORT, False)} if is_apart else {}
        return addresses, Management(("management", "grpc", "http"), host, is_elsewhere_too=True)
    if taken.get(port, "metrics") == "metrics":
        addresses["management"] = Address(host, port, is_needed=options.management_port is not None)
    return addresses, Management(("management", taken.get(port, "management")), host)
