"""Compile every kernel for GPUs that this machine does not have, and check that each fits their shared memory."""

import importlib
import itertools
import os
import pkgutil
import re
import sys
from concurrent.futures import ProcessPoolExecutor

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from offline import compiling_for, registers_and_stack

from transformers_fa2 import kernels
from transformers_fa2.kernels import Norm, configs
from transformers_fa2.kernels.activation import activation, activation_gradients
from transformers_fa2.kernels.append import Fp8Cache, rotate_append
from transformers_fa2.kernels.attention import Inputs, Scoring
from transformers_fa2.kernels.attention.hopper.launcher import HopperAttention
from transformers_fa2.kernels.attention.layout import strides
from transformers_fa2.kernels.attention.paged import Pages, attend_to_pages
from transformers_fa2.kernels.attention.portable import Attention
from transformers_fa2.kernels.cross_entropy import log_sum_exp, logit_gradients
from transformers_fa2.kernels.fp8.pointwise import add_scaled, expand, quantize
from transformers_fa2.kernels.linear import Scales, streamed_linear
from transformers_fa2.kernels.lora import Adapter, Dropout
from transformers_fa2.kernels.lora.expand import expand as expand_adapters
from transformers_fa2.kernels.lora.shrink import shrink
from transformers_fa2.kernels.norm import norm_gradients, normalize
from transformers_fa2.kernels.page_copy import copy_pages_at
from transformers_fa2.kernels.rotary import rotate
from transformers_fa2.kernels.sampling import process_scores
from transformers_fa2.ops.experts import add_experts, route

# The most that one block may have, by compute capability.
SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


def scoring(dtype, *features):
    return Scoring(
        softmax_scale=1.0,
        softcap=30.0 if "softcap" in features else None,
        alibi_slopes=torch.zeros(2, 8) if "alibi" in features else None,
        sinks=torch.zeros(8, dtype=dtype) if "sinks" in features else None,
        dropout_p=0.1 if "dropout" in features else None,
        seed=torch.zeros(2, dtype=torch.int64) if "dropout" in features else None,
    )


def attention(head_dim, value_dim, dtype, packed, *features, launcher_class=Attention):
    q, k, v = (torch.zeros(1, 32, *sizes, dtype=dtype) for sizes in ((8, head_dim), (2, head_dim), (2, value_dim)))
    offsets = torch.tensor([0, 32], dtype=torch.int32) if packed else None
    inputs = Inputs(q, k, v, scoring(dtype, *features), offsets, offsets)
    launcher = launcher_class(inputs, (-1, 0))
    out, lse = launcher.forward(inputs)
    if launcher_class is Attention or head_dim <= 128:
        launcher.backward(inputs, out, out, lse, deterministic=False)


def hopper_attention(*arguments):
    attention(*arguments, launcher_class=HopperAttention)


def hopper_pages(head_dim, dtype, group, page_size):
    q, pages = torch.zeros(1, 32, 2 * group, head_dim, dtype=dtype), torch.zeros(2, page_size, 2, head_dim, dtype=dtype)
    offsets, table = torch.tensor([0, 32], dtype=torch.int32), torch.zeros(1, 2, dtype=torch.int32)
    inputs = Inputs(q, pages, pages, scoring(dtype), offsets, offsets, table)
    HopperAttention(inputs, (-1, 0)).forward(inputs)


def paged(head_dim, dtype, queries, page_size, layout, *features):
    q, cache = torch.zeros(2, queries, 8, head_dim, dtype=dtype), torch.zeros(2, 64, 2, head_dim, dtype=dtype)
    table = lengths = torch.zeros(2, 2, dtype=torch.int64 if "indirect" in layout else torch.int32)
    pool, left_pad = table if "indirect" in layout else cache, lengths if layout == "left-padded" else None
    offsets = torch.zeros(3, dtype=torch.int32) if "ragged" in layout else None
    lengths = lengths if offsets is None else offsets
    pages = Pages(pool, pool, (strides(cache),) * 2, 2, head_dim, page_size, table, lengths, left_pad=left_pad)
    attend_to_pages(q, pages, (-1, 0), scoring(dtype, *features), 8, offsets)


def fp8_pages(head_dim, dtype, queries, *features):
    q, pool = torch.zeros(1, queries, 8, head_dim, dtype=dtype), torch.zeros(16, dtype=torch.float8_e4m3fn)
    offsets = torch.zeros(2, dtype=torch.int32)
    table = offsets[None]
    if "indirect" in features:
        pool = table = torch.zeros(2, dtype=torch.int64)
    pages = Pages(pool, pool, None, 2, head_dim, 64, table, offsets)
    attend_to_pages(q, pages, (-1, 0), scoring(dtype, *features), 8, offsets)


def sampling(top_k, top_p, min_p):
    process_scores(torch.zeros(2, 128256), torch.zeros(2, 5, dtype=torch.int64), 1.1, 0.7, top_k, top_p, min_p)


def page_copy():
    copy_pages_at(torch.zeros(4, dtype=torch.int64), 1, 2**17)


