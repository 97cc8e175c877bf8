"""`torch.compile` in training: where the graph breaks, and when it compiles again."""

import itertools
import unittest

import peft
import torch
from parameterized import parameterized

from tests.model_tester import in_type, random_ids, tensor
from tests.testing_utils import require_gpu
from tests.training.common import FAMILIES, TESTERS
from transformers_fa2 import fp8, patch


def inputs(layout, lengths):
    input_ids = random_ids(len(lengths), max(lengths))
    if layout == "packed":
        input_ids = random_ids(1, sum(lengths))
        more = {"position_ids": tensor([[position for length in lengths for position in range(length)]])}
    elif layout == "padded":
        more = {"attention_mask": (tensor(range(max(lengths))) < tensor(lengths)[:, None]).long()}
    else:
        more = {}
    return {"input_ids": input_ids, "labels": input_ids, "use_cache": False, **more}


def lora_over_fp8(model_type):
    """With checkpointing, and trained biases. On this back end the norms round alike, compiled or not."""
    model = patch(in_type(TESTERS[model_type].eager_model(), torch.bfloat16), backend="torch")
    fp8.quantize(model, kv_cache=False)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, bias="all")
    model = peft.get_peft_model(model, config).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def bytes_kept_for_backward(model, batch):
    """Of all but the model's own tensors. Also the loss."""
    kept = {}

    def note(saved):
        kept[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        loss = model(**batch).loss
    own = {it.untyped_storage().data_ptr() for it in model.state_dict().values()}
    return sum(size for address, size in kept.items() if address not in own), loss


class CompileTest(unittest.TestCase):
    @parameterized.expand(["llama", "phi"])
    def test_checkpointing_over_fp8_keeps_no_more_when_compiled(self, model_type):
        torch.compiler.reset()
        model, reference, batch = lora_over_fp8(model_type), lora_over_fp8(model_type), inputs("dense", [20] * 32)
        layers = model.get_base_model().model.layers
        for index, layer in enumerate(layers):
            layers[index] = torch.compile(layer, backend="aot_eager", fullgraph=True)
        (kept, loss), (allowed, expected) = (bytes_kept_for_backward(it, batch) for it in (model, reference))
        self.assertLess(kept - allowed, batch["input_ids"].numel() * model.config.hidden_size * model.dtype.itemsize)

        (loss + expected).backward()
        gradients = [
            torch.cat([p.grad.flatten() for p in it.parameters() if p.requires_grad]) for it in (model, reference)
        ]
        self.assertLess((gradients[0] - gradients[1]).norm() / gradients[1].norm(), 4 * torch.finfo(model.dtype).eps)

    @require_gpu
    def test_lora_in_bf16_is_one_graph(self):
        torch.compiler.reset()
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(patch(in_type(TESTERS["llama"].eager_model(), torch.bfloat16)), config).train()
        batch = inputs("dense", [9, 9])
        loss = torch.compile(model, backend="aot_eager", fullgraph=True)(**batch).loss
        torch.testing.assert_close(loss, model(**batch).loss, rtol=torch.finfo(torch.bfloat16).eps, atol=0)

    @parameterized.expand(
        [
            *itertools.product(FAMILIES, ("dense", "padded", "packed"), [False]),
            ("llama", "dense", True),
            ("phi", "padded", True),
        ]
    )
    def test_the_layers_are_one_graph_for_all_lengths(self, model_type, layout, fused_loss):
        torch.compiler.reset()
        eager, graphs = TESTERS[model_type].eager_model().train(), []
        model, reference = (patch(in_type(eager, torch.float32), fused_loss=fused_loss) for _ in range(2))

        def backend(graph, example_inputs):
            graphs.append(graph)
            return graph

        compiled, counts = torch.compile(model, backend=backend, fullgraph=layout == "dense"), []
        for lengths in ([9, 3], [12, 5, 7], [6, 13, 4, 10], [17, 2], [20, 11, 8, 3, 15]):
            outputs = [it(**inputs(layout, lengths)) for it in (compiled, reference)]
            self.assertEqual(outputs[0].logits is None, fused_loss)
            losses = [output.loss for output in outputs]
            torch.testing.assert_close(*losses)
            sum(losses).backward()
            counts.append(len(graphs))
        for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad)
        # The second batch makes the sizes dynamic.
        self.assertEqual(counts[1:], [counts[1]] * 4)
        layers = sum(isinstance(module, torch.nn.Linear) for module in model.model.layers.modules())
        linears = [sum("linear" in str(node.target) for node in graph.graph.nodes) for graph in graphs]
        self.assertEqual({count for count in linears if count > 1} - {layers, layers + 1}, set())
        self.assertGreaterEqual(max(linears), layers)
