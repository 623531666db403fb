import pytest

from tests.checkpoints import make_tiny_checkpoint
from tests.gguf_conversion import convert
from tests.gguf_files import write_gguf
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._text._loading import load_text


@pytest.fixture
def load(tmp_path):
    """Returns the tokenizer and the options of a tiny model, with some of its metadata replaced."""
    metadata, tensors = convert(make_tiny_checkpoint(tmp_path / "model", vocab_size=400))

    def load(changes, template=None):
        path = write_gguf(tmp_path / "model.gguf", metadata | changes, tensors)
        return load_text(open_checkpoint(str(path)), template)

    return load
