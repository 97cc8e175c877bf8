"""`generate` against stock eager attention, over random options, caches and padding.

Stock gets the same rows padded on the left, and its default cache, which is where it gives each row its result alone.
It reads a second turn's whole text afresh.

Rounding could flip a near tie and send the two calls different ways. So at each step stock's own logits are put aside,
and its loop goes on with ours. The logits must then agree within the measured tolerance, and all that stock derives
from them must be what we returned: the scores, the tokens, the beams and the ends.
"""

import contextlib
import functools
import unittest

import torch
import torch.nn.functional as F
from parameterized import parameterized
from transformers import DynamicCache, StaticCache, StopStringCriteria

from tests.mixins.checks import DETAILS, ChecksMixin
from tests.mixins.generation import Collector
from tests.model_tester import VOCAB_SIZE, tensor
from tests.runtime.generation_cases import FAMILIES, FILLER, LONGEST_TEXT, draw_case
from tests.testing_utils import DEVICE, ON_GPU, RUN_SLOW, Setup, assert_as_accurate
from tests.training.common import word_tokenizer
from transformers_fa2 import FlashCache
from transformers_fa2.compat import CACHE

# The first two continue a cache that lacks its pads, and the others give a draft model a padded prompt with a penalty.
SEEDS = sorted({107, 141, 1288, 2029, *range(600 if RUN_SLOW else 60)})
SETUPS = [Setup("torch", torch.float32), *[Setup("auto", torch.bfloat16)] * ON_GPU]


@functools.cache
def models_of(family, setup, role="target"):
    tester, window = FAMILIES[family]
    changes = tester.window(window) if window else {}
    models = tester.models(*setup, **changes, num_hidden_layers=1 if role == "one_layer" else 2)
    if role != "target":
        for model in models:
            model.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    return models


@functools.cache
def stop_strings():
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(["abcdef"])  # stock spells each token out behind this text
    return StopStringCriteria(tokenizer, [f"w{token}" for token in range(10, VOCAB_SIZE, 5)])


def ids_and_mask(rows, pad):
    ids = tensor([[-1 if token is None else token for token in row] for row in rows])
    return ids.where(ids >= 0, pad), (ids >= 0).long()


def padded_on_the_left(ids, mask):
    order = mask.argsort(dim=1, stable=True)
    return ids.where(mask > 0, FILLER).gather(1, order), mask.gather(1, order)


def allowed_tokens(row, ids):
    return [token for token in range(VOCAB_SIZE) if (token + row) % 3]


@contextlib.contextmanager
def continuing_from(model, our_logits, width):
    """Makes `model` return `our_logits` for each step. Yields a dictionary that collects its own, by step."""
    own_logits = {}

    def exchange(module, args, kwargs, output):
        cache, replaced = output.get(CACHE), output.logits.to(torch.float32, copy=True)
        last_step = (kwargs["input_ids"].shape[1] if cache is None else cache.get_seq_length()) - width
        # A pass that checks guesses covers several steps, and a later pass repeats those after a wrong guess.
        for column, step in enumerate(range(last_step + 1 - replaced.shape[1], last_step + 1)):
            if 0 <= step < len(our_logits):
                own_logits[step], replaced[:, column] = output.logits[:, column], our_logits[step]
        output.logits = replaced

    with model.register_forward_hook(exchange, with_kwargs=True):
        yield own_logits