def fused_layer(tokens, dtype, has_biases):
    tokens = tokens if configs.streams_weights(torch.device("cpu"), tokens, [1024, 1024]) else 1
    x, weight = torch.zeros(tokens, 4096, dtype=dtype), torch.zeros(1024, 4096, dtype=dtype)
    bias = x[0] if has_biases else None
    norm = Norm(x[0], bias, 1e-5, has_biases)
    streamed_linear(x, [weight, weight[:256], weight[:256]], [bias] * 3, rms_norm=norm if tokens == 1 else None)
    streamed_linear(x, [weight] * 2, [bias] * 2, activation="silu")
    streamed_linear(x, [weight], [bias], add_to=x)
    normalize(x, norm, dtype, pdl=True)
    activation("gelu" if has_biases else "gelu_tanh", x, x, overwrite=True, pdl=True)
    states, addresses = x.view(tokens, 32, 128).split([16, 8, 8], dim=1), torch.zeros(2, dtype=torch.int64)
    norms = (Norm(x[0, :128], bias, 1e-5, has_biases),) * 2
    rotate_append(states, (x[:, :64],) * 2, norms, (addresses, addresses), addresses, Fp8Cache())


def other_layers(tokens, dtype):
    """What Gemma, OLMo, SmolLM3, Phi-3 and the mixtures of experts need beyond Llama."""
    x, addresses = torch.zeros(tokens, 2048, dtype=dtype), torch.zeros(2, dtype=torch.int64)
    norms = Norm(x[0, :1024], None, 1e-5, False, True), Norm(x[0, :512], None, 1e-5, False, True)
    states = x.view(tokens, 16, 128).split([8, 4, 4], dim=1)
    rotate_append(states, None, norms, (addresses, addresses), addresses, Fp8Cache())
    normalize(x, Norm(x[0], None, 1e-5, False, True), dtype, pdl=True, add_to=x)
    activation("silu", x, overwrite=False, joined=True)
    gate_up, down = torch.zeros(2, 1536, 2048, dtype=dtype), torch.zeros(2, 2048, 768, dtype=dtype)
    add_experts(x, route(x[:, :128], 8, True), gate_up, "silu", down, x)


def adapted_layer(tokens, dtype, rank, has_dropout):
    """Adapters in fp32 on the first and last of three matrices, and then on a gated pair."""
    x, weight = torch.zeros(tokens, 4096, dtype=dtype), torch.zeros(1024, 4096, dtype=dtype)
    dropout = Dropout(0.1, torch.zeros(1, dtype=torch.int64), 0) if has_dropout else None
    adapter = Adapter(torch.zeros(rank, 4096), torch.zeros(1024, rank), 2.0, dropout)
    norm = Norm(x[0], None, 1e-5, False) if tokens == 1 else None
    for adapters, name in (([[adapter], [], [adapter._replace(dropout=None)]], None), ([[adapter]] * 2, "silu")):
        updates, count = shrink(x, adapters, norm), len(adapters)
        if configs.streams_weights(torch.device("cpu"), tokens, [1024, 1024]):
            streamed_linear(x, [weight] * count, [None] * count, activation=name, rms_norm=norm, updates=updates)
        else:
            expand_adapters([x[:, :1024]] * count, updates, activation=name)


def training_layer(size, dtype, name, is_trained):
    x = torch.zeros(8, size, dtype=dtype)
    norm = Norm(x[0], x[0] if is_trained else None, 1e-5, is_trained)
    normalize(x, norm, dtype)
    norm_gradients(x, norm, x, (is_trained, is_trained))
    activation_gradients(name, x, None if is_trained else x, x, overwrite=True)
    rotate(x.view(1, 8, -1, 64), x[None, :, :32], x[None, :, :32], transposed=is_trained)
    counted = x[:, 0] == 0
    logit_gradients(x, counted, counted.long(), log_sum_exp(x, counted), torch.ones(()))


def fp8_layer(tokens, inputs, dtype, head_dim, is_static):
    tokens = tokens if configs.streams_weights(torch.device("cpu"), tokens, [1024, 1024], True) else 1
    x, weight = torch.zeros(tokens, inputs, dtype=dtype), torch.zeros(1024, inputs, dtype=torch.float8_e4m3fn)
    weight_scale, static = torch.zeros(1024, 1), torch.zeros(1) if is_static else None
    quantize(x, static, activation="silu", up=x)
    codes, scales = quantize(x, static, norm=Norm(x[0], x[0] if is_static else None, 1e-5, is_static))
    expand(weight, weight_scale, dtype)
    add_scaled(x, x.float(), scales, weight_scale, x[0])
    for count, name in ((3, None), (2, "silu")):
        options = {"activation": name, "scales": Scales([weight_scale] * count, scales, dtype)}
        streamed_linear(codes, [weight] * count, [None] * count, **options)
    states, addresses = (torch.zeros(2, 8, head_dim, dtype=dtype),) * 3, torch.zeros(2, dtype=torch.int64)
    pools, fp8 = (addresses, addresses), Fp8Cache(64, True, (static, static))
    rotate_append(states, (x[:, :64],) * 2, None, pools, addresses, fp8)
    pages = Pages(*pools, None, 2, head_dim, 64, addresses, addresses)
    attend_to_pages(states[0][:, None], pages, (-1, 0), scoring(dtype), 8)


