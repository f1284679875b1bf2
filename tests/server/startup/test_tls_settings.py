"""Which ports get TLS, and certificates that cannot be used."""

import subprocess

import pytest

from devtools.certificates import certify
from v2serve.server.config.server_config import read_server_config
from v2serve.server.options import Options, StartError
from v2serve.server.startup.addresses import choose_addresses
from v2serve.server.transport.certificates import Certificates


def test_certificates_that_cannot_be_used_are_named(tmp_path):
    (certificate, key), (_, other) = certify(tmp_path, "a"), certify(tmp_path, "b")
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", tmp_path / "locked"], check=True
    )
    for files, problem in [
        ((certificate, tmp_path / "absent"), "absent: No such file"),
        ((certificate, other), "MISMATCH"),
        ((key, certificate), "a.key as a certificate"),
        ((certificate, tmp_path / "locked"), "has a password"),
        ((certificate, key, key), "sign clients"),
    ]:
        with pytest.raises(StartError, match=problem):
            Certificates(*files)


@pytest.mark.parametrize(
    ("lines", "secured"),
    [
        ("inference_address=https://127.0.0.1:8443", ["TorchServe gRPC", "grpc", "http"]),
        ("inference_address=https://127.0.0.1:8443\nenable_grpc_ssl=false", ["http"]),
        (
            "management_address=https://127.0.0.1:8444\nmetrics_address=https://127.0.0.1:8445",
            ["management", "metrics"],
        ),
        ("management_address=https://127.0.0.1:8081", ["management"]),
        ("inference_address=https://127.0.0.1:8443\nmanagement_address=http://127.0.0.1:8081", ["grpc", "http"]),
        ("", []),
    ],
)
def test_which_ports_have_tls(tmp_path, lines, secured):
    certify(tmp_path, "a")
    (file := tmp_path / "config.properties").write_text(f"certificate_file=a.pem\nprivate_key_file=a.key\n{lines}")
    addresses, _ = choose_addresses(Options(), read_server_config(file))
    assert sorted(role for role, address in addresses.items() if address.tls) == secured
