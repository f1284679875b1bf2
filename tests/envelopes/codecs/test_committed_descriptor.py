"""The compiled form of the .proto files."""

import subprocess
import sys

from support import ROOT


def test_the_committed_descriptor_is_the_proto_files(tmp_path):
    command = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        "-Ienvelopes/codecs",
        f"--descriptor_set_out={tmp_path}/d",
        "inference.proto",
        "torchserve.proto",
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    assert (tmp_path / "d").read_bytes() == (ROOT / "envelopes/codecs/inference.desc").read_bytes()
