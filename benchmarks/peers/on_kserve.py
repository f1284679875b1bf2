"""KServe's ModelServer, with its hard-coded 0.0.0.0 and [::] turned to loopback."""

import grpc.aio
import kserve
import models
import uvicorn


def _config_on_loopback(self, *arguments, _original=uvicorn.Config.__init__, **options):
    _original(self, *arguments, **{**options, "host": "127.0.0.1"})


def _port_on_loopback(self, address, _original=grpc.aio._server.Server.add_insecure_port):
    return _original(self, f"127.0.0.1:{address.rpartition(':')[2]}")


uvicorn.Config.__init__ = _config_on_loopback
grpc.aio._server.Server.add_insecure_port = _port_on_loopback


class Model(kserve.Model):
    run = None

    async def predict(self, payload, headers=None, response_headers=None):
        self.run = self.run or models.load()  # It loads late, as KServe pickles the model for each worker.
        result = self.run(payload.inputs[0].as_numpy())
        output = kserve.InferOutput("y", list(result.shape), "FP32")
        output.set_data_from_numpy(result, binary_data=payload.from_grpc or payload.use_binary_outputs)
        return kserve.InferResponse(
            payload.id or "0",
            self.name,
            [output],
            use_binary_outputs=payload.use_binary_outputs,
            requested_outputs=payload.request_outputs,
        )


if __name__ == "__main__":
    model = Model("model")
    model.ready = True
    kserve.ModelServer(enable_latency_logging=False).start([model])
