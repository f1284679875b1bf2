from support.packing import archive_for_torchserve, pack


def pack_flows(store):
    """The pipelines of models/flows.py, with their models. `scale` 1.0 doubles, and 2.0 triples."""
    pack(store, "scale", "flows.py:Scale", {"handler": {"by": 2}})
    pack(store, "scale", "flows.py:Scale", {"handler": {"by": 3}, "jobQueueSize": 4, "batchSize": 2}, version="2.0")
    pack(store, "count", "flows.py:Count")
    pack(store, "total", "totals.py")
    pack(store, "flow", "flows.py:Flow")
    pack(store, "relay", "flows.py:Relay")
    archive_for_torchserve(store, "stock", "probe_handler.py", {"idleTimeout": 1})
    for name, to in {"ping": "pong", "pong": "ping", "lonely": "absent", "outer": "flow"}.items():
        pack(store, name, "flows.py:Forward", {"handler": {"to": to}})
    return store
