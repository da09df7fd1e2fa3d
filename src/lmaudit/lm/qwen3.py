"""Export the decoder with the parameter names of Hugging Face's Qwen3."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from lmaudit.lm.model import NORM_EPS, ROPE_BASE
from lmaudit.lm.train_state import write_tensors
from lmaudit.specs import RunSpec

PARAMETER_NAMES = {
    "embedding": "embed_tokens",
    "final_gain": "norm",
    "blocks": "layers",
    "attention_gain": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "query_gain": "self_attn.q_norm",
    "key_gain": "self_attn.k_norm",
    "mlp_gain": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def write_weights(checkpoint: Path, vocab_size: int, directory: Path) -> None:
    """Write `checkpoint` as `model.safetensors`. Ids that it lacks below `vocab_size` get the mean row."""
    tensors = {name: weight.float() for name, weight in load_file(checkpoint).items()}
    for name in tensors.keys() & {"embedding", "unembedding"}:
        table = tensors[name]
        tensors[name] = torch.cat([table, table.mean(0).expand(vocab_size - len(table), -1)])
    head = {"lm_head.weight": tensors.pop("unembedding")} if "unembedding" in tensors else {}
    weights = {
        ".".join(["model", *(PARAMETER_NAMES.get(part, part) for part in name.split(".")), "weight"]): weight
        for name, weight in tensors.items()
    }
    write_tensors(directory / "model.safetensors", weights | head)


def build_config(spec: RunSpec, vocab_size: int) -> dict[str, Any]:
    """Return the content of `config.json`, without the ids of special tokens."""
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        # Without a version, transformers 4.57 takes a large vocabulary for Mistral's, and warns.
        "transformers_version": "5.0.0",
        "dtype": "float32",
        "vocab_size": vocab_size,
        "hidden_size": spec.model.width,
        "intermediate_size": spec.model.mlp_width,
        "num_hidden_layers": spec.model.layers,
        "num_attention_heads": spec.model.heads,
        "num_key_value_heads": spec.model.heads,
        "head_dim": spec.model.width // spec.model.heads,
        "hidden_act": "silu",
        "max_position_embeddings": spec.context,
        "rms_norm_eps": NORM_EPS,
        "rope_theta": ROPE_BASE,
        "attention_bias": False,
        "tie_word_embeddings": spec.model.tie_embeddings,
    }
