"""benchmarks/gpu/cases.py still imports these from here."""

from v2serve.handlers.ready_made.pictures import DEFAULT_MAX_PIXELS, decode_image

__all__ = ["DEFAULT_MAX_PIXELS", "decode_image"]