# Every row of the tile tables, and each compile-time option at least once.
CASES = [
    (attention, 128, 128, torch.bfloat16, True),
    (paged, 128, torch.bfloat16, 1, 64, "indirect"),
    (paged, 128, torch.bfloat16, 99, 64, "ragged and indirect"),
    (fused_layer, 1, torch.bfloat16, False),
    (training_layer, 5120, torch.bfloat16, "silu", False),
]
# Here sm89 stands in for sm80 and sm86, and sm120 for sm100, which have the same tiles and no less shared memory.
TILE_CASES = [
    (attention, 256, 256, torch.bfloat16, True),
    (attention, 512, 512, torch.bfloat16, True),
    (paged, 256, torch.float16, 9, 0, "dense"),
    (paged, 256, torch.float16, 99, 64, "ragged"),
    (paged, 512, torch.float16, 9, 64, "dense"),
    (other_layers, 1, torch.bfloat16),
    (other_layers, 64, torch.bfloat16),
]
# These add no larger tile, so they run only for one GPU with `wgmma` and for one without.
OPTION_CASES = [
    (attention, 64, 48, torch.float16, False, "softcap", "alibi", "sinks", "dropout"),
    (paged, 80, torch.float16, 9, 16, "left-padded", "softcap", "alibi", "sinks"),
    (paged, 59, torch.float16, 9, 0, "dense"),
    (paged, 60, torch.bfloat16, 9, 16, "dense"),
    (fused_layer, 64, torch.float16, True),
    (page_copy,),
    (sampling, 50, 0.9, 0.1),
    (training_layer, 64, torch.float16, "gelu_tanh", True),
]
FP8_CASES = [
    (fp8_layer, 1, 4096, torch.bfloat16, 128, False),
    (fp8_layer, 64, 14336, torch.float16, 256, True),
    (fp8_layer, 128, 4096, torch.bfloat16, 80, False),
    (fp8_pages, 128, torch.bfloat16, 99, "softcap", "sinks", "indirect"),
    (fp8_pages, 512, torch.bfloat16, 1),
]
HOPPER_CASES = [
    (hopper_attention, 64, 64, torch.float16, True),
    (hopper_attention, 96, 80, torch.bfloat16, False, "softcap", "sinks", "dropout"),
    (hopper_attention, 128, 128, torch.bfloat16, True),
    (hopper_attention, 256, 256, torch.bfloat16, True),
    (hopper_pages, 128, torch.bfloat16, 7, 64),
]
# Only Hopper streams weights for several tokens, so it has all of LoRA's kernels.
LORA_CASES = [
    (adapted_layer, 1, torch.bfloat16, 16, True),
    (adapted_layer, 64, torch.bfloat16, 16, False),
    (adapted_layer, 2048, torch.float16, 40, True),
]
JOBS = [
    *itertools.product(SHARED_BYTES, CASES),
    *itertools.product((89, 90), OPTION_CASES),
    *itertools.product((89, 90, 120), TILE_CASES),
    *itertools.product((89, 90), FP8_CASES),
    *itertools.product((100, 120), FP8_CASES[:1]),
    *itertools.product((90,), HOPPER_CASES + LORA_CASES),
]


def shares_a_descriptor_base(kernel):
    """Whether `wgmma` operands of two layouts lie at one address in shared memory, which ptxas 12.8 miscompiles."""
    # A descriptor is an address plus a constant, whose upper half holds the layout.
    sums = re.findall(r"add\.s64\s+%rd\d+, (%rd\d+), (-?\d{17,});", kernel.asm["ptx"])
    layouts = {(address, int(constant) >> 32) for address, constant in sums}
    return len(layouts) > len({address for address, _ in layouts})


def compile_case(capability, case):
    launch, *arguments = case
    with compiling_for(capability) as compiled:
        launch(*arguments)
    if unsafe := [kernel.name for kernel in compiled if shares_a_descriptor_base(kernel)]:
        raise RuntimeError(f"{unsafe[0]}{tuple(arguments)} may be miscompiled for sm{capability}; see `paged_tile`.")
    return [
        (capability, kernel.name, arguments, kernel.metadata.shared, *registers_and_stack(kernel))
        for kernel in compiled
    ]


def kernel_names():
    found = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    modules = (importlib.import_module(info.name) for info in found)
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


def main():
    with ProcessPoolExecutor(min(os.cpu_count(), 8)) as pool:
        results = list(itertools.chain.from_iterable(pool.map(compile_case, *zip(*JOBS, strict=True))))
    faults = [f"{name} is in no case" for name in kernel_names() - {result[1] for result in results}]
    for capability, name, arguments, shared, registers, stack in results:
        line = f"Triton {triton.__version__} sm{capability} {name}{tuple(arguments)}"
        print(f"{line}: {shared} shared bytes, {registers} registers, {stack} stack bytes")
        if shared > SHARED_BYTES[capability]:
            faults.append(f"{line} needs {shared} bytes of shared memory, and has {SHARED_BYTES[capability]}")
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
