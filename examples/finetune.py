"""Fine-tune with LoRA and TRL, on your own text with one document a line, or on JSON Lines in one of TRL's formats.

python examples/finetune.py notes.txt --output adapter
torchrun --nproc-per-node 8 examples/finetune.py chats.jsonl --output adapter --model meta-llama/Llama-2-7b-hf
"""

from pathlib import Path
from typing import Annotated

import torch
import typer
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import transformers_fa2  # noqa: F401 (the import makes flash_attention_2 available)
from transformers_fa2.cli.common import fail

# TRL's formats. The first one whose columns the file has is used, since chat data often repeats its first turn as
# "prompt".
FORMATS = (["prompt", "completion"], ["messages"], ["text"])
TEMPLATE_COLUMNS = ["tools", "chat_template_kwargs"]


def read_dataset(path: Path) -> Dataset:
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return Dataset.from_text(str(path), encoding="utf-8-sig").filter(lambda record: record["text"].strip() != "")
    dataset = Dataset.from_json(str(path))
    columns = next((columns for columns in FORMATS if set(columns) <= set(dataset.column_names)), None)
    if columns is None:
        raise ValueError(
            f'its records need "prompt" and "completion", "messages" or "text", and have {dataset.column_names}'
        )
    for column in columns:
        if None in (values := list(dataset[column])):
            raise ValueError(f'record {values.index(None) + 1} has no "{column}"; all records need one format')
    return dataset.select_columns(columns + [column for column in TEMPLATE_COLUMNS if column in dataset.column_names])


def cut_into_pieces(batch: dict[str, list], max_length: int) -> dict[str, list]:
    """TRL would truncate a long document, and so drop its answer. A piece with nothing to predict is left out."""
    pieces = [
        (input_ids[first : first + max_length], labels[first : first + max_length])
        for input_ids, labels in zip(batch["input_ids"], batch["labels"], strict=True)
        for first in range(0, len(input_ids), max_length - 1)  # a piece starts with the last one's last token
    ]
    pieces = [piece for piece in pieces if any(label != -100 for label in piece[1][1:])]
    return {"input_ids": [piece[0] for piece in pieces], "labels": [piece[1] for piece in pieces]}


def main(
    data: Path,
    output: Annotated[Path, typer.Option(help="A new folder for the adapter.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    epochs: float = 1.0,
    batch_size: Annotated[int, typer.Option(min=1, help="Documents a step, on each device.")] = 8,
    max_length: Annotated[int, typer.Option(min=2, help="Longer documents are cut into several.")] = 1024,
    learning_rate: float = 2e-4,
    fsdp: Annotated[bool, typer.Option(help="Shard the model over the GPUs that torchrun starts.")] = False,
) -> None:
    if output.is_file() or any(output.glob("*")):
        fail(f"{output} is not a new or empty folder.")
    on_gpu = torch.cuda.is_available()
    if fsdp and not (on_gpu and torch.distributed.is_torchelastic_launched()):
        fail("--fsdp needs GPUs and torchrun.")
    try:
        dataset = read_dataset(data) if data.read_bytes().strip() else []
    except Exception as error:  # datasets wraps the reader's error in one that does not say what is wrong
        fail(f"cannot read {data}: {error.__cause__ or error}")
    if not len(dataset):
        fail(f"{data} holds no text.")

    # These come before the model, so that with FSDP one process a machine loads it.
    arguments = SFTConfig(
        str(output),
        use_cpu=not on_gpu,
        bf16=on_gpu,
        num_train_epochs=epochs,
        per_device_train_batch_size=batch_size,
        learning_rate=learning_rate,
        max_length=None,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        fsdp=fsdp,
        fsdp_config={"cpu_ram_efficient_loading": fsdp},
    )
    dtype = torch.bfloat16 if on_gpu else torch.float32
    base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="flash_attention_2")
    tokenizer = AutoTokenizer.from_pretrained(model)
    if tokenizer.eos_token is None:  # as Persimmon's; TRL ends each text with it, and pads with it
        tokenizer.eos_token_id = base.config.get_text_config().eos_token_id
    # Text never reaches a vision tower, and DDP raises on adapters that get no gradient.
    unused = r".*\.vision_tower\..*" if hasattr(base.base_model, "vision_tower") else None
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear", exclude_modules=unused)
    trainer = SFTTrainer(base, arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
    tokenized = trainer.train_dataset
    trainer.train_dataset = tokenized.map(
        cut_into_pieces, batched=True, fn_kwargs={"max_length": max_length}, remove_columns=tokenized.column_names
    )
    if not len(trainer.train_dataset):
        fail(f"{data} has no token to predict.")
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    typer.run(main)
