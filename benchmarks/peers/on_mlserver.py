import models
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.types import InferenceResponse


class Model(MLModel):
    async def load(self):
        self.run = models.load()
        return True

    async def predict(self, payload):
        given = payload.inputs[0]
        rows = (StringCodec if given.datatype == "BYTES" else NumpyCodec).decode_input(given)
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", self.run(rows))])
