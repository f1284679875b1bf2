"""Installs the top-level folders under the one import name `v2serve`. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = ["common", "envelopes", "batching", "runtime", "handlers", "archives", "scoring", "server", "cli"]

setup(
    packages=["v2serve", *(f"v2serve.{name}" for name in find_packages(include=[f"{folder}*" for folder in FOLDERS]))],
    package_dir={"v2serve": "python_api", **{f"v2serve.{folder}": folder for folder in FOLDERS}},
    package_data={"": ["py.typed", "*.proto", "*.desc", "*.xml"]},
)
