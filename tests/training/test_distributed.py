"""DDP, FSDP2 and tensor parallelism: two CPU processes on gloo, against one process on stock eager attention."""

import datetime
import os
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from tests.model_tester import random_ids
from tests.training.common import LOOPBACK, TESTERS
from transformers_fa2 import describe, patch

# Two rows for each rank. In the second batch one rank has nothing but padding, and the other has none.
MASKS = {
    "uneven": [[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0], [1, 1, 0, 0, 0, 0], [1, 1, 1, 0, 0, 0]],
    "one_sided": [[1] * 6, [1] * 6, [0] * 6, [0] * 6],
}


def batch(name, rows=slice(None)):
    mask, input_ids = torch.tensor(MASKS[name]), random_ids(4, 6).cpu()
    inputs = {"input_ids": input_ids, "attention_mask": mask, "labels": input_ids.masked_fill(mask == 0, -100)}
    return {key: value[rows] for key, value in inputs.items()} | {"num_items_in_batch": int(mask[:, 1:].sum())}


def gradients(wrapped, model, inputs, factor=1):
    model.zero_grad()
    (wrapped(**inputs).loss * factor).backward()
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: (grad.full_tensor() if isinstance(grad, DTensor) else grad).clone() for name, grad in grads.items()}


def held(model):
    """How many of the decoder layers' parameters this process holds."""
    return sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in model.model.layers.parameters())


def generated(model):
    inputs = batch("uneven")
    return model.eval().generate(inputs["input_ids"], attention_mask=inputs["attention_mask"].flip(1), max_new_tokens=4)


def run_engine(engine, folder, rank):
    loading = {"distributed_config": DistributedConfig(tp_size=2)} if engine == "tp" else {}
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="flash_attention_2", **loading).train()
    wrapped = DistributedDataParallel(model) if engine == "ddp" else model
    if engine == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    result = {"held": held(model), "description": describe(model)}
    # Data parallelism averages over the ranks.
    rows, factor = (slice(None), 1) if engine == "tp" else (slice(2 * rank, 2 * rank + 2), 2)
    result |= {name: gradients(wrapped, model, batch(name, rows), factor) for name in MASKS}
    patch(model, fused_loss=True)
    result["fused"] = gradients(wrapped, model, batch("one_sided", rows), factor)
    return result | {"tokens": generated(model) if engine == "tp" else None}


def worker(rank, root, jobs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", **LOOPBACK)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2, timeout=timeout)
    results = {(model_type, engine): run_engine(engine, root / model_type, rank) for model_type, engine in jobs}
    torch.save(results, root / f"{rank}.pt")
    dist.destroy_process_group()


class DistributedTest(unittest.TestCase):
    def test_two_processes_match_one(self):
        """One pair of processes runs every case, since starting them takes longest."""
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        models = {
            name: tester.eager_model(num_attention_heads=4, num_key_value_heads=2, vocab_size=98).cpu()
            for name, tester in TESTERS.items()
        }
        for name, model in models.items():
            model.save_pretrained(root / name)
        jobs = [(name, engine) for name in models for engine in ("ddp", "fsdp")]
        jobs += [(name, "tp") for name, model in models.items() if model.config.base_model_tp_plan]
        self.assertEqual(len(jobs), 11)
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            torch.multiprocessing.spawn(worker, (root, jobs), nprocs=2)

        for rank in range(2):
            for (name, engine), result in torch.load(root / f"{rank}.pt").items():
                with self.subTest(rank=rank, model=name, engine=engine):
                    model = models[name]
                    self.assertAlmostEqual(result["held"] / held(model), 1 if engine == "ddp" else 0.5, delta=0.02)
                    self.assertIn("real tokens only: on", result["description"])
                    self.assertIn("head skips the padding: on", result["description"])
                    for key, mask in (*zip(MASKS, MASKS, strict=True), ("fused", "one_sided")):
                        torch.testing.assert_close(result[key], gradients(model, model, batch(mask)), atol=1e-4, rtol=0)
                    if engine == "tp":
                        self.assertEqual(result["tokens"].tolist(), generated(model).tolist())
