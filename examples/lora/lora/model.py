"""The frozen language model with its adapter, and a site's text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from numpy.typing import NDArray

# It is in the code and not in the config, so that a site which approves the app knows it.
MODEL = "distilbert/distilgpt2"
BLOCK_TOKENS = 64
HELD_OUT_EVERY = 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(rank: int, seed: int, adapter: Mapping[str, NDArray[np.float32]]) -> Any:
    """Without an adapter, each site draws the same first one from the seed."""
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(base, config)
    if adapter:
        tensors = {name: torch.tensor(array) for name, array in adapter.items()}
        peft.set_peft_model_state_dict(model, tensors)
    return model.to(DEVICE)


def adapter_of(model: Any) -> dict[str, torch.Tensor]:
    return dict(peft.get_peft_model_state_dict(model, save_embedding_layers=False))


def read_blocks(path: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The blocks of tokens for training, and those that are held out."""
    text = Path(path).read_text(encoding="utf-8-sig")
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    count = len(tokens) // BLOCK_TOKENS
    if count < HELD_OUT_EVERY:
        raise ValueError(f"{path} has fewer than {HELD_OUT_EVERY * BLOCK_TOKENS} tokens")
    blocks = torch.tensor(tokens[: count * BLOCK_TOKENS]).view(count, BLOCK_TOKENS)
    is_held_out = torch.arange(count) % HELD_OUT_EVERY == 0
    return blocks[~is_held_out], blocks[is_held_out]


def loss_on(model: Any, blocks: torch.Tensor) -> torch.Tensor:
    blocks = blocks.to(DEVICE)
    return model(input_ids=blocks, labels=blocks).loss
