"""Draws the random calls of `generate` that `test_generate_against_stock.py` checks. A seed fixes the whole case."""

import random
from dataclasses import dataclass, field

import transformers
from packaging.version import Version

from tests.model_tester import VOCAB_SIZE
from tests.models.gemma3_text.test_modeling_gemma3_text import Gemma3ModelTester
from tests.models.llama.test_modeling_llama import LlamaModelTester
from tests.models.mistral.test_modeling_mistral import MistralModelTester
from tests.models.mixtral.test_modeling_mixtral import MixtralModelTester
from tests.models.phi.test_modeling_phi import PhiModelTester
from tests.models.qwen2.test_modeling_qwen2 import Qwen2ModelTester

# Each has a tester and a window. Gemma 3 and Qwen2 mix sliding and full layers, in opposite orders.
FAMILIES = {
    "llama": (LlamaModelTester(), None),
    "phi": (PhiModelTester(), None),
    "mixtral": (MixtralModelTester(), None),
    "mistral_window_5": (MistralModelTester(), 5),
    "mistral_window_70": (MistralModelTester(), 70),
    "gemma3_window_5": (Gemma3ModelTester(), 5),
    "qwen2_window_64": (Qwen2ModelTester(), 64),
}
# The offloaded kinds need a GPU, and "quantized" needs another package and changes the results.
STATIC_IMPLEMENTATIONS = ["static", "sliding_window", "hybrid", "hybrid_chunked"]
# Stock's penalties and n-gram rules take padding for text. So stock's batch is padded with a token that is in no
# prompt, and that is suppressed whenever such a rule is drawn. Each row then gets the scores that it would alone.
FILLER = 2
TOKENS = range(FILLER + 1, VOCAB_SIZE)
PAGE_EDGES = [62, 63, 64, 65, 66, 127, 128, 129, 130]
LONGEST_TEXT = 192
IS_OLDER_RELEASE = Version(transformers.__version__).release < (5, 27)


@dataclass
class Case:
    """One or two calls of `generate`. Rows are lists of tokens, with None at padding."""

    seed: int
    family: str
    prompts: list = field(default_factory=list)
    options: dict = field(default_factory=dict)  # keywords for both our model and stock's
    cache_options: dict = field(default_factory=dict)  # keywords that must change no result, which stock does not get
    own_cache: str | None = None  # the kind of cache that the caller brings
    cached_columns: int = 0  # how much of the prompts that cache already holds
    assistant: str | None = None
    # Each is a row and a step. The token that stands there, when nothing stops the call, ends any row that picks it.
    end_tokens_at: list = field(default_factory=list)
    pads_with_end_token: bool = False
    criterion: str | None = None
    restricts_tokens: bool = False  # by a `prefix_allowed_tokens_fn` that differs from row to row
    embeds: bool = False
    omits_full_mask: bool = False
    streams: bool = False
    also_bare: bool = False  # whether the call is repeated without any `output_*` option
    replies: list = field(default_factory=list)  # what a second turn adds to each returned row
    masks_ended_rows: bool = False  # whether the second turn masks the pads after each row's end
    sends_new_tokens_only: bool = False  # whether the second turn's ids leave out the cached columns


