"""A Hugging Face causal model as a `CausalModel`. No code from the model's repository is run."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
lazy import huggingface_hub
lazy import transformers

from lmaudit.errors import UserError
from lmaudit.lm.hardware import find_hardware
from lmaudit.lm.sliding import CausalModel
from lmaudit.lm.windows import Indices
from lmaudit.specs import TrainerSpec

MAX_DEFAULT_CONTEXT = 2_048
_FILE_PATTERNS = ["*.json", "model*.safetensors", "merges.txt", "tokenizer.model"]
BATCH_TOKENS = 1_024
"""A batch's logits are held whole, which is 0.6 GB at 150,000 types."""


@dataclass(frozen=True)
class PretrainedModel:
    model: CausalModel
    vocab_size: int
    parameters: int
    max_context: int | None
    bos_id: int | None
    """The BOS token, or else the EOS token that separates documents in training."""
    adds_bos: bool
    """Whether the model's own tokenizer starts each text with `bos_id`."""
    first_token_bits: NDArray[np.float64]
    """Each type's bits at the start of a text: after `bos_id`, or uniform if there is none."""


def find_model_files(source: str) -> Path:
    """Return the directory of `source`. From the Hub, only its configuration and safetensors are fetched."""
    if find_spec("transformers") is None:
        raise UserError(
            "pretrained_model needs transformers. Install it: pip install 'lmaudit[transformers]'"
        )
    if (directory := Path(source).expanduser()).is_dir():
        return directory
    name, _, revision = source.partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision or None, allow_patterns=_FILE_PATTERNS, ignore_patterns="*/*"
            )
        )
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"pretrained_model={source} is no directory, and cannot be downloaded: {reason}"
        ) from None


def load_pretrained_model(directory: Path, source: str) -> PretrainedModel:
    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, **options)
        network: Any = transformers.AutoModelForCausalLM.from_pretrained(
            directory, dtype=torch.float32, output_loading_info=True, **options
        )
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"pretrained_model={source} cannot be loaded as a causal model: {reason}") from None
    network, loading = network
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"pretrained_model={source} lacks {len(missing)} weights, such as {missing[0]}.")
    device = find_hardware(TrainerSpec()).device
    network.to(device).eval()

    @torch.no_grad()
    def compute_logits(ids: Indices) -> torch.Tensor:
        logits: torch.Tensor = network(torch.from_numpy(ids).to(device), use_cache=False).logits
        return logits

    def compute_nats(ids: Indices, target_count: int) -> NDArray[np.float64]:
        logits = compute_logits(ids[:, :-1])[:, -target_count:]
        targets = torch.from_numpy(ids[:, -target_count:]).to(device)
        nats = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return nats.view_as(targets).cpu().double().numpy()

    # A masked model such as BERT loads as a causal one, and can then read the token that it predicts.
    first, second = compute_logits(np.array([[1, 2, 3], [1, 4, 5]]))[:, 0]
    if not torch.allclose(first, second, rtol=1e-3, atol=1e-3):
        raise UserError(f"pretrained_model={source} is not causal: its predictions depend on later tokens.")
    bos_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    start_logits = torch.zeros_like(first) if bos_id is None else compute_logits(np.array([[bos_id]]))[0, 0]
    return PretrainedModel(
        CausalModel(compute_nats, BATCH_TOKENS),
        vocab_size=len(first),
        parameters=network.num_parameters(),
        max_context=getattr(network.config.get_text_config(), "max_position_embeddings", None),
        bos_id=bos_id,
        adds_bos=tokenizer("a")["input_ids"][0] == bos_id,
        first_token_bits=-start_logits.cpu().double().log_softmax(0).numpy() / np.log(2),
    )
