"""Small random checkpoints that can see, and what ``transformers`` makes of a chat with images.

Their replies are printable ASCII and never end by themselves, so give them a limit.
"""

import copy
import json
from pathlib import Path

import attrs
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.families import HYBRID, HYBRID_EXPERTS, SHAPE, randomized

CHAT_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # Their ids are 0, 1 and 2.
IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
IMAGE_TOKEN_ID = 3
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

TEXT = SHAPE | {"max_position_embeddings": 2048}
QWEN_IDS = {
    "image_token_id": IMAGE_TOKEN_ID,
    "video_token_id": 4,
    "vision_start_token_id": 5,
    "vision_end_token_id": 6,
}
# A tile is 32 pixels square and has 4 positions. An image has up to 3 by 3 tiles, and a whole view.
IDEFICS = {
    "text_config": TEXT | {"model_type": "llama"},
    "vision_config": {
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    },
    "scale_factor": 2,
    "image_token_id": IMAGE_TOKEN_ID,
    "pad_token_id": 0,
}
IDEFICS_PIXELS = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
# A position is 8 pixels square, and an image has from 4 to 64. A window of Qwen2.5-VL has 2 by 2.
QWEN_PIXELS = {"patch_size": 4, "min_pixels": 4 * 64, "max_pixels": 64 * 64}
QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
QWEN2_ROPE = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [1, 3, 2]}
QWEN2 = QWEN_IDS | {"text_config": TEXT | {"rope_parameters": QWEN2_ROPE}}
WIDE_TOWER = QWEN_TOWER | {"hidden_size": 32, "intermediate_size": 40, "out_hidden_size": 48}
QWEN3_5_ROPE = QWEN2_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1]}
QWEN3_5_TEXT = TEXT | {"rope_parameters": QWEN3_5_ROPE | {"mrope_interleaved": True}}
QWEN3_5 = QWEN_IDS | {"vision_config": WIDE_TOWER | {"num_position_embeddings": 36}}

# The config of each model type.
VISION_MODELS = {
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS,
    "qwen2_vl": QWEN2 | {"vision_config": QWEN_TOWER | {"embed_dim": 32, "hidden_size": 48}},
    "qwen2_5_vl": QWEN2
    | {"vision_config": WIDE_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}},
    "qwen3_5": QWEN3_5 | {"text_config": QWEN3_5_TEXT | HYBRID},
    "qwen3_5_moe": QWEN3_5 | {"text_config": QWEN3_5_TEXT | HYBRID_EXPERTS},
}
PROCESSORS = {
    "idefics3": "Idefics3Processor",
    "smolvlm": "SmolVLMProcessor",
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_5": "Qwen3VLProcessor",
    "qwen3_5_moe": "Qwen3VLProcessor",
}


def picture(seed, width=56, height=40):
    """A patchwork of random colours."""
    colours = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR)


def user(*parts):
    """A message of texts and PIL images, in the form that ``transformers`` takes."""
    kinds = ("text" if isinstance(part, str) else "image" for part in parts)
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return {"role": "user", "content": content}


def save_vision_model(model_type, folder, flat=False):
    """Write a checkpoint of one of `VISION_MODELS`, and return its `Reference`.

    With *flat*, a Qwen2-VL or Qwen2.5-VL has the config and the names that it was published with.
    """
    folder, is_qwen = Path(folder), model_type.startswith("qwen")
    parts = copy.deepcopy(VISION_MODELS[model_type])
    config = transformers.AutoConfig.for_model(model_type, **parts)
    tokenizer = _make_tokenizer(is_qwen)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    _tune(randomized(model), tokenizer).save_pretrained(folder, save_original_format=False)
    tokenizer.save_pretrained(folder)
    pixels = _image_processor_class(model_type)(**QWEN_PIXELS if is_qwen else IDEFICS_PIXELS)
    pixels.save_pretrained(folder)
    processor = {"processor_class": PROCESSORS[model_type]}
    _update_json(folder / "preprocessor_config.json", processor)
    if not is_qwen:
        (folder / "processor_config.json").write_text(json.dumps(processor | {"image_seq_len": 4}))
    if flat:
        _flatten(folder)
    return Reference(folder)


