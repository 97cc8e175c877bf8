"""The comparisons with the oracle that the mixins share."""

import itertools
from unittest import mock

import peft
import torch
import torch.nn.functional as F
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig, StaticCache

from tests.model_tester import alone, next_token_terms, random_ids, tensor
from tests.testing_utils import HAS_GRAPHS, assert_as_accurate, largest_error
from transformers_fa2 import FlashCache, patch
from transformers_fa2.attention import function
from transformers_fa2.compat import CACHE
from transformers_fa2.runtime.model_runner import ModelRunner

LEFT = [[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


def logits_alone(model, sequences, mask, new_tokens):
    """What `model` predicts for the last `new_tokens` of each row, given only that row's real tokens."""
    real = F.pad(mask, (0, new_tokens), value=1).repeat_interleave(len(sequences) // len(mask), dim=0) > 0
    rows = (row[kept][None, :-1] for row, kept in zip(sequences, real, strict=True))
    return torch.cat([model(input_ids=row).logits[:, -new_tokens:] for row in rows])


def graph_nodes(output):
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return [type(node).__name__ for node in seen]


def packed_inputs():
    input_ids, documents = random_ids(2, 6), [[0, 0, 1, 1, 2, 2], [1, 2, 2, 2, 3, 3]]
    return {"input_ids": input_ids, "attention_mask": tensor(documents), "labels": input_ids}, input_ids, documents


class ChecksMixin:
    def models(self, *args, **changes):
        return self.tester.models(self.backend, self.dtype, *args, **changes)

    def check_batch(self, models, documents, keywords, **kwargs):
        input_ids = random_ids(len(documents), len(documents[0]))
        inputs = {name: tensor(value) for name, value in keywords.items()}
        output = models.ours(input_ids, **inputs, **kwargs)
        self.assertTrue(output[0].isfinite().all())
        positions = keywords.get("position_ids")
        models.assert_matches(
            output[0][tensor(documents) > 0], lambda m: alone(m, input_ids, documents, positions, **kwargs)
        )
        return output

    def check_training(self, models, inputs, input_ids, documents, positions=None):
        loss = models.ours.train()(**inputs).loss
        loss.backward()
        models.assert_loss_matches(loss, lambda m: next_token_terms(m, input_ids, documents, positions))
        for model in models[1:]:
            logits, targets = next_token_terms(model, input_ids, documents, positions)
            F.cross_entropy(logits.float(), targets).backward()
        models.assert_gradients_match()

    def cache(self, kind, config):
        return {
            "dynamic": DynamicCache,
            "sliding": lambda: DynamicCache(config=config),
            "flash": lambda: FlashCache(config),
            "static": lambda: StaticCache(config, max_cache_len=32),
        }[kind]()

    @torch.no_grad()
    def check_steps(self, models, mask, steps, cache, between=lambda: None, **kwargs):
        """Feed the batch in `steps` columns at a time."""
        mask = tensor(mask)
        input_ids, logits = random_ids(*mask.shape), []
        for start, end in itertools.pairwise([0, *itertools.accumulate(steps)]):
            logits.append(
                models.ours(input_ids[:, start:end], attention_mask=mask[:, :end], **{CACHE: cache}, **kwargs).logits
            )
            between()
        self.assertEqual(cache.get_seq_length(), mask.shape[1])
        models.assert_matches(torch.cat(logits, dim=1)[mask > 0], lambda m: alone(m, input_ids, mask))

    def check_generation(self, models, mask, new_tokens=3, input_ids=None, give_mask=True, **kwargs):
        mask = tensor(mask)
        input_ids = random_ids(*mask.shape) * mask if input_ids is None else input_ids
        inputs = {"input_ids": input_ids} | ({"attention_mask": mask} if give_mask else {})
        output = models.ours.generate(**inputs, max_new_tokens=new_tokens, **DETAILS, **kwargs)
        repeats = len(output.sequences) // len(mask)
        self.assertTrue(torch.equal(output.sequences[:, :-new_tokens], input_ids.repeat_interleave(repeats, dim=0)))
        models.assert_matches(
            torch.stack(output.logits, 1), lambda m: logits_alone(m, output.sequences, mask, new_tokens)
        )
        return output

    @torch.no_grad()
    def assert_greedy(self, models, sequences, mask, new_tokens):
        """Each token is the oracle's best, or within rounding of it."""
        plain, exact = (logits_alone(model, sequences, mask, new_tokens) for model in models[1:])
        chosen = exact.gather(2, sequences[:, -new_tokens:, None])
        self.assertLessEqual(
            (exact.amax(2, keepdim=True) - chosen).max(), 6 * largest_error(plain, exact) + 1e-5, sequences
        )

    def check_generate_batch(self, models, **settings):
        prompts = [random_ids(1, length, seed=length)[0].tolist() for length in (3, 9, 6)]
        results = models.ours.generate_batch(
            prompts,
            GenerationConfig(max_new_tokens=4, eos_token_id=-1),
            ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=8, **settings),
            progress_bar=False,
        )
        self.assertEqual(sorted(result.prompt_ids for result in results.values()), sorted(prompts))
        for result in results.values():
            self.assertEqual(len(result.generated_tokens), 4)
            text = tensor([result.prompt_ids + result.generated_tokens])
            self.assert_greedy(models, text, torch.ones_like(text[:, :-4]), 4)
        self.assertEqual(models.ours.config._attn_implementation, "flash_attention_2")

    def cached_prefix(self, model, input_ids, mask, cache):
        with torch.no_grad():
            return model(input_ids, mask, (mask.cumsum(1) - 1).clamp(min=0), **{CACHE: cache})[CACHE]

    def check_second_turn(self, models, length, ended_early_by):
        """The caller masks the pads that followed the end of one row, though the cache has them."""
        first = models.ours.generate(random_ids(2, length), max_new_tokens=ended_early_by + 1, **DETAILS)
        text = torch.cat((first.sequences, random_ids(2, 2, seed=1)), dim=1)
        mask = torch.ones_like(text)
        mask[1, length + 1 : -2] = 0
        with mock.patch.object(ModelRunner, "decode", autospec=True, side_effect=ModelRunner.decode) as step:
            self.check_generation(models, mask, 2, text, **{CACHE: first[CACHE]})
        self.assertEqual(step.call_count, 1)

    def lora_model(self, adapters=("default",), **settings):
        settings = {"r": 4, "target_modules": self.tester.lora_targets, "init_lora_weights": False} | settings
        model = peft.get_peft_model(self.tester.eager_model(), peft.LoraConfig(**settings), adapters[0])
        for name in adapters[1:]:
            model.add_adapter(name, peft.LoraConfig(**settings))
        return model.eval()

    @property
    def half(self):
        return torch.bfloat16 if self.dtype == torch.float32 else self.dtype

    def check_runs_in_half(self, ours, plain, exact):
        input_ids, mask = random_ids(2, 5), tensor(LEFT)
        with mock.patch.object(
            function, "_choose_layout_and_attend", wraps=function._choose_layout_and_attend
        ) as attend:
            logits = patch(ours, backend=self.backend)(input_ids=input_ids, attention_mask=mask).logits[mask > 0]
        self.assertEqual({state.dtype for call in attend.call_args_list for state in call.args[1][:3]}, {self.half})
        assert_as_accurate(logits, alone(plain, input_ids, mask), alone(exact, input_ids, mask), 3)

    @property
    def has_graphs(self):
        return HAS_GRAPHS and self.backend in ("auto", "triton")
