"""The parts of FLUX.2 klein 4B in diffusers and transformers, with random weights.

They are made on PyTorch's default device, in its default type.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch

TEXT_TOKENS = 512
CONTEXT_WIDTH = 7680
WIDTH, HEADS = 3072, 24


def with_random_weights(make: Callable[[], torch.nn.Module]) -> Any:
    """Far quicker than the module's own initialisation."""
    with torch.device("meta"):
        module = make()
    module.to_empty(device=torch.get_default_device()).requires_grad_(False)
    for name, parameter in module.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.uniform_(*((0.5, 1.5) if is_gain else (-0.03, 0.03)))
    for buffer in module.buffers():
        buffer.fill_(1)
    return module.eval()


def transformer(double_blocks: int = 5, single_blocks: int = 20) -> Any:
    return with_random_weights(
        lambda: diffusers.Flux2Transformer2DModel(
            num_layers=double_blocks,
            num_single_layers=single_blocks,
            num_attention_heads=HEADS,
            joint_attention_dim=CONTEXT_WIDTH,
            guidance_embeds=False,
        )
    )


def vae() -> Any:
    return with_random_weights(diffusers.AutoencoderKLFlux2)


def save_text_encoder(folder: Path) -> None:
    """Qwen3-4B as far as it is read, with a tokenizer of single bytes."""
    import tokenizers
    import transformers

    config = transformers.Qwen3Config(
        hidden_size=CONTEXT_WIDTH // 3,
        intermediate_size=9728,
        num_hidden_layers=27,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    model = with_random_weights(lambda: transformers.Qwen3ForCausalLM(config))
    model.tie_weights()
    model.save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: token for token, byte in enumerate(alphabet)}
    transformers.Qwen2Tokenizer(vocabulary, merges=[]).save_pretrained(folder)


def positions(side: int, references: int = 0) -> dict[str, torch.Tensor]:
    rows = range(side // 16)
    return {
        "img_ids": torch.tensor(
            [(10 * i, row, col, 0) for i in range(1 + references) for row in rows for col in rows]
        ),
        "txt_ids": torch.tensor([(0, 0, 0, place) for place in range(TEXT_TOKENS)]),
    }


def step_of(model: Any, side: int, references: int = 0) -> Callable[[], object]:
    # packdot projects the text once for all steps, so that is left out here too.
    model.context_embedder = torch.nn.Identity()
    time, ids = torch.ones(1), positions(side, references)
    latent, text = torch.randn(1, len(ids["img_ids"]), 128), torch.randn(1, TEXT_TOKENS, WIDTH)
    return lambda: model(latent, text, time, **ids)


def decoding_of(model: Any, side: int) -> Callable[[], object]:
    model.to(memory_format=torch.channels_last)
    latent = torch.randn(1, 32, side // 8, side // 8)
    return lambda: model.decode(latent)


def encoding_of(model: Any, side: int) -> Callable[[], object]:
    model.to(memory_format=torch.channels_last)
    picture = torch.randn(1, 3, side, side)
    return lambda: model.encode(picture)
