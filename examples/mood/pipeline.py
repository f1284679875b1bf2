from v2serve.handlers import Pipeline, Spec


class Mood(Pipeline):
    inputs = {"audio": Spec("BYTES", [-1], encoding="base64")}
    outputs = {"text": Spec("BYTES", [-1]), "mood": Spec("BYTES", [-1])}
    uses = ["whisper", "sentiment"]

    async def run(self, request):
        heard = await self.call("whisper", {"audio": request["audio"]})
        judged = await self.call("sentiment", {"text": heard["text"]})
        return {"text": heard["text"], "mood": judged["label"][:, 0]}
