"""A small vocabulary with a worker's real matchers, to find out what a grammar lets through."""

import random
import threading
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from podserve.worker.files.model_files import ModelFiles
from podserve.worker.sampling.grammars import Grammars

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
EOS = 256


class Walker:
    """Has a token for each byte, one that ends the text, and one for each of `tags`."""

    def __init__(self, folder: Path, tags=(), vocab_size=300):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(["<|endoftext|>"])
        self.tokenizer.add_tokens(list(tags))
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text("{}")
        self.added_tokens = {tag: self.tokenizer.token_to_id(tag) for tag in tags}
        self.vocab_size = vocab_size
        self.grammars = Grammars(ModelFiles.locate(str(folder)), vocab_size, [EOS])

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def admit(self, grammar, output=(), slot=0):
        ready = threading.Event()
        self.grammars.admit(slot, grammar, output, ready.set)
        assert ready.wait(120)

    def allowed(self, slot=0):
        mask = np.zeros(-(-self.vocab_size // 32), np.int32)
        if error := self.grammars.fill_mask(slot, mask):
            raise ValueError(error)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    def accepts(self, grammar, text):
        self.admit(grammar)
        for token in [*self.encode(text), EOS]:
            if token not in self.allowed():
                return False
            self.grammars.advance(0, token)
        return True

    def sample(self, grammar, seed, phrases=()):
        """A random text of the grammar. It leans to what closes things, so that it ends."""
        rng = random.Random(seed)
        closing = {*self.encode('"]},;\n'), EOS, *self.added_tokens.values()}
        self.admit(grammar)
        output, wanted = [], []
        while len(output) < 5000:
            allowed = self.allowed()
            token = rng.choices(allowed, [30 if t in closing else 1 for t in allowed])[0]
            # Free text in XML tags ends only with a whole tag, which chance would never spell.
            if phrases and not wanted and rng.random() < 0.2:
                wanted = self.encode(rng.choice(phrases))
            if wanted and wanted[0] in allowed:
                token = wanted.pop(0)
            else:
                wanted = []
            if token == EOS:
                return self.tokenizer.decode(output)
            self.grammars.advance(0, token)
            output.append(token)
        raise AssertionError(f"No end to {self.tokenizer.decode(output)!r}")