class Reference:
    """A checkpoint, real or random, as ``transformers`` runs it in float32."""

    def __init__(self, folder):
        self.folder = Path(folder)
        auto = transformers.AutoModelForImageTextToText
        self.model = auto.from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if (template := self.folder / "chat_template.json").exists():
            self.tokenizer.chat_template = json.loads(template.read_text())["chat_template"]
        model_type = self.model.config.model_type
        self.is_qwen = model_type.startswith("qwen")
        self.image_processor = _image_processor_class(model_type).from_pretrained(folder)

    def prompt(self, messages):
        """Prepare a chat whose messages are like those of `user`."""
        contents = (each["content"] for each in messages if not isinstance(each["content"], str))
        images = [part["image"] for parts in contents for part in parts if part["type"] == "image"]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        if not images:
            return Prompt(self, dict(self.tokenizer(text, return_tensors="pt")))
        return Prompt(self, (self._for_qwen if self.is_qwen else self._for_idefics)(text, images))

    def _for_idefics(self, text, images):
        """SmolVLM's own processor does the same, but needs torchvision for videos."""
        length = json.loads((self.folder / "processor_config.json").read_text())["image_seq_len"]
        processor = transformers.Idefics3Processor(self.image_processor, self.tokenizer, length)
        return dict(processor(text=text, images=images, return_tensors="pt"))

    def _for_qwen(self, text, images):
        """Qwen's processors need torchvision too, and only repeat the token for each position."""
        pixels, pad = self.image_processor(images, return_tensors="pt"), "<|image_pad|>"
        counts = pixels["image_grid_thw"].prod(-1) // self.image_processor.merge_size**2
        first, *others = text.split(pad)
        text = first + "".join(pad * n + it for n, it in zip(counts.tolist(), others, strict=True))
        inputs = self.tokenizer(text, return_tensors="pt")
        kinds = (inputs["input_ids"] == self.model.config.image_token_id).int()
        return {**inputs, **pixels, "mm_token_type_ids": kinds}


@attrs.frozen
class Prompt:
    reference: Reference
    inputs: dict

    @property
    def tokens(self):
        return self.inputs["input_ids"][0].tolist()

    @torch.no_grad()
    def logits(self):
        """``[tokens, vocabulary]``"""
        return self.reference.model(**self.inputs, use_cache=False).logits[0].numpy()

    @torch.no_grad()
    def embeddings(self):
        """What the tower makes of all the images: ``[their positions, hidden]``."""
        given = {name: it for name, it in self.inputs.items() if name.startswith(("pix", "image"))}
        features = self.reference.model.model.get_image_features(**given, return_dict=True)
        return torch.cat(list(features.pooler_output)).numpy()

    def greedy(self, count):
        """The reply's tokens. If it ends before there are *count*, its end token is the last."""
        tokens = self.reference.model.generate(**self.inputs, max_new_tokens=count, do_sample=False)
        return tokens[0, len(self.tokens) :].tolist()

    def reply(self, count):
        return self.reference.tokenizer.decode(self.greedy(count), skip_special_tokens=True)


def _image_processor_class(model_type):
    name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}.get(model_type, "Qwen2VL")
    return getattr(transformers, f"{name}ImageProcessorPil")


def _make_tokenizer(is_qwen):
    """It has a token for each byte and, as the real ones do, one for two line breaks."""
    special = CHAT_TOKENS + (QWEN_TOKENS if is_qwen else IDEFICS_TOKENS)
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    pieces = [*special, *sorted(byte_level.alphabet()), "ĊĊ"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    inner.pre_tokenizer = byte_level(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(special)
    mark = "<|vision_start|><|image_pad|><|vision_end|>" if is_qwen else "<image>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=TEMPLATE.replace("PICTURE", mark),
    )


@torch.no_grad()
def _tune(model, tokenizer):
    """Make the reply printable, and make it depend on the picture."""
    for token, row in enumerate(model.lm_head.weight):
        text = tokenizer.decode([token])
        if not (len(text) == 1 and "!" <= text <= "~"):
            row.zero_()
    for name, weight in model.named_parameters():
        if "patch_embed" in name and weight.ndim > 1:  # It was scaled for one row of a patch.
            weight /= 4
        elif name.endswith(("embed_tokens.weight", "self_attn.o_proj.weight")):
            weight *= 4
        elif name.endswith("self_attn.q_proj.weight"):  # Sharp attention doesn't blur the picture.
            weight *= 2
    return model


def _update_json(path, changes, without=()):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: it for key, it in values.items() if key not in without}))


def _flatten(folder):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text["rope_theta"] = rope["rope_theta"]
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    del text["model_type"]
    _update_json(folder / "config.json", text, without=("text_config", "layer_types"))
    limits = {key: QWEN_PIXELS[key] for key in ("min_pixels", "max_pixels")}
    _update_json(folder / "preprocessor_config.json", limits, without=("size",))
    tensors = {
        name.replace("model.visual.", "visual.").replace(".language_model.", "."): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
