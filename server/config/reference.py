"""Prints docs/torchserve-settings.md from the table of settings. `make docs` runs it."""

import re

from v2serve.archives.torchserve_settings import TABLE, VARIABLES, Place, Setting

_OPENING = """\
# TorchServe's settings

<!-- `make docs` writes this page from archives/torchserve_settings.py. -->

This page lists every setting of TorchServe 0.12. Each is **followed**, **ignored** because it changes neither an answer
nor who may call, or **refused** by name with its cure. A value that asks for what v2serve does anyway, such as
`sequenceBatching: false`, is not refused. [Running the server](server.md#configproperties) says which file is read.
"""
_INTRODUCTIONS = {
    Place.PROPERTIES: "A refused key stops the start. So does a misspelling of a key that is followed or refused, and "
    "a `$$NAME$$` in one whose variable is not set. The log names each key that is ignored or unknown. Keys marked † "
    "are ignored in a file that is found in the store.",
    Place.MODEL: "A refused key, or a misspelling of one, fails that model's load on either engine. The other models "
    "serve. [v2serve's own keys](packing.md#the-models-yaml) go in the same file.",
    Place.ENTRY: "What is refused in the YAML is refused here too, and fails that model's load.",
    Place.FLAG: "These are the flags of `torchserve`, given to `v2serve start`.",
    Place.VARIABLE: "With `enable_envvars_config=true`, a key's variable outranks both the file and the flags above, "
    "as in TorchServe. Without it the variable has no effect, and the log says so. Its name is `TS_` and the key in "
    "capitals, as in `TS_JOB_QUEUE_SIZE`; a key that begins with `ts_` gets no second one. That of "
    "`token_expiration_min` is `TS_TOKEN_EXPIRATION_TIME_MIN`. These keys have none: {without}.",
}
_CODE = re.compile(r"--[a-z-]+|\b\w+[_.]\w[\w.]*\w|\bTS_\*|\b[a-z]+[A-Z]\w+(?<!gRPC)\b|/predictions")


def page() -> str:
    without = [f"`{name}`" for row in TABLE[Place.PROPERTIES] for name in row.names if name not in VARIABLES]
    lines = [_OPENING]
    for place, rows in TABLE.items():
        lines += [f"## {place}", "", _INTRODUCTIONS[place].format(without=", ".join(without)), ""]
        lines += ["| Setting | Here | Meaning, reason or cure |", "|---|---|---|", *map(_line, rows), ""]
    return "\n".join(lines)


def _line(row: Setting) -> str:
    names = ", ".join(f"`{name}`" for name in row.names)
    mark = " †" if row.is_deployment else ""
    note = _CODE.sub(r"`\g<0>`", row.note)
    return f"| {names}{mark} | {row.verdict} | {note} |"


if __name__ == "__main__":
    print(page(), end="")
