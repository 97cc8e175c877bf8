"""Padded batches for each kind of model, chosen by the arguments of its `forward`."""

import inspect
from dataclasses import dataclass

import torch

from tests.architectures import media
from tests.architectures.tiny_configs import ORDINARY_TOKENS, WIDTH
from tests.testing_utils import DEVICE

# Two rows are longer than the window, and the third grows past it while decoding.
LENGTHS = (13, 9, 4)
# A decoder's padding differs from its encoder's, so that cross attention with the wrong one of the two masks shows.
DECODER_LENGTHS = {"equal": (7, 13, 10), "unequal": (5, 8, 3)}


@dataclass
class Batch:
    """The arguments of one call, and a `(batch, length)` mask of the real positions of its main output."""

    arguments: dict
    mask: torch.Tensor | None = None
    # The mask of the encoder's outputs, if the model also has a decoder.
    encoder_mask: torch.Tensor | None = None

    def __post_init__(self):
        self.arguments = {name: to_device(value) for name, value in self.arguments.items()}


def to_device(value):
    return value.to(DEVICE) if torch.is_tensor(value) else value


def accepted(function):
    return inspect.signature(function).parameters


def padding_mask(lengths, padding):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"right": mask, "left": mask.flip(1), "none": torch.ones_like(mask)}[padding]


def random_tokens(*shape):
    return torch.randint(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, shape)


def recipes(model):
    """Yields a name and a function from the side of the padding to a batch. The first that eager can run is used."""
    names = accepted(model.forward)
    images = list(media.images(model.config, names))
    sounds = list(media.sounds(model.config, names))
    if "input_ids" in names:
        for kind, extra, _ in [*images, *sounds]:
            # A model with two towers has no placeholders, and neither has one that attends across to an image.
            if placeholder_token(model.config, extra) is not None:
                yield f"text and {kind}", lambda padding, extra=extra: text_with_placeholders(model, padding, extra)
            else:
                yield f"text beside {kind}", lambda padding, extra=extra: text(model, padding, extra)
        yield "text", lambda padding: text(model, padding, {})
        yield "codebooks", lambda padding: codebooks(model, padding)
    for kind, extra, mask_name in [*images, *sounds]:
        yield kind, lambda padding, extra=extra, mask_name=mask_name: media_alone(extra, mask_name, padding)
    for name in ("inputs_embeds", "hidden_states", "query_embeds"):
        if name in names:
            yield "embeddings", lambda padding, name=name: embeddings(model, padding, name)


def text(model, padding, extra):
    mask = padding_mask(LENGTHS, padding)
    tokens = random_tokens(*mask.shape)
    # CLIP and its relatives pool at the end-of-text token, which is the highest id.
    end_token = getattr(model.config.get_text_config(), "eos_token_id", None)
    if not model.can_generate() and isinstance(end_token, int):
        last = (mask * torch.arange(mask.shape[1])).argmax(1)
        tokens[torch.arange(len(mask)), last] = max(end_token, ORDINARY_TOKENS.stop)
    return Batch({**extra, "input_ids": tokens, "attention_mask": mask}, mask)


def codebooks(model, padding):
    mask = padding_mask(LENGTHS, padding)
    count = media.setting(model.config, "num_codebooks", "n_codes_total", "num_channels")
    arguments = {"input_ids": random_tokens(*mask.shape, count), "attention_mask": mask}
    if "codebook_idx" in accepted(model.forward):
        arguments["codebook_idx"] = 2
    # MusicGen folds the codebooks into the batch.
    if "Musicgen" in type(model).__name__:
        arguments["input_ids"] = arguments["input_ids"].transpose(1, 2).flatten(0, 1)
    return Batch(arguments, mask)


def embeddings(model, padding, name):
    mask = padding_mask(LENGTHS, padding)
    arguments = {name: torch.randn(*mask.shape, WIDTH)}
    if "attention_mask" not in accepted(model.forward):
        return Batch(arguments)
    return Batch({**arguments, "attention_mask": mask}, mask)


def media_alone(extra, mask_name, padding):
    if mask_name is None:
        return Batch(extra)
    mask = torch.ones_like(extra[mask_name]) if padding == "none" else extra[mask_name]
    return Batch({**extra, mask_name: mask}, mask.flatten(1))


def placeholder_token(config, extra):
    modality = "image" if "pixel_values" in extra else "audio"
    return getattr(config, f"{modality}_token_id", getattr(config, f"{modality}_token_index", None))


def text_with_placeholders(model, padding, extra):
    """Each row is two words, a placeholder for each feature of its image or sound, and more words."""
    placeholder = placeholder_token(model.config, extra)
    total = count_features(model, extra)
    counts = media.split_between_rows(total, extra)
    mask = padding_mask([length + count for length, count in zip(LENGTHS, counts, strict=True)], padding)
    tokens = random_tokens(*mask.shape)
    for row, count in enumerate(counts):
        start = mask[row].argmax() + 2
        tokens[row, start : start + count] = placeholder
    arguments = {**extra, "input_ids": tokens, "attention_mask": mask}
    for name in {"token_type_ids", "mm_token_type_ids"} & accepted(model.forward).keys():
        arguments[name] = (tokens == placeholder).long()
    return Batch(arguments, mask)


@torch.no_grad()
def count_features(model, extra):
    method = "get_image_features" if "pixel_values" in extra else "get_audio_features"
    encode = getattr(model if hasattr(model, method) else model.base_model, method)
    features = encode(**Batch(extra).arguments, return_dict=True).pooler_output
    return sum(part.numel() // part.shape[-1] for part in features)


def with_decoder(batch, length, padding):
    mask = padding_mask(DECODER_LENGTHS[length], padding)
    arguments = {"decoder_input_ids": random_tokens(*mask.shape), "decoder_attention_mask": mask}
    return Batch(batch.arguments | arguments, mask, encoder_mask=batch.mask)


def with_other_padding_tokens(batch):
    tokens, is_real = batch.arguments["input_ids"], batch.arguments["attention_mask"].bool()
    return Batch({**batch.arguments, "input_ids": tokens.where(is_real, ORDINARY_TOKENS.start)}, batch.mask)
