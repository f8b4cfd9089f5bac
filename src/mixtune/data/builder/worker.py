"""The state of one thread, process or Ray task that tokenizes."""

import copy

from mixtune.config.objective import Format
from mixtune.data.builder import forms
from mixtune.data.builder.encoder import Encoder, Job
from mixtune.data.readers.chunks import Chunk
from mixtune.data.store.shards import Shard
from mixtune.data.tokenizer import Tokenizer
from mixtune.data.tokenizer.engines import FastEngine, RustEngine

_ENCODERS: dict[Format, type[Encoder]] = {
    Format.CHATS: Encoder,
    Format.PAIRS: forms.Preferences,
    Format.VERDICTS: forms.Preferences,
    Format.TEXTS: forms.Texts,
    Format.EXCHANGES: forms.Exchanges,
    Format.CLASSES: forms.Classes,
}


class Worker:
    """The tokenizer and each transform are built once."""

    def __init__(self, tokenizer: Tokenizer, fast_engine: FastEngine | None = None) -> None:
        self.tokenizer = tokenizer
        self._fast_engine = fast_engine
        self._encoder: Encoder | None = None

    def twin(self) -> "Worker":
        """A worker for another thread. Only Rust tokenizers are known to be safe to share."""
        shared = self.tokenizer.description.definition is not None
        return Worker(self.tokenizer if shared else copy.copy(self.tokenizer), self._fast_engine)

    def fast_engine(self) -> FastEngine:
        if self._fast_engine is None:
            assert isinstance(self.tokenizer.engine, RustEngine)
            self._fast_engine = FastEngine(self.tokenizer.engine)
        return self._fast_engine

    def encode(self, job: Job, chunk: Chunk) -> Shard:
        if self._encoder is None or self._encoder.job != job:
            self._encoder = self.encoder(job)
        return self._encoder.encode(chunk)

    def encoder(self, job: Job) -> Encoder:
        engine = self.fast_engine() if job.fast else self.tokenizer.engine
        return _ENCODERS[job.form.format](job, self.tokenizer, engine)
