"""Whether what training leaves on a model, such as hooks and wrappers, slows its decoding."""

import importlib.util
import statistics
import tempfile
from typing import Any

import torch
import transformers

from ...attention.settings import FLASH_ATTENTION_2
from ..report import Row
from .geometries import build_model
from .timed_generation import Case, Contender, measure

ROUNDS = 5


def _trained_and_merged(model: Any, folder: str) -> Any:
    """One step of LoRA under `Trainer`, with the checkpointing and the autocast that TRL switches on by default."""
    import peft

    half_type = {"bf16": model.dtype == torch.bfloat16, "fp16": model.dtype == torch.float16}
    arguments = transformers.TrainingArguments(
        folder, max_steps=1, gradient_checkpointing=True, save_strategy="no", disable_tqdm=True, **half_type
    )
    tokens = torch.randint(model.config.vocab_size, (8, 128))
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    trainer = transformers.Trainer(
        adapted, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return adapted.merge_and_unload()


def after_training(model_name: str, device: torch.device, dtype: torch.dtype) -> list[Row]:
    """Both models come from `from_pretrained` with its defaults, and take turns."""
    if importlib.util.find_spec("peft") is None:
        return [{"note": "needs peft"}]
    with tempfile.TemporaryDirectory() as folder:
        build_model(model_name, device, dtype).save_pretrained(folder)
        settings = {"attn_implementation": FLASH_ATTENTION_2, "dtype": dtype, "device_map": device}
        fresh, other = (transformers.AutoModelForCausalLM.from_pretrained(folder, **settings) for _ in range(2))
        models = {"fresh": fresh, "trained with LoRA, and merged": _trained_and_merged(other, folder)}
    case, steps = Case(1, 128, 128, model_name), {name: list[float]() for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            (row,) = measure(model, name, case, [Contender(name, flash=True)], None)
            steps[name].append(row["step, ms"])
    medians = {name: statistics.median(times) for name, times in steps.items()}
    return [
        {"model": model_name, "state": name, "step, ms": step, "over fresh": step / medians["fresh"]}
        for name, step in medians.items()
    ]
