"""Tile sizes for the kernels. `utils/compile_kernels.py` checks each against the device's shared memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from ..integers import cdiv, next_power_of_two
from .devices import is_hopper


class Tile(NamedTuple):
    rows: int  # that a program owns
    columns: int  # that it visits in one step
    warps: int
    stages: int
    registers: int | None = None  # a cap, where it lets two programs share a multiprocessor

    @property
    def launch_options(self) -> dict[str, Any]:
        # Triton 3.9 warns unless fused multiply-add is asked for.
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers, "enable_fp_fusion": True}


class AttentionTiles(NamedTuple):
    forward: Tile
    query_gradient: Tile
    key_gradient: Tile
    value_gradient: Tile | None = None  # for a pass of its own, where dK and dV do not fit in the registers together


# By padded head size. The fastest tiles leave room for two programs, so that one multiplies during the other's softmax.
HOPPER_TILES = {
    64: AttentionTiles(Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    128: AttentionTiles(Tile(128, 64, 8, 2, 128), Tile(128, 32, 8, 3, 128), Tile(64, 32, 4, 3)),
    256: AttentionTiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(128, 32, 8, 3), Tile(128, 64, 8, 2)),
    512: AttentionTiles(Tile(64, 32, 8, 2), Tile(64, 32, 8, 1), Tile(16, 32, 4, 2)),
}
# Every other GPU gets tiles that fit the 101,376 bytes of an RTX 4090.
SMALL_TILES = {
    64: AttentionTiles(Tile(128, 64, 4, 3), Tile(128, 32, 4, 3), Tile(64, 32, 4, 3)),
    128: AttentionTiles(Tile(128, 32, 8, 3), Tile(64, 32, 4, 3), Tile(64, 32, 8, 2)),
    256: AttentionTiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 8, 2)),
    512: AttentionTiles(Tile(32, 16, 4, 2), Tile(16, 16, 4, 1), Tile(16, 16, 8, 1)),
}


def attention_tiles(device: torch.device, width: int) -> AttentionTiles:
    return (HOPPER_TILES if is_hopper(device) else SMALL_TILES)[max(width, 64)]


def paged_tile(device: torch.device, width: int, pairs: int, alignment: int) -> Tile:
    """For `pairs` of a query and a head that share their keys, of which the tensor cores take at least 16.

    Below an `alignment` of 4 bytes, Triton cannot pipeline the loads of keys. It then puts the softmax weights into
    the shared memory that the keys have just left, and ptxas 12.8 builds their `wgmma` descriptor from registers that
    it never set. Two warps are too few for `wgmma`, so that tile multiplies with `mma.sync`.
    """
    if alignment < 4:
        return Tile(16, 32 if width <= 64 else 16, 2, 1)
    if pairs > 64:
        return attention_tiles(device, width).forward
    if width > 256:
        return Tile(16, 16, 4, 3)
    return Tile(16 if pairs <= 16 else 32, 64 if width <= 128 else 32, 4, 3)


def fp8_paged_tile(device: torch.device, width: int, pairs: int) -> Tile:
    """It visits a page a step. Hopper's tensor cores take as few as 8 pairs."""
    rows = 8 if pairs <= 8 and is_hopper(device) else 32 if pairs > 64 and width <= 128 else 16
    return Tile(rows, 64, 4, 3 if width <= 128 else 2 if width <= 256 else 1)


def streams_weights(device: torch.device, tokens: int, sizes: Sequence[int], fp8: bool = False) -> bool:
    """Whether `streamed_linear` beats cuBLAS and the small kernels around it, for matrices of these output sizes."""
    if tokens == 1:
        return True
    if not (is_hopper(device) or triton.knobs.runtime.interpret):
        return False
    # A lone matrix has too few programs, unless it is large and they are quick.
    return tokens <= (128 if fp8 else 64) if len(sizes) > 1 else tokens <= 32 and sizes[0] >= 4096


def linear_tile(tokens: int, inputs: int, outputs: int, gated: bool, fp8: bool) -> Tile:
    """`rows` counts outputs, and `columns` inputs."""
    if triton.knobs.runtime.interpret:  # its time goes by the number of programs
        return Tile(64, 64, 4, 1)
    if fp8:
        return _fp8_linear_tile(tokens, inputs, outputs, gated)
    if tokens > 1:
        return Tile(64, 128, 4, 4 if gated else 6)
    if not gated and outputs <= 2048 <= inputs:  # so few programs that each must have many loads in flight
        return Tile(2, 2048, 4, 1)
    rows = 2 if gated else 4
    if inputs < 4096:
        return _narrow_linear_tile(inputs, outputs, gated)
    if inputs > 8192 and outputs >= 4096:
        return Tile(2 * rows, 2048, 8, 1)
    return Tile(rows, 1024 if outputs <= inputs <= 8192 else 2048, 4, 1)


def _narrow_linear_tile(inputs: int, outputs: int, gated: bool) -> Tile:
    """For one token. These were timed inside whole layers, where a kernel loads its first tile early."""
    if gated:
        return Tile(2, 1024 if inputs * outputs > 2**24 else 512, 2, 1)
    if inputs >= 3072:
        return Tile(4, 1024, 4, 1)
    return Tile(2, 1024, 2, 1) if inputs == 2048 else Tile(4, 512, 2, 1)


def expert_tile(device: torch.device, tokens: int) -> Tile:
    """As `linear_tile`. One token has so few experts that only small tiles give each SM several programs."""
    if triton.knobs.runtime.interpret:
        return Tile(64, 64, 4, 1)
    if tokens == 1:
        return Tile(16, 256, 2, 4)
    return Tile(64, 128, 4, 3) if is_hopper(device) else Tile(64, 64, 4, 3)


def shrink_tile(tokens: int, inputs: int, rank: int, has_norm: bool) -> tuple[Tile, int, int]:
    """For LoRA's A: a tile of it, a program's tokens, and its steps. These come from counting programs, not timing."""
    if tokens == 1:  # one step, which for a norm must span the input
        columns = max(next_power_of_two(inputs if has_norm else min(inputs, 4096)), 16)
        return Tile(16 if triton.knobs.runtime.interpret else 1, columns, 8, 1), 1, 1
    # Every program that multiplies by B reads all splits, so there are only as many as it takes to occupy the SMs.
    tile_tokens, splits = (16, 8) if tokens <= 128 else (16, 4) if tokens <= 1024 else (64, 1)
    return Tile(16 if rank <= 16 else 32, 128, 4, 3), tile_tokens, cdiv(inputs, 128 * splits)


# For LoRA's B after a GEMM. `rows` counts outputs, and `columns` tokens.
EXPAND_TILE = Tile(128, 32, 4, 1)


def _fp8_linear_tile(tokens: int, inputs: int, outputs: int, gated: bool) -> Tile:
    if tokens > 1:
        return Tile(128, 128, 8, 4) if gated else Tile(64, 256, 4, 5) if tokens <= 64 else Tile(64, 128, 4, 7)
    if gated or inputs < 4096:
        return Tile(4, 512, 1, 1)
    return Tile(16 if inputs > 8192 and outputs >= 4096 else 4, 2048, 4, 1)
