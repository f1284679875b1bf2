from v2serve.server.api.torchserve.registry import Registry as Registry