def draw_case(seed):
    rng = random.Random(seed)
    case = Case(seed, "llama" if rng.random() < 0.35 else rng.choice(list(FAMILIES)))
    mode = rng.choices(["plain", "beams", "prompt_lookup", "assistant"], [12, 3, 1.5, 1.5])[0]
    speculates = mode in ("prompt_lookup", "assistant")
    # With few tokens, n-grams repeat and looked-up guesses come true.
    alphabet = rng.sample(TOKENS, 4) if rng.random() < (0.7 if mode == "prompt_lookup" else 0.2) else TOKENS
    rows = 1 if speculates else rng.choice([1, 2, 3, 4, 5] if mode == "beams" else [1, 2, 3, 4, 6, 9, 12])

    case.options = {"max_new_tokens": rng.choice([1, 3, 5, 6, 8]), "output_hidden_states": rng.random() < 0.15}
    case.options |= _draw_search(rng, mode) | _draw_rules(rng, alphabet)
    case.assistant = rng.choice(["one_layer", "same_weights"]) if mode == "assistant" else None
    case.embeds = not speculates and rng.random() < 0.15
    case.streams = mode != "beams" and rng.random() < 0.2  # stock streams no beams
    case.omits_full_mask, case.also_bare = rng.random() < 0.5, rng.random() < 0.2
    case.restricts_tokens = rng.random() < 0.1

    # Guesses are looked up among the padded ids, and other guesses would use other random numbers.
    may_pad = not (mode == "prompt_lookup" and case.options["do_sample"])
    case.prompts = _padded(rng, _draw_prompts(rng, rows, alphabet), may_pad)
    returned_rows = rows * case.options.get("num_return_sequences", 1)
    _draw_ends(rng, case, returned_rows)
    _draw_cache(rng, case, speculates)
    chance_of_second_turn = 0.75 if case.end_tokens_at and returned_rows > 1 else 0.4
    # After a beam search, the cache holds the last running beams and not the returned ones.
    if mode != "beams" and case.options.get("use_cache", True) and rng.random() < chance_of_second_turn:
        # What reads the ids would see less of the text than it does in stock's call.
        reads_ids = speculates or case.embeds or "suppress_tokens" in case.options or case.criterion == "by_row"
        case.sends_new_tokens_only = not reads_ids and rng.random() < 0.3
        case.masks_ended_rows = rng.random() < 0.5
        # A row may get no reply, if the call brings that row's last token.
        lengths = [max(rng.choice([0, 1, 2, 5]), case.sends_new_tokens_only) for _ in range(returned_rows)]
        lengths[rng.randrange(returned_rows)] += 1
        case.replies = _padded(rng, [rng.choices(alphabet, k=length) for length in lengths], may_pad)
        if case.cache_options.get("cache_implementation") in STATIC_IMPLEMENTATIONS:
            case.cache_options["max_cache_len"] = LONGEST_TEXT  # stock leaves no room for a second turn by itself
    _leave_out_faults_of_stock(case, speculates)
    return case


def _leave_out_faults_of_stock(case, speculates):
    if case.embeds:
        # 5.27's penalty skips as many generated tokens as a row has pads. `test_padded_prompts.py` checks ours.
        case.options.pop("repetition_penalty", None)
    if speculates:
        # For the guesses that its first pass accepts, stock returns the states of the prompt's first columns.
        case.options["output_hidden_states"] = False
    if speculates and IS_OLDER_RELEASE:
        # 5.17 generates nothing if it has no guess and the prompt's last token would end the row.
        case.end_tokens_at, case.criterion = [], None
        case.options.pop("min_new_tokens", None)
    if case.assistant and IS_OLDER_RELEASE:
        # 5.17 hands `cache_implementation` to the assistant beside its cache, and rejects the two together.
        case.cache_options.pop("cache_implementation", None)
        if FAMILIES[case.family][1]:  # the mask of an assistant with a full window does not fit its keys
            case.family = "llama"


def _some_of(rng, chance, **choices):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < chance}


def _draw_search(rng, mode):
    options = {"do_sample": rng.random() < (0.25 if mode == "beams" else 0.5)}
    if options["do_sample"]:
        options |= _some_of(rng, 0.4, temperature=[0.6, 1.5], top_k=[0, 8, 20], top_p=[0.7, 0.95])
        options |= _some_of(rng, 0.2, min_p=[0.02, 0.1], typical_p=[0.6, 0.9])
    if mode == "beams":
        options["num_beams"] = rng.choice([2, 3])
        options |= _some_of(
            rng, 0.4, num_return_sequences=[2], length_penalty=[0.0, 2.0], early_stopping=[True, "never"]
        )
    elif mode == "prompt_lookup":
        options["prompt_lookup_num_tokens"] = rng.choice([1, 3, 5])
    elif mode == "plain" and options["do_sample"]:
        options |= _some_of(rng, 0.3, num_return_sequences=[2, 3])
    return options


