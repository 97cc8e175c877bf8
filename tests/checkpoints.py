"""Real checkpoints. `python -m tests.checkpoints` makes the slice, for a machine that cannot reach the Hub."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PHI = "microsoft/phi-1_5"
SLICE = Path(__file__).parent / ".cache" / "smollm2-slice"
TEXTS = [
    "Gravity is",
    "The capital of France is the city of",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "Attention compares each word with the words before it, and mixes their values by how well they match. " * 8,
]


def smollm2_slice():
    """SmolLM2's first four layers and the embedding rows that `TEXTS` use, 30 MB in all, and the texts' tokens."""
    if not SLICE.exists():
        rows = AutoTokenizer.from_pretrained(SMOLLM2)(TEXTS).input_ids
        used = sorted({0, 1, 2}.union(*rows))
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, num_hidden_layers=4, dtype=torch.bfloat16)
        embeddings = model.get_input_embeddings().weight.data[used]
        model.resize_token_embeddings(len(used)).weight.data.copy_(embeddings)
        SLICE.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=SLICE.parent))
        model.save_pretrained(draft)
        (draft / "tokens.json").write_text(json.dumps([[used.index(token) for token in row] for row in rows]))
        try:
            draft.rename(SLICE)
        except OSError:  # another worker was first
            shutil.rmtree(draft)
    return SLICE, json.loads((SLICE / "tokens.json").read_text())


if __name__ == "__main__":
    print(smollm2_slice()[0])