class Turn:
    """One call of `generate`, and the checks of what it returns. Our call leaves out the first `unsent` ids."""

    def __init__(self, case, setup, ids, mask, options, unsent=0):
        self.case, self.setup, self.models = case, setup, models_of(case.family, setup)
        self.ids, self.mask, self.options, self.unsent = ids, mask, options, unsent
        self.prompt_columns = 0 if case.embeds else ids.shape[1]  # in the returned sequences
        self.criteria = {
            None: [],
            "by_token": [lambda ids, scores, **_: ids[:, -1] % 5 == 0],
            "by_row": [lambda ids, scores, **_: tensor(range(len(ids))) % 4 + 2 <= ids.shape[1] - self.prompt_columns],
            "stop_strings": [stop_strings()] if case.criterion == "stop_strings" else [],
        }[case.criterion]

    @torch.no_grad()
    def generate(self, model, **keywords):
        case, is_ours = self.case, model is self.models.ours
        ids, mask = (self.ids[:, self.unsent :], self.mask) if is_ours else padded_on_the_left(self.ids, self.mask)
        inputs = {"inputs_embeds": model.get_input_embeddings()(ids)} if case.embeds else {"input_ids": ids}
        if self.unsent or not (case.omits_full_mask and mask.all() and self.options["pad_token_id"] not in ids):
            inputs["attention_mask"] = mask
        if case.assistant:
            assistants = models_of(case.family, self.setup, case.assistant)
            # In 16 bits another assistant would round its way to other guesses.
            inputs["assistant_model"] = (
                assistants.ours if is_ours or self.setup.dtype.itemsize < 4 else assistants.plain
            )
        if case.restricts_tokens:
            inputs["prefix_allowed_tokens_fn"] = allowed_tokens
        torch.manual_seed(case.seed)
        return model.generate(**{"stopping_criteria": self.criteria} | inputs | self.options | keywords)

    def check(self, **cache_keywords):
        """Returns our output, and which of its new tokens come before their row's end or are that end."""
        details, streamer = DETAILS | {"output_scores": True}, Collector() if self.case.streams else None
        has_past = CACHE in cache_keywords and bool(cache_keywords[CACHE].get_seq_length())
        ours = self.generate(self.models.ours, **details, **cache_keywords, streamer=streamer)
        if streamer:
            assert streamer.ended
            assert torch.cat(streamer.parts, dim=1).tolist() == ours.sequences.tolist()
        if self.unsent:
            ours.sequences = torch.cat((self.ids[:, : self.unsent], ours.sequences), dim=1)

        references, logits = [], []
        for model in self.models[1:]:
            with continuing_from(model, ours.logits, self.ids.shape[1]) as own_logits:
                references.append(self.generate(model, **details))
            logits.append(torch.stack([own_logits[step] for step in sorted(own_logits)], dim=1))
        stock, columns = references[0], self.prompt_columns

        assert list(ours) == list(stock)
        assert ours.sequences[:, columns:].tolist() == stock.sequences[:, columns:].tolist()
        assert torch.equal(ours.sequences[:, :columns], repeated(self.ids, len(ours.sequences))[:, :columns])

        live = self.live_steps(stock)
        assert len(ours.logits) == len(ours.scores) == len(stock.scores)
        assert_as_accurate(torch.stack(ours.logits, 1)[live], *(each[live] for each in logits), 3, "the logits")
        torch.testing.assert_close(torch.stack(ours.scores, 1)[live], torch.stack(stock.scores, 1)[live])
        if "num_beams" in self.options:
            assert ours.beam_indices.tolist() == stock.beam_indices.tolist()
            torch.testing.assert_close(ours.sequences_scores, stock.sequences_scores)
        if self.options["output_hidden_states"]:
            # In stock too, the first step leaves out what was cached, and all chunks but the last.
            first_whole_step = int(has_past or "prefill_chunk_size" in cache_keywords)
            self.check_hidden_states([ours, *references], live, first_whole_step)
        return ours, live

    def live_steps(self, output):
        """`(rows, steps)`, True up to each row's end."""
        live = torch.ones(len(output.scores[0]), len(output.scores), dtype=torch.bool, device=DEVICE)
        # Beams run until the whole batch ends. So does a row that a criterion stops, unless there is an end token.
        if "num_beams" in self.options or "eos_token_id" not in self.options:
            return live
        for step in range(1, live.shape[1]):
            text = output.sequences[:, : self.prompt_columns + step]
            live[:, step] = live[:, step - 1] & ~torch.isin(text[:, -1], tensor(self.options["eos_token_id"]))
            for criterion in self.criteria:
                live[:, step] &= ~criterion(text, None)
        return live

    def check_hidden_states(self, outputs, live, first_whole_step):
        """Each step's states are those of the text's last columns, where our padding is not in stock's places."""
        shapes = [[[layer.shape for layer in step] for step in output.hidden_states] for output in outputs[:2]]
        assert shapes[0][first_whole_step:] == shapes[1][first_whole_step:]

        states = [[], [], []]
        for step in range(live.shape[1]):
            real = F.pad(repeated(self.mask, len(live)), (0, step), value=1) * live[:, step, None] > 0
            our_columns = real[:, -shapes[0][step][0][1] :]
            counts_from_the_end = torch.arange(shapes[1][step][0][1], 0, -1, device=DEVICE)
            stock_columns = counts_from_the_end <= our_columns.sum(1, keepdim=True)
            for kept, output, columns in zip(states, outputs, (our_columns, stock_columns, stock_columns), strict=True):
                kept.append(torch.stack(output.hidden_states[step], dim=2)[columns])
        assert_as_accurate(*map(torch.cat, states), 3, "the hidden states")


