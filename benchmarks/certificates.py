from devtools.certificates import certify  # noqa: F401
