"""This family is Idefics3, SmolVLM and SmolVLM2."""

from triolet._errors import StartupError
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import text_part
from triolet.model._spec._config import Config
from triolet.model._spec.families.llama import llama


def idefics3(config: Config) -> Architecture:
    """Its text part is a Llama."""
    text = text_part(config.with_defaults(tie_word_embeddings=False))
    if (name := text.get("model_type") or "llama") != "llama":
        raise StartupError(f"the text part {name!r} is not supported; choose another model")
    return llama(text.with_defaults(rms_norm_eps=1e-5))
