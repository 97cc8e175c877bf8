"""What the tests against other libraries share. Most run on the CPU, in fp32, so that the two models agree closely."""

import sys
import tempfile

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.model_tester import VOCAB_SIZE, random_ids
from tests.models.llama.test_modeling_llama import LlamaModelTester
from tests.models.mistral.test_modeling_mistral import MistralModelTester
from tests.models.persimmon.test_modeling_persimmon import PersimmonModelTester
from tests.models.phi.test_modeling_phi import PhiModelTester
from tests.testing_utils import RUN_SLOW

TESTERS = {
    tester.model_type: tester()
    for tester in (LlamaModelTester, MistralModelTester, PhiModelTester, PersimmonModelTester)
}
# What other libraries do to a model is the same for every family, so by default one stands for all.
FAMILIES = list(TESTERS) if RUN_SLOW else ["llama"]
LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
ROWS = [random_ids(1, length, seed=length)[0].tolist() for length in (9, 3, 12, 5, 7, 4, 11, 6)]
TEXTS = [" ".join(f"w{token}" for token in row) for row in ROWS]


def word_tokenizer(**settings):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB_SIZE)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **settings)
    tokenizer.pad_token, tokenizer.eos_token = "w0", "w2"
    return tokenizer


def saved_model(test, model_type):
    folder = test.enterContext(tempfile.TemporaryDirectory())
    TESTERS[model_type].eager_model(eos_token_id=2).save_pretrained(folder)
    return folder


def training_arguments(test, **changes):
    """Plain SGD with no clipping, under which a wrong gradient shows in the next loss."""
    return {
        "output_dir": test.enterContext(tempfile.TemporaryDirectory()),
        "use_cpu": True,
        "bf16": False,
        "optim": "sgd",
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | changes


def logged(trainer, *names):
    """Train, and return each step's values."""
    trainer.train()
    return [[step[name] for name in names] for step in trainer.state.log_history if "loss" in step]
