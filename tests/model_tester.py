"""Tiny random models, and the right answer for them: stock eager attention on each document alone."""

import copy
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from tests.testing_utils import DEVICE, assert_as_accurate, largest_error
from transformers_fa2 import patch

VOCAB_SIZE = 97
RIGHT = [[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 0]]
LEFT = [row[::-1] for row in RIGHT]
SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]


class ModelTester:
    """One subclass for each architecture."""

    model_type = None
    attention_class = None
    heads = [
        "AutoModel",
        "AutoModelForCausalLM",
        "AutoModelForSequenceClassification",
        "AutoModelForTokenClassification",
    ]
    settings = {}  # of the tiny config
    variants = {}  # other settings that the architecture has
    routings = []  # for a mixture of experts, settings with more experts than are chosen
    lora_targets = ["q_proj", "k_proj", "v_proj"]
    stock_rounds_cache = True  # whether the compressed-tensors package finds the attention modules

    def window(self, size):
        """The settings for a sliding window, or none if the architecture has no window."""
        return {"sliding_window": size} if "sliding_window" in self.settings else {}

    def config(self, **changes):
        settings = {
            "vocab_size": VOCAB_SIZE,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "max_position_embeddings": 256,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": None,
        }
        settings = copy.deepcopy(settings | self.settings | changes)
        if "layer_types" in settings:  # the pattern repeats, for a test that asks for another number of layers
            settings["layer_types"] = (settings["layer_types"] * 2)[: settings["num_hidden_layers"]]
        return AutoConfig.for_model(self.model_type, **settings)

    def eager_model(self, auto_class=AutoModelForCausalLM, **changes):
        torch.manual_seed(0)
        return randomized(auto_class.from_config(self.config(**changes), attn_implementation="eager"))

    def models(self, backend, dtype, auto_class=AutoModelForCausalLM, **changes):
        return Models.of(self.eager_model(auto_class, **changes), backend, dtype)


def randomized(model):
    """Weights large enough that a wrong mask shows in the logits, and exact in every type under test."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_((torch.randn_like(parameter) * 0.15 + is_scale).bfloat16().half())
    return model.to(DEVICE).eval()


def in_type(model, dtype):
    """A copy with its parameters cast. `model.to` would round the rotary frequencies too."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    if dtype == torch.float64:
        for name, module in model.named_modules():
            if name.endswith("experts"):  # torch has no grouped product in fp64
                getattr(module, "config", model.config)._experts_implementation = "eager"
            if name.endswith("self_attn"):
                module.register_forward_pre_hook(keep_mask_finite, with_kwargs=True)
    return model


def keep_mask_finite(module, args, kwargs):
    """Eager attention takes its softmax in fp32, where fp64's lowest value would turn a padded row into NaN."""
    if kwargs.get("attention_mask") is not None:
        kwargs["attention_mask"] = kwargs["attention_mask"].clamp(min=-1e30)


class Models(NamedTuple):
    ours: torch.nn.Module
    plain: torch.nn.Module  # stock eager in the same type
    exact: torch.nn.Module  # stock eager in a wider type

    @classmethod
    def of(cls, eager, backend, dtype):
        return cls(patch(in_type(eager, dtype), backend=backend), in_type(eager, dtype), in_type(eager, torch.float64))

    def assert_matches(self, actual, reference, factor=3):
        """`reference(model)` computes the right value with a stock model."""
        with torch.no_grad():
            assert_as_accurate(actual, reference(self.plain), reference(self.exact), factor)

    def assert_same_as_stock(self, function):
        self.assert_matches(function(self.ours), function)

    def assert_loss_matches(self, loss, logits_and_targets):
        """A mean cross-entropy moves by at most twice as much as the logits do."""
        (plain, _), (exact, targets) = logits_and_targets(self.plain), logits_and_targets(self.exact)
        assert largest_error(loss, F.cross_entropy(exact, targets)) <= 2 * largest_error(plain, exact) + 1e-5

    def assert_gradients_match(self):
        gradients = (torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]) for model in self)
        assert_as_accurate(*gradients, factor=3, what="the gradient")


def tensor(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype, device=DEVICE)


def random_ids(rows, columns, seed=0):
    return torch.randint(3, VOCAB_SIZE, (rows, columns), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def document_columns(documents):
    """Yields each document's row and columns. `documents` numbers them along each row, with 0 for padding."""
    for row, numbers in enumerate(tensor(documents).tolist()):
        real = [column for column, number in enumerate(numbers) if number]
        for _, columns in itertools.groupby(real, numbers.__getitem__):
            yield row, list(columns)


def alone(model, input_ids, documents, position_ids=None, **kwargs):
    """The first output at each real token, in order, from one call for each document."""
    positions = tensor(range(input_ids.shape[1]) if position_ids is None else position_ids).expand_as(input_ids)
    outputs = []
    for row, columns in document_columns(documents):
        ids = input_ids[row, columns][None]
        # The mask keeps stock from taking a gap in the positions for a new document.
        inputs = {"attention_mask": torch.ones_like(ids), "position_ids": positions[row, columns][None]}
        outputs.append(model(input_ids=ids, **inputs, **kwargs)[0][0])
    return torch.cat(outputs)


def next_token_terms(model, input_ids, documents, position_ids=None):
    """The logits and targets of the predictions inside each document."""
    targets = [F.pad(input_ids[row, columns[1:]], (0, 1), value=-100) for row, columns in document_columns(documents)]
    return alone(model, input_ids, documents, position_ids), torch.cat(targets)