def _draw_rules(rng, alphabet):
    """The options that edit the scores by the text so far."""
    options = _some_of(
        rng,
        0.12,
        repetition_penalty=[0.7, 1.5],
        no_repeat_ngram_size=[2, 3],
        encoder_no_repeat_ngram_size=[2],
        bad_words_ids=[[[token] for token in rng.sample(TOKENS, 10)]],
    )
    if options:
        options["suppress_tokens"] = [FILLER]
    if alphabet is not TOKENS:
        options["sequence_bias"] = [[[token], 4.0] for token in alphabet]
    return options


def _draw_prompts(rng, rows, alphabet):
    """Rows that are equal, alike or unrelated, with lengths and shared parts that end around the pages' edges."""
    lengths = [1, 2, 3, 7, 12] + (PAGE_EDGES * 2 if rng.random() < 0.65 else [])

    def text(length):
        return rng.choices(alphabet, k=length)

    prompts = [text(rng.choice(lengths) + rng.choice([0, 0, 6]))]
    while len(prompts) < rows:
        other = rng.choice(prompts)
        shorter = [length for length in lengths if length < len(other)]
        cut = rng.choice([*shorter[-6:], len(other)])
        kinds = {
            "repeated": other,
            "a prefix of it": other[:cut],
            "a shared prefix": other[:cut] + text(rng.choice([1, 2, 9])),
            "one token changed": other[: cut - 1] + text(1) + other[cut:],
            "another first token": text(1) + other[1:],
            "at later positions": text(rng.choice([1, 64]) if len(other) < 70 else 1) + other,
            "unrelated": text(rng.choice(lengths)),
        }
        prompts.append(rng.choices(list(kinds.values()), [3, 2, 4, 1, 1, 1, 2])[0][:140])
    rng.shuffle(prompts)
    return prompts


def _padded(rng, rows, may_pad):
    width = max(map(len, rows)) + (rng.choice([0, 0, 0, 3]) if may_pad else 0)
    layout, padded = rng.choice(["left", "left", "right", "holes"]), []
    for row in rows:
        columns = {
            "left": range(width - len(row), width),
            "right": range(len(row)),
            "holes": sorted(rng.sample(range(width), len(row))),
        }[layout]
        by_column = dict(zip(columns, row, strict=True))
        padded.append([by_column.get(column) for column in range(width)])
    return padded


def _draw_ends(rng, case, rows):
    steps = case.options["max_new_tokens"]
    if rng.random() < 0.75:
        ending_rows = rng.sample(range(rows), rng.choice([1, (rows + 1) // 2, rows]))
        case.end_tokens_at = [(row, rng.randrange(max(steps - 1, 1))) for row in ending_rows]
        case.pads_with_end_token = rng.random() < 0.4
        case.options |= _some_of(rng, 0.2, min_new_tokens=[min(2, steps), min(4, steps)])
    if rng.random() < 0.25:
        case.criterion = rng.choice(["by_token", "by_row", "stop_strings"])


def _draw_cache(rng, case, speculates):
    kind = rng.choices(["default", "named", "own", "none"], [9, 4, 6, 1])[0]
    # Stock checks guesses on no static cache in 5.17, and later on none with a window, since it cannot crop that.
    may_be_static = not (speculates and (IS_OLDER_RELEASE or FAMILIES[case.family][1]))
    if kind == "named":
        names = ["dynamic", "static", *STATIC_IMPLEMENTATIONS] if may_be_static else ["dynamic"]
        case.cache_options["cache_implementation"] = rng.choice(names)
    elif kind == "own":
        case.own_cache = rng.choice(["flash", "fixed_flash", "dynamic", "sliding", *["static"] * may_be_static])
        # Stock does not repeat a filled cache's rows for beams or for several sequences.
        repeats_rows = case.options.keys() & {"num_beams", "num_return_sequences"}
        if rng.random() < 0.3 and ("flash" in case.own_cache or not repeats_rows):
            case.cached_columns = rng.randrange(len(case.prompts[0]))
    elif kind == "none" and not speculates:  # stock needs a cache for guesses, and for chunks
        case.options["use_cache"] = False
        return
    if rng.random() < 0.2:
        case.cache_options["prefill_chunk_size"] = rng.choice([1, 4] if len(case.prompts[0]) < 16 else [31, 64])
