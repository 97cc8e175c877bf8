"""Fine-tune with LoRA on your own text, one document a line, or on JSON Lines with "text" or "messages".

python examples/finetune.py notes.txt --output adapter
torchrun --nproc-per-node 8 examples/finetune.py notes.jsonl --output adapter --model meta-llama/Llama-2-7b-hf
"""

from pathlib import Path
from typing import Annotated

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments

import transformers_fa2
from transformers_fa2.cli.common import fail, reported
from transformers_fa2.cli.prompts import Format, parse_prompts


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
    if any(output.glob("*")):
        fail(f"{output} is not empty.")
    with reported("cannot read the data"):
        documents = parse_prompts(data.read_bytes(), str(data), Format.auto, "text")
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = (
        tokenizer(text, verbose=False)
        if isinstance(text, str)
        else tokenizer.apply_chat_template(text, return_dict=True)
        for text in documents
    )
    dataset = [
        {"input_ids": row.input_ids[first : first + max_length]}
        for row in rows
        for first in range(0, len(row.input_ids) - 1, max_length)
    ]
    if not dataset:
        fail(f"{data} has no document of two tokens or more.")

    on_gpu = torch.cuda.is_available()
    if fsdp and not (on_gpu and torch.distributed.is_torchelastic_launched()):
        fail("--fsdp needs GPUs and torchrun.")
    # These come before the model, so that with FSDP one process a machine loads it.
    arguments = TrainingArguments(
        str(output),
        use_cpu=not on_gpu,
        bf16=on_gpu,
        num_train_epochs=epochs,
        per_device_train_batch_size=batch_size,
        learning_rate=learning_rate,
        gradient_checkpointing=True,
        ddp_find_unused_parameters=False,
        logging_steps=10,
        save_strategy="no",
        fsdp=fsdp,
        fsdp_config={"cpu_ram_efficient_loading": fsdp},
    )
    dtype = torch.bfloat16 if on_gpu else torch.float32
    base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="flash_attention_2")
    transformers_fa2.patch(base, fused_loss=True)
    adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"))
    # A step's documents go into one row, so the tokenizer needs no pad token.
    trainer = Trainer(adapted, arguments, DataCollatorWithFlattening(), dataset, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    typer.run(main)