def repeated(rows, count):
    return rows.repeat_interleave(count // len(rows), dim=0)


def with_end_tokens(case, setup):
    """The case's options, with end tokens that its rows really pick."""
    options = case.options | {"pad_token_id": 0}
    if not case.end_tokens_at:
        return options
    turn = Turn(case, setup, *ids_and_mask(case.prompts, 0), options)
    unstopped = turn.generate(turn.models.plain, stopping_criteria=[], min_new_tokens=None)[:, turn.prompt_columns :]
    ends = sorted({int(unstopped[row, step]) for row, step in case.end_tokens_at})
    return options | {"eos_token_id": ends, "pad_token_id": ends[0] if case.pads_with_end_token else 0}


def first_cache_keywords(turn):
    case, model = turn.case, turn.models.ours
    if case.own_cache is None:
        return case.cache_options
    rows = len(case.prompts) * case.options.get("num_beams", case.options.get("num_return_sequences", 1))
    cache = {
        "flash": lambda: FlashCache(model.config),
        "fixed_flash": lambda: FlashCache(model.config, max_batch_size=rows, max_cache_len=LONGEST_TEXT),
        "dynamic": DynamicCache,
        "sliding": lambda: DynamicCache(config=model.config),
        "static": lambda: StaticCache(model.config, max_cache_len=LONGEST_TEXT),
    }[case.own_cache]()
    if columns := case.cached_columns:
        ChecksMixin().cached_prefix(model, turn.ids[:, :columns], turn.mask[:, :columns], cache)
    return case.cache_options | {CACHE: cache}


def second_turn(first, output, live):
    case, rows = first.case, len(output.sequences)
    answers = output.sequences[:, first.prompt_columns :]
    replies, replies_mask = ids_and_mask(case.replies, first.options["pad_token_id"])
    answers_mask = live.long() if case.masks_ended_rows else torch.ones_like(answers)
    ids = torch.cat((repeated(first.ids, rows), answers, replies), dim=1)
    mask = torch.cat((repeated(first.mask, rows), answers_mask, replies_mask), dim=1)
    # Stock's cache holds every column but that of the last token.
    unsent = first.ids.shape[1] + answers.shape[1] - 1 if case.sends_new_tokens_only else 0
    return Turn(case, first.setup, ids, mask, first.options | {"num_return_sequences": 1}, unsent)


def may_lose_tokens(turn):
    """Stock's sliding caches count padding as part of the window. The manual says that such a call may raise."""
    case = turn.case
    has_stock_window = case.own_cache in ("sliding", "static") or "dynamic" in case.cache_options.values()
    return has_stock_window and bool((turn.mask.diff(dim=1) < 0).any())


def check_case(case, setup):
    options = with_end_tokens(case, setup)
    turn = first = Turn(case, setup, *ids_and_mask(case.prompts, options["pad_token_id"]), options)
    try:
        output, live = first.check(**first_cache_keywords(first))
        if case.also_bare:
            sequences = first.generate(first.models.ours, **first_cache_keywords(first), output_hidden_states=False)
            assert sequences.tolist() == output.sequences.tolist()
        if case.replies:
            chunks = {name: size for name, size in case.cache_options.items() if name == "prefill_chunk_size"}
            turn = second_turn(first, output, live)
            turn.check(**chunks, **{CACHE: output[CACHE]})
    except ValueError as error:
        if not ("The cache has evicted tokens" in str(error) and may_lose_tokens(turn)):
            raise


class GenerateAgainstStockTest(unittest.TestCase):
    @parameterized.expand([(f"{setup.backend}_seed_{seed}", setup, seed) for setup in SETUPS for seed in SEEDS])
    def test_generate(self, _, setup, seed):
        case = draw_case(seed)
        try:
            check_case(case, setup)
        except Exception as error:
            error.add_note(f"To repeat it, call check_case(draw_case({seed}), {setup}). The case is\n{case}")
            raise
