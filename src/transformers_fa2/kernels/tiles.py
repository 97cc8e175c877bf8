"""Tile sizes for the attention kernels. `utils/compile_kernels.py` checks each against the device's shared memory."""

import functools
from typing import NamedTuple

import torch
import triton


class Tile(NamedTuple):
    rows: int  # that a program owns
    columns: int  # that it visits in one step
    warps: int
    stages: int
    registers: int | None = None  # a cap, where it lets two programs share a multiprocessor

    @property
    def launch_options(self) -> dict[str, int | None]:
        # Triton 3.9 warns unless fused multiply-add is asked for.
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers, "enable_fp_fusion": True}


class AttentionTiles(NamedTuple):
    forward: Tile
    query_gradient: Tile
    key_gradient: Tile


# By padded head size. The fastest tiles leave room for two programs, so that one multiplies during the other's softmax.
HOPPER_TILES = {
    64: AttentionTiles(Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    128: AttentionTiles(Tile(128, 64, 8, 2, 128), Tile(128, 32, 8, 3, 128), Tile(64, 32, 4, 3)),
    256: AttentionTiles(Tile(128, 64, 8, 2), Tile(64, 32, 4, 2), Tile(64, 32, 8, 2)),
}
# Every other GPU gets tiles that fit the 101,376 bytes of an RTX 4090.
SMALL_TILES = {
    64: AttentionTiles(Tile(128, 64, 4, 3), Tile(128, 32, 4, 3), Tile(64, 32, 4, 3)),
    128: AttentionTiles(Tile(128, 32, 8, 3), Tile(64, 32, 4, 3), Tile(64, 32, 8, 2)),
    256: AttentionTiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 8, 2)),
}


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def attention_tiles(device: torch.device, width: int, dropout: bool) -> AttentionTiles:
    """Dropout's random bits take as many registers again as the scores, so it gets the small tiles everywhere."""
    return (HOPPER_TILES if is_hopper(device) and not dropout else SMALL_TILES)[max(width, 64)]


DECODE = [64, 4, 3]


def decode_tile(device: torch.device, width: int, pairs: int, page_size: int) -> Tile:
    """For `pairs` of a query and a head that share their keys. The matrix units take 16 rows at least."""
    rows = 16 if pairs <= 16 else 32
    return Tile(rows, *DECODE) if width <= 128 else Tile(rows, 32, 4, 3)


def linear_tile(device: torch.device, tokens: int, inputs: int, outputs: int, gated: bool) -> Tile:
    """`rows` counts outputs, and `columns` inputs."""
    if triton.knobs.runtime.interpret:  # its time goes by the number of programs
        return Tile(64, 64, 4, 1)
    if tokens == 1:
        columns = min(max(inputs & -inputs, 512), 2048)
        return Tile(8192 // columns // (1 + gated), columns, min(columns // 256, 4), 1)
    return Tile(64, 64 if gated else 128, 4, 4)


def streams_weights(device: torch.device, tokens: int, outputs: int) -> bool:
    """Whether `streamed_linear` beats cuBLAS and the small kernels around it."""
    return tokens == 1 or (tokens <= 64 and (is_hopper(device) or triton.knobs.runtime.interpret))
