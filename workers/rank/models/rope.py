"""Rotary position embeddings, with the scalings that Llama-family models use.

Checkpoints pair dimension `i` of a head with `i + dim / 2`. We load queries and keys with each pair
side by side instead, which changes no dot product and makes the rotation one complex product.
"""

import math
from typing import Any

import torch
from torch import Tensor

from workers.config import ModelConfig


def pair_up(rows: Tensor, head_dim: int) -> Tensor:
    """Reorder the rows of a query's or key's weight, bias or norm."""
    return torch.unflatten(rows, 0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def rotations(config: ModelConfig, positions: int) -> Tensor:
    """The table of rotations, in float32: (position, pair, cosine or sine)."""
    if config.library:  # transformers' layers rotate for themselves.
        return torch.empty(positions, 0, 2)
    rope, dim = config.rope, config.head_dim
    speeds = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    gain = 1.0
    match rope["rope_type"]:
        case "none":
            speeds.zero_()
        case "linear":
            speeds /= rope["factor"]
        case "llama3":
            turns = rope["original_max_position_embeddings"] * speeds / (2 * math.pi)
            kept = _ramp(turns, rope["low_freq_factor"], rope["high_freq_factor"])
            speeds = torch.lerp(speeds / rope["factor"], speeds, kept)
        case "yarn":
            slowed = _ramp(torch.arange(dim // 2), *_yarn_pairs(rope, dim))
            speeds = torch.lerp(speeds, speeds / rope["factor"], slowed)
            gain = _yarn_gain(rope)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), speeds)
    return torch.stack([angles.cos(), angles.sin()], dim=-1) * gain


def _ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_pairs(rope: dict[str, Any], dim: int) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times over the original context."""
    circles = rope["original_max_position_embeddings"] / (2 * math.pi)
    low, high = (
        dim / 2 * math.log(circles / turns, rope["rope_theta"])
        for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, dim - 1)


def _yarn_gain(rope: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
