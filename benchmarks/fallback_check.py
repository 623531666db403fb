"""Try the transformers back end on a small random checkpoint of every causal model type.

python -m benchmarks.fallback_check [TYPE ...]

Each must either give the logits of the library's plain forward pass, or be refused at start-up.
The texts pass every window and RoPE threshold, and are batched, chunked and taken from the cache.
The script ends with the lists that docs/reference/transformers.md has.
"""

import argparse
import collections
import gc
import logging
import multiprocessing
import tempfile
import warnings

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks._harness import Verdicts
from tests.library_models import hard_texts, plain_logits, save_model, tiny_config, worst_error
from triolet._errors import StartupError
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._sources._library import CANNOT_BE_BUILT, RefusedModelError

TOLERANCE = 1e-3  # Of the spread of a row of logits.
LEAST_MATCHES = 60
MATCHES, WRONG, UNTRIED = "matches", "SILENTLY WRONG", "no small checkpoint could be made"


def try_model(model_type):
    """Return the outcome, which for a model that is refused is the cause, and some detail."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            reference = save_model(tiny_config(model_type), folder)
            expected = [plain_logits(reference, text) for text in hard_texts()]
            assert all(np.isfinite(each).all() for each in expected), "it computes NaN"
        except Exception as error:
            return try_usual_config(model_type) or (UNTRIED, " ".join(repr(error).split())[:300])
        try:
            error = worst_error(folder, expected)
        except StartupError as refusal:
            return getattr(refusal, "cause", str(refusal)), str(refusal)
        except Exception as failure:  # It started, and then failed in a step.
            return WRONG, repr(failure)
        return MATCHES if error <= TOLERANCE else WRONG, f"off by {error:.1e}"


def try_usual_config(model_type):
    """Return the outcome if the type's default config is refused, which needs no weights."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
            open_checkpoint(folder, backend="transformers")
        except RefusedModelError as refusal:
            if refusal.cause != CANNOT_BE_BUILT:  # That may be the fault of the default config.
                return refusal.cause, "by its default config"
        except Exception:
            pass
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", metavar="TYPE", help="The default is all of them.")
    asked = parser.parse_args().types
    model_types = asked or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    try_model("llama")  # Each child then finds the libraries imported and the sampler compiled.
    gc.freeze()  # Or a child's collector would touch, and so copy, all of that memory.

    types_by_outcome = collections.defaultdict(list)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, result in zip(model_types, pool.imap(try_model, model_types), strict=True):
            print(f"{name}: {result[0]} [{result[1]}]", flush=True)
            types_by_outcome[result[0]].append(name)
    for outcome, names in types_by_outcome.items():
        print(f"\n{outcome} ({len(names)}):", ", ".join(f"`{name}`" for name in names))
    with Verdicts() as check:
        num_matches, wrong = len(types_by_outcome[MATCHES]), types_by_outcome[WRONG]
        check(asked or num_matches >= LEAST_MATCHES, f"{num_matches} of {len(model_types)} match")
        check(not wrong, f"{len(wrong)} are silently wrong")


if __name__ == "__main__":
    main()
