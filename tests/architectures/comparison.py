"""Compare one type on a candidate attention with the same weights on eager attention, in fp32."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import transformers_fa2
from tests.architectures import cases, inputs
from tests.architectures.tiny_configs import tiny_config
from tests.architectures.tiny_models import eager_model, model_classes, twin

PASSED, RAISED, WRONG, NOT_REACHED, NOT_BUILT = "passed", "raised", "wrong", "not reached", "not built"
# Both are shares of a tensor's largest value. Rounding moves an output by about 1e-5, and a wrong mask by 0.1 or more.
# Gradients get more room, because they jump where rounding moves the input of a ReLU across zero.
OUTPUT_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 1e-2
ATTENTION_OPS = str(Path(transformers_fa2.__file__).parent / "ops" / "attention")


@dataclass
class Outcome:
    """What became of one type, and what was run on it. The sweep writes it to its report."""

    status: str
    error: str = ""
    model_class: str = ""
    inputs: str = ""
    # The relative error of each case that was compared.
    errors: dict = field(default_factory=dict)
    # The cases for which eager gives no reference, with the reason.
    left_out: dict = field(default_factory=dict)
    # How often the first case called the candidate, and how often some part of the model still called eager.
    attention_calls: int = 0
    eager_calls: int = 0


class Case(NamedTuple):
    run: Callable
    batch: inputs.Batch
    expected: dict


def compare(name, attention="flash_attention_2", backend=None):
    with (
        # A default config may name a backbone on the Hub, and a model may fall back to a kernel there.
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            config, reference, kind, make_batch = runnable_reference(name)
        except Exception as error:
            return Outcome(NOT_BUILT, first_line(error))
        outcome = Outcome(PASSED, model_class=type(reference).__name__, inputs=kind)
        planned = plan(reference, make_batch, outcome.left_out)
        try:
            candidate = twin(reference, config, attention)
            if backend:
                transformers_fa2.patch(candidate, backend=backend)
        except Exception as error:
            outcome.status, outcome.error = RAISED, first_line(error)
            return outcome
        judge(reference, candidate, attention, planned, outcome)
        return outcome


def first_line(error):
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def runnable_reference(name):
    """The first class of the type, and the first kind of input, with which eager attention runs."""
    errors = []
    classes = model_classes(name)
    if not classes:
        raise LookupError(f"No class of {name} declares flash attention in this release.")
    config = tiny_config(classes[0].config_class)
    for model_class in classes[:3]:
        try:
            model = eager_model(model_class, config)
        except Exception as error:
            errors.append(error)
            continue
        for kind, make_batch in inputs.recipes(model):
            try:
                with counting_calls() as calls:
                    expect(model, cases.forward, next(iter(forward_batches(model, make_batch, ["right"]).values())))
            except Exception as error:
                errors.append(error)
                continue
            if has_switchable_attention(model, calls):
                return config, model, kind, make_batch
            errors.insert(0, LookupError(f"{model_class.__name__} calls no attention that can be switched."))
    raise errors[0] if errors else LookupError(f"There is no recipe for the inputs of {classes[0].__name__}.")


def has_switchable_attention(model, calls):
    """A quantizer or a convolutional backbone may inherit the flag from its family."""
    names = vars(sys.modules[type(model).__module__])
    looks_up = any(code.co_name in ("get_interface", "eager_attention_forward") for code in calls)
    return looks_up or any(name.endswith("FlashAttention2") for name in names)


def forward_batches(model, make_batch, paddings):
    batches = {}
    for padding in paddings:
        name = "unpadded" if padding == "none" else f"{padding}-padded"
        batch = make_batch(padding)
        if "decoder_input_ids" in inputs.accepted(model.forward):
            for length in inputs.DECODER_LENGTHS:
                batches[f"{name}, {length} decoder length"] = inputs.with_decoder(batch, length, padding)
        else:
            batches[name] = batch
    return batches


def expect(reference, run, batch):
    expected = run(reference, batch)
    if not all(tensor.isfinite().all() for tensor in expected.values()):
        raise ValueError("Eager attention gives values that are not finite.")
    if not any(tensor.any() for tensor in expected.values()):
        raise ValueError("Eager attention gives nothing to compare.")
    return Case(run, batch, expected)


def plan(reference, make_batch, left_out):
    """Every case that applies to this model and that eager can run, with eager's results."""
    names = inputs.accepted(reference.forward)
    batch = make_batch("right")
    has_encoder = "decoder_input_ids" in names
    is_decoder = "attention_mask" in batch.arguments and not has_encoder and is_causal(reference)
    paddings = ["right", *(["none"] if batch.mask is not None else []), *(["left"] if is_decoder else [])]
    batches = forward_batches(reference, make_batch, paddings)
    wanted = {name: ([cases.forward], batch) for name, batch in batches.items()}
    wanted["gradients"] = [cases.gradients], next(iter(batches.values()))
    if is_decoder and "input_ids" in batch.arguments:
        wanted["decoding"] = [cases.generate, cases.decode], batches["left-padded"]
        wanted["unpadded decoding"] = [cases.generate, cases.decode], batches["unpadded"]
    elif has_encoder and reference.can_generate():
        wanted["decoding"] = [cases.generate], batch
    planned = {}
    for name, (runs, batch) in wanted.items():
        for run in runs:
            try:
                planned[name] = expect(reference, run, batch)
                left_out.pop(name, None)
                break
            except Exception as error:
                left_out[name] = first_line(error)
    return planned


