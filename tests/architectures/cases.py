"""What is run on both models. Each case returns the tensors to compare, by name, without their padded positions."""

import torch

from tests.architectures.inputs import accepted, random_tokens
from tests.architectures.media import SOUND_MASKS
from tests.testing_utils import DEVICE

DECODE_STEPS = 4
# These outputs include padded positions that no mask of the batch describes. The logits depend on their real parts.
NOT_COMPARED = ("loss", "router", "image_outputs", "audio_outputs")


def call(model, **arguments):
    # Some models draw noise or masks even in evaluation mode.
    torch.manual_seed(0)
    return model(**{name: value.clone() if torch.is_tensor(value) else value for name, value in arguments.items()})


@torch.no_grad()
def forward(model, batch):
    return real_outputs(call(model, **batch.arguments), batch)


def gradients(model, batch):
    """The gradient of a random projection of the real outputs. A plain sum would cancel in the last norm."""
    generator = torch.Generator().manual_seed(0)
    outputs = real_outputs(call(model, **batch.arguments), batch).values()
    loss = sum((output * torch.randn(output.shape, generator=generator).to(DEVICE)).sum() for output in outputs)
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    values = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return dict(zip(parameters, values, strict=True))


@torch.no_grad()
def generate(model, batch):
    """The logits of `generate`. The tokens are forced, so that a near tie cannot send the two models apart."""
    torch.manual_seed(0)
    output = model.generate(
        **batch.arguments,
        max_new_tokens=DECODE_STEPS + 1,
        do_sample=False,
        use_cache=True,
        forced_eos_token_id=None,
        pad_token_id=0,
        decoder_start_token_id=1,
        prefix_allowed_tokens_fn=lambda row, tokens: [20 + row + len(tokens) % 50],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return {"logits": torch.stack(output.logits)}


@torch.no_grad()
def decode(model, batch):
    """Steps with a cache, for a decoder that has no `generate` of the usual kind."""
    cache_name = "cache" if "cache" in accepted(model.forward) else "past_key_values"
    output = call(model, **batch.arguments, use_cache=True)
    mask = batch.arguments["attention_mask"]
    steps = {}
    for step, tokens in enumerate(random_tokens(DECODE_STEPS, len(mask), 1).to(DEVICE)):
        mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
        output = call(model, input_ids=tokens, attention_mask=mask, use_cache=True, **{cache_name: output[cache_name]})
        steps[f"step {step}"] = output[0]
    return steps


def real_outputs(output, batch):
    outputs = {}
    for name, tensor in float_tensors(output, "output"):
        if (mask := mask_of(name, batch)) is not None:
            tensor = without_padding(tensor, mask.bool().to(DEVICE))
        # Detectors fill the places of impossible boxes with the largest float or with infinity.
        outputs[name] = tensor.masked_fill(tensor.abs() > 1e30, 0)
    return outputs


def mask_of(output_name, batch):
    if "image" in output_name or "vision" in output_name:
        return batch.arguments.get("pixel_attention_mask")
    if "audio" in output_name and "input_ids" in batch.arguments:
        return next((batch.arguments[name] for name in SOUND_MASKS if name in batch.arguments), None)
    if "encoder" in output_name and "decoder_input_ids" in batch.arguments:
        return batch.encoder_mask
    return batch.mask


def without_padding(tensor, mask):
    rows, length = mask.shape
    if tensor.ndim < 3 or len(tensor) % rows:
        return tensor
    mask = mask.repeat_interleave(len(tensor) // rows, dim=0)
    if tensor.shape[1] == length:
        return tensor[mask]
    if tensor.ndim > 3 and tensor.shape[2] == length:
        return tensor.transpose(1, 2)[mask]
    # An audio encoder has fewer frames than its input, and the same share of them is real, give or take one.
    frames = tensor.shape[1]
    real_frames = torch.where(mask.all(1), frames, mask.sum(1) * frames // length - 1)
    return tensor[torch.arange(frames, device=DEVICE) < real_frames[:, None]]


def float_tensors(value, name):
    if torch.is_tensor(value):
        if value.is_floating_point() and value.numel() and not any(word in name for word in NOT_COMPARED):
            yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from float_tensors(item, f"{name}.{key}")
