"""Small random encoders, saved by sentence-transformers itself."""

import json

import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import models, pre_tokenizers, processors

WIDTH, MAX_TOKENS = 32, 48
WORDS = "[PAD] [UNK] [CLS] [SEP] a b c d e f g query passage :".split()  # noqa: SIM905
_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 4 * WIDTH,
    "pad_token_id": 0,
    "initializer_range": 0.3,  # Large enough that every input matters.
}
_DECODER = {"num_key_value_heads": 2, "head_dim": 8}
_NO_IDS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
CONFIGS = {
    "bert": _SIZES,
    "xlm-roberta": _SIZES,
    "mpnet": _SIZES,
    "modernbert": _SIZES | _NO_IDS | {"local_attention": 8},
    "deberta-v2": _SIZES
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": WIDTH},
    "qwen3": _SIZES | _DECODER,
    "gemma3_text": _SIZES | _DECODER | {"use_bidirectional_attention": True, "sliding_window": 8},
    "t5": {"vocab_size": len(WORDS), "d_model": WIDTH, "d_kv": 8, "d_ff": 64, "num_layers": 2},
}


def save_network(folder, family, maker, max_tokens=MAX_TOKENS, **changes):
    inner = tokenizers.Tokenizer(models.WordPiece({word: i for i, word in enumerate(WORDS)}))
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family == "bert")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        model_max_length=max_tokens,
        model_input_names=names,
        pad_token="[PAD]",
        cls_token="[CLS]",
        sep_token="[SEP]",
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | changes)
    if max_tokens > getattr(config, "max_position_embeddings", max_tokens):
        config.max_position_embeddings = max_tokens + 2  # RoBERTa's positions start later.
    maker.from_config(config).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, family="bert", pooling=None, layers=(), max_tokens=MAX_TOKENS, **options):
    maker = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
    network = Transformer(save_network(folder / "network", family, maker, max_tokens))
    modules = [network, pooling or Pooling(WIDTH), *layers]
    model = SentenceTransformer(modules=modules, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


def save_ranker(folder, family="bert", **options):
    maker = transformers.AutoModelForSequenceClassification
    network = save_network(folder / "network", family, maker, num_labels=1)
    model = CrossEncoder(network, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