def is_causal(model):
    has_cache = not {"cache", "past_key_values"}.isdisjoint(inputs.accepted(model.forward))
    return model.can_generate() or (
        has_cache and any(getattr(module, "is_causal", False) for module in model.modules())
    )


def judge(reference, candidate, attention, planned, outcome):
    """Run every case even after one has raised, since a wrong result is worse than an error and must not be hidden."""
    raised, wrong = [], []
    for index, (name, case) in enumerate(planned.items()):
        try:
            with counting_calls(enabled=index == 0) as calls:
                actual = case.run(candidate, case.batch)
        except Exception as error:
            raised.append(f"{first_line(error)} ({name})")
            continue
        outcome.attention_calls += sum(count for code, count in calls.items() if is_candidate(code, attention))
        outcome.eager_calls += sum(count for code, count in calls.items() if code.co_name == "eager_attention_forward")
        error, where = relative_error(actual, case)
        is_wrong = error > (GRADIENT_TOLERANCE if case.run is cases.gradients else OUTPUT_TOLERANCE)
        if is_wrong and name in ("left-padded", "decoding") and reads_left_padding(reference, case):
            outcome.left_out[name] = "Eager's own result depends on the tokens under the padding."
            continue
        outcome.errors[name] = error
        if is_wrong:
            wrong.append(f"{where} is off by {error:.2g} of its size ({name})")
    if wrong:
        outcome.status, outcome.error = WRONG, wrong[0]
    elif raised:
        outcome.status, outcome.error = RAISED, raised[0]
    elif not outcome.attention_calls and attention != "eager":
        outcome.status, outcome.error = NOT_REACHED, f"The model ran without calling {attention}."


def reads_left_padding(reference, case):
    """A query in the left padding has no key, so its output is arbitrary. Some recurrent layers carry that forward."""
    has_encoder = "decoder_input_ids" in inputs.accepted(reference.forward)
    tokens = case.batch.arguments.get("input_ids")
    if has_encoder or tokens is None or tokens.shape != case.batch.mask.shape:
        return False
    error, _ = relative_error(case.run(reference, inputs.with_other_padding_tokens(case.batch)), case)
    return error > OUTPUT_TOLERANCE


def relative_error(actual, case):
    """The largest error as a share of its tensor's largest value, and the name of that tensor."""
    sizes = {name: tensor.abs().max().item() for name, tensor in case.expected.items() if tensor.numel()}
    # Some gradients, such as that of the keys' bias, are zero but for rounding, so they are measured by the others.
    smallest_size = max(sizes.values()) * (1e-2 if case.run is cases.gradients else 1e-6)
    errors = []
    for name, size in sizes.items():
        if name not in actual or actual[name].shape != case.expected[name].shape:
            return float("inf"), name
        error = (actual[name] - case.expected[name]).abs().nan_to_num(nan=float("inf")).max().item()
        errors.append((error / max(size, smallest_size), name))
    return max(errors)


def is_candidate(code, attention):
    """Whether `code` is the registered function, or this package's attention op, which some classes call directly."""
    registered = getattr(ALL_ATTENTION_FUNCTIONS.get(attention), "__code__", None)
    is_op = code.co_filename.startswith(ATTENTION_OPS)
    return code is registered or (
        attention == "flash_attention_2" and (is_op or code.co_name == "_flash_attention_forward")
    )


@contextmanager
def counting_calls(enabled=True):
    """Count the calls of each Python function. Wrapping the attention would change the thing under test."""
    calls = Counter()

    def count(frame, event, argument):
        calls[frame.f_code] += 1

    previous = sys.gettrace()
    if enabled:
        sys.settrace(count)
    try:
        yield calls
    finally:
        sys.settrace(previous)
