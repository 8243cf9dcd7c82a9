"""Runs llama.cpp's converter on a folder that has no tokenizer: convert.py SOURCE ARGUMENTS..."""

import runpy
import sys

source = sys.argv.pop(1)
sys.path[:0] = [source, f"{source}/gguf-py"]
model = __import__("conversion").base.TextModel
prepare = model.prepare_metadata


def prepare_without_tokenizer(self, vocab_only):
    self.set_vocab = self._set_vocab_none
    # transformers renames these layers as it reads the config, and the converter knows only the
    # published name.
    if self.hparams.get("indexer_budget"):
        kinds = self.hparams["layer_types"]
        self.hparams["layer_types"] = [kind.replace("indexed", "full") for kind in kinds]
    prepare(self, vocab_only)


model.prepare_metadata = prepare_without_tokenizer
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
