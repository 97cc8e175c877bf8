"""A sample of the sweep, and proof that the sweep notices an attention that is wrong."""

from unittest import mock

import pytest
import transformers
from packaging import version
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from tests.architectures.comparison import NOT_BUILT, NOT_REACHED, PASSED, RAISED, WRONG, compare
from tests.architectures.sweep import shortfalls

# Each type is listed with the inputs that it must get, so that a fall back to text alone cannot pass unnoticed.
SAMPLE = {
    # Decoders
    "llama": "text",
    "gpt2": "text",
    "exaone4": "text",  # sliding and full layers
    "olmoe": "text",  # experts
    "vaultgemma": "text",  # soft cap
    "gemma3n_text": "text",  # layers that share keys and values
    "gpt_oss": "text",  # sinks
    "deepseek_v3": "text",  # values narrower than keys
    "lfm2": "text",  # convolutions between the attention layers
    # Classes that bypass AttentionInterface
    "gpt_neo": "text",
    "bark/BarkSemanticConfig": "text",
    "gptj": "text",  # bypasses it in older releases only
    "falcon": "text",  # bypasses it in older releases only
    # Encoders
    "bert": "text",
    "aimv2_text_model": "text",  # its layers misstate their causality
    "modernbert": "text",  # a window on both sides
    # Cross attention
    "bart": "text",
    "t5gemma": "text",
    "whisper": "spectrograms",
    # Towers
    "vit": "images",
    "wav2vec2": "waveforms",
    "clip": "text beside images",
    # Multimodal
    "gemma3": "text and images",  # a 4-D mask for the image tokens
    "llava": "text and images",
    "qwen2_vl": "text and packed images",
    "qwen2_5_vl": "text and packed images",  # windows in the tower
}
# In transformers 5.17 the first declares no flash attention, and stock's flash class for the second fails with a cache.
NEED_A_NEW_RELEASE = ("aimv2_text_model", "bark/BarkSemanticConfig")


@pytest.mark.parametrize("backend", [None, "torch"])  # batches this small run under a mask unless a back end is named
@pytest.mark.parametrize("name", SAMPLE)
def test_matches_eager(name, backend):
    if name in NEED_A_NEW_RELEASE and version.parse(transformers.__version__) < version.parse("5.27"):
        pytest.skip("needs transformers 5.27")
    outcome = compare(name, backend=backend)
    assert outcome.status == PASSED, outcome.error
    assert outcome.inputs == SAMPLE[name]
    assert not outcome.left_out
    assert not (backend and outcome.eager_calls)  # under a mask, a soft cap or sinks need the eager function


def compare_with(name, attend, make_mask=eager_mask):
    with (
        mock.patch.dict(AttentionInterface._global_mapping, candidate=attend),
        mock.patch.dict(AttentionMaskInterface._global_mapping, candidate=make_mask),
    ):
        return compare(name, "candidate")


def plain_attention(module, query, key, value, attention_mask, scaling=None, **options):
    """Follows the mask, and knows neither soft caps nor sinks."""
    return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling)


@pytest.mark.parametrize("name", ["exaone4", "bert", "bart"])
def test_ignored_padding_is_wrong(name):
    def mask_without_padding(**arguments):
        return eager_mask(**arguments | {"attention_mask": None})

    assert compare_with(name, plain_attention).status == PASSED
    assert compare_with(name, plain_attention, mask_without_padding).status == WRONG


@pytest.mark.parametrize("name", ["vaultgemma", "gpt_oss"])
def test_ignored_soft_cap_or_sink_is_wrong(name):
    assert compare_with(name, plain_attention).status == WRONG


def test_wrong_gradient_is_wrong():
    def attend(module, query, key, *arguments, **options):
        return plain_attention(module, query, key.detach(), *arguments, **options)

    outcome = compare_with("exaone4", attend)
    assert outcome.status == WRONG
    assert outcome.error.endswith("(gradients)")


def test_error_is_reported_by_its_first_line():
    def attend(*arguments, **options):
        raise ValueError("First.\nSecond.")

    outcome = compare_with("exaone4", attend)
    assert (outcome.status, outcome.error) == (RAISED, "ValueError: First. (right-padded)")


def test_model_that_stays_on_eager_does_not_pass():
    with mock.patch("tests.architectures.comparison.twin", lambda reference, config, attention: reference):
        assert compare("exaone4").status == NOT_REACHED


def test_type_without_flash_attention_is_not_built():
    assert compare("resnet").status == NOT_BUILT


@pytest.mark.parametrize(
    ("built", "passed", "wrong", "fails"),
    [(200, 190, 0, False), (200, 189, 0, True), (200, 199, 1, True), (149, 149, 0, True)],
)
def test_sweep_fails_below_its_thresholds(built, passed, wrong, fails):
    assert any(shortfalls({"built": built, PASSED: passed, WRONG: wrong}, fewest_built=150)) == fails
