"""What `embedding` and `rerank` share: the choice between our fast path and sentence-transformers itself."""

import logging

from v2serve.handlers.ready_made.base import IMAGE_LIMITS, ReadyMadeHandler, read_options
from v2serve.handlers.ready_made.prepack import keep_few_kernels

from .encoder import Encoder
from .fast_encoder import FastEncoder
from .library_encoder import LibraryEncoder
from .sentence_files import NeedsLibrary

logger = logging.getLogger("v2serve")


class SentenceHandler(ReadyMadeHandler):
    def _load_encoder(self, is_cross: bool = False) -> Encoder:
        options = read_options(self.config, prepack=True, unpad=True, **IMAGE_LIMITS)
        keep_few_kernels()
        arguments = self.model_dir, self.weights_dtype(), self.device, self.runtime_settings.precision.on_gpu
        reason = None
        try:
            self.encoder: Encoder = FastEncoder(*arguments, options, is_cross)
        except NeedsLibrary as error:
            reason = str(error)
        if reason:  # out here, the traceback no longer holds any weights that the fast path had loaded
            logger.info("the model has %s, so sentence-transformers itself runs it", reason)
            self.encoder = LibraryEncoder(*arguments, options, is_cross)
        self.model, self.batching = self.encoder.model, self.encoder.batching
        self.example_parameters, self.runtime_text = self.encoder.example_parameters, self.encoder.text_model
        self.runtime_settings.equal_to_the_bit = self.encoder.equal_to_the_bit
        return self.encoder
