"""Find the types that declare flash attention, and build tiny models of them whose attention matters to the output.

A type is one config class. Its name is its `model_type`, or `folder/ConfigClass` if the auto classes do not know it.
"""

import copy
import importlib
import math
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

from tests.testing_utils import DEVICE

MODELS = Path(transformers.__file__).parent / "models"
MOST_ELEMENTS = 8_000_000
# Newer releases withdraw the flag from this class, since its image tokens attend both ways. Other classes of the type
# keep it, but only this one takes images, so it must either be right or raise.
WITHDRAWN = {"Gemma3ForConditionalGeneration"}


def flash_capable_types():
    return sorted(name for folder in MODELS.iterdir() for name in types_in(folder.name))


def model_classes(name):
    """The flash-capable classes of a type, the most telling first. There are none if this release lacks the type."""
    folder = name.partition("/")[0] if "/" in name else model_type_to_module_name(name)
    return sorted(types_in(folder).get(name, []), key=lambda model_class: preference(name, model_class))


def types_in(folder):
    types = {}
    for path in sorted((MODELS / folder).glob("modeling_*.py")):
        if "_supports_flash_attn" not in path.read_text("utf-8"):
            continue
        module = importlib.import_module(f"transformers.models.{folder}.{path.stem}")
        for value in vars(module).values():
            if is_flash_capable(value) and value.__module__ == module.__name__:
                types.setdefault(type_name(value.config_class, folder), []).append(value)
    return {name: classes for name, classes in types.items() if name}


def is_flash_capable(value):
    return (
        isinstance(value, type)
        and issubclass(value, transformers.PreTrainedModel)
        and (value._supports_flash_attn or value.__name__ in WITHDRAWN)
        and value.forward is not nn.Module.forward
        and value.config_class not in (None, transformers.PreTrainedConfig)
    )


def type_name(config_class, folder):
    """None for a config that belongs to another folder, where it is found again."""
    if CONFIG_MAPPING_NAMES.get(config_class.model_type) != config_class.__name__:
        return f"{folder}/{config_class.__name__}"
    return config_class.model_type if model_type_to_module_name(config_class.model_type) == folder else None


def preference(name, model_class):
    """A class that generates covers the most, except in BERT's family, whose language model head is an afterthought."""
    class_name = model_class.__name__
    is_encoder = name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return (
        not class_name.endswith("ForConditionalGeneration"),
        is_encoder or not model_class.can_generate(),
        class_name != modeling_auto.MODEL_MAPPING_NAMES.get(name),
        not class_name.endswith("Model"),
    )


def build(model_class, config, attention):
    torch.manual_seed(0)
    return model_class._from_config(copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32).eval()


def eager_model(model_class, config):
    with torch.device("meta"):
        outline = build(model_class, config, "eager")
    elements = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    if elements > MOST_ELEMENTS:
        raise ValueError(f"The shrunk model still has {elements:,} weights.")
    model = build(model_class, config, "eager")
    randomize(model)
    return model.to(DEVICE)


def twin(reference, config, attention):
    """The model that a user gets through `attn_implementation`, with the weights of `reference`."""
    model = build(type(reference), config, attention).to(DEVICE)
    model.load_state_dict(reference.state_dict())
    return model


@torch.no_grad()
def randomize(model):
    """Replace every parameter, so that no gate, layer scale or sink is zero and attention scores are about 1 in size.

    With transformers' own small weights the softmax is nearly uniform, and attention adds little to the residual.
    """
    generator = torch.Generator().manual_seed(0)
    # A codec's codebook is a buffer of zeros, which would give its decoder the same input at every position.
    for name, buffer in model.named_buffers():
        if name.endswith(".embed_sum"):
            buffer.normal_(generator=generator)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.is_floating_point():
                continue
            noise = torch.randn(parameter.shape, generator=generator)
            if "sink" in name:
                parameter.copy_(1 + noise)
            elif "bias" in name:
                parameter.copy_(0.1 * noise)
            elif parameter.squeeze().ndim <= 1 and not isinstance(module, nn.Linear):
                parameter.copy_(0.8 + 0.1 * noise)
            else:
                is_convolution = hasattr(module, "kernel_size")
                fan_in = math.prod(parameter.shape[1:]) if is_convolution else parameter.shape[-1]
                parameter.copy_(noise / math.sqrt(max(fan_in, 1)))
