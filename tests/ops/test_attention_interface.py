"""Argument checks, the custom ops' contracts, and the choice of back end."""

import functools
import gc
import subprocess
import sys
import unittest
import weakref
from unittest import mock

import numpy as np
import torch
from parameterized import parameterized
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ops.reference import assert_matches, offsets, packed_reference, random_states, with_gradients
from tests.testing_utils import DEVICE, HAS_FLASH_ATTN, ON_GPU, on_every_backend, require_triton, skip_in_reference_mode
from transformers_fa2 import BackendUnavailableError, flash_attn_func, flash_attn_varlen_func
from transformers_fa2.ops import availability
from transformers_fa2.ops.attention import AttentionArgs, Offsets, Options
from transformers_fa2.ops.attention.backends import aten_flash, choice, per_document, triton
from transformers_fa2.ops.attention.custom_op import FlatCall


class ArgumentTest(unittest.TestCase):
    @parameterized.expand(
        [
            ({"softcap": -1.0}, ValueError, "softcap"),
            ({"sinks": torch.zeros(3)}, ValueError, "sinks.*2 heads"),
            ({"alibi_slopes": torch.ones(3)}, ValueError, r"alibi_slopes.*\(2,\) or \(1, 2\)"),
            ({"backend": "cuda"}, ValueError, "backend must be one of"),
            ({"dropout_p": 1.0}, ValueError, "dropout_p"),
            ({"softmax_scale": -1.0}, ValueError, "softmax_scale"),
            ({"window_size": (-2, 0)}, ValueError, "window_size"),
            ({"k": torch.zeros(1, 5, 1, 32)}, ValueError, r"\(1, 5, 1, 32\)"),
            ({"q": torch.zeros(4, 2, 32)}, ValueError, "batch, seqlen, heads, head_dim"),
            ({"q": torch.zeros(2, 4, 2, 32)}, ValueError, "batch size"),
            ({"q": torch.zeros(1, 4, 2, 32).half()}, ValueError, "one floating-point type"),
            (dict.fromkeys("kv", torch.zeros(1, 4, 3, 32)), ValueError, "no multiple"),
        ]
    )
    def test_bad_argument(self, change, error, message):
        arguments = {"q": torch.zeros(1, 4, 2, 32), "k": torch.zeros(1, 4, 1, 32), "v": torch.zeros(1, 4, 1, 32)}
        with self.assertRaisesRegex(error, message):
            flash_attn_func(**arguments | change)

    @parameterized.expand(
        [([0, 5, 3], "falls from 5 to 3"), ([0, 4, 9], "ends at 9"), ([1, 4, 8], "starts at 1"), ([0, 8], "one shape")]
    )
    def test_bad_offsets(self, values, message):
        q = torch.zeros(8, 1, 16)
        with self.assertRaisesRegex(ValueError, f"cu_seqlens_q.*{message}"):
            flash_attn_varlen_func(q, q, q, torch.tensor(values).int(), torch.tensor([0, 4, 8]).int(), 8, 8)

    def test_too_many_tokens(self):
        q = torch.zeros(1, 1, 1, 16).expand(1, 2**29 + 1, 1, 16)
        with self.assertRaisesRegex(ValueError, "limit"):
            flash_attn_func(q, q, q)


class CustomOpTest(unittest.TestCase):
    @parameterized.expand([(False,), (True,)])
    def test_opcheck(self, packed):
        q, k, v, _ = (tensor.requires_grad_() for tensor in random_states([1, 12], [1, 12], torch.float32))
        cu_seqlens = offsets([5, 7]) if packed else None
        sinks = torch.ones(2, device=DEVICE, requires_grad=True) if packed else None
        ends = None if cu_seqlens is None else Offsets(cu_seqlens, 12)
        arguments = tuple(FlatCall.of(AttentionArgs(q, k, v, ends, ends, Options(0.2, -1, 0), sinks), True, "torch"))
        results = torch.library.opcheck(torch.ops.transformers_fa2.flash_attn_forward, arguments)
        self.assertEqual(set(results.values()), {"SUCCESS"})

    def test_a_dispatch_mode_sees_both_ops(self):
        seen = []

        class Recording(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                seen.append(str(function))
                return function(*args, **kwargs or {})

        states, cu_seqlens = random_states([12], [12], torch.float32), offsets([5, 7])
        with Recording():
            with_gradients(lambda *qkv: flash_attn_varlen_func(*qkv, cu_seqlens, cu_seqlens, 7, 7), *states)
        names = [f"transformers_fa2.flash_attn_{name}.default" for name in ("forward", "backward")]
        self.assertEqual([name for name in seen if "flash_attn" in name], names)

    @parameterized.expand([(True,), (False,)])
    def test_small_pieces(self, fused):
        q_lengths, k_lengths, options = [40, 40, 40, 9], [50, 50, 50, 3], {"window_size": (20, 3)}
        states = random_states([129], [153], torch.float32)
        layout = offsets(q_lengths), offsets(k_lengths), 40, 50
        with (
            mock.patch.multiple(per_document, SCORES_PER_PIECE=1000, QUERIES_PER_PIECE=7),
            mock.patch.object(per_document, "_is_fused", return_value=fused and DEVICE.type == "cpu"),
        ):
            results = with_gradients(lambda *qkv: flash_attn_varlen_func(*qkv, *layout, **options), *states)
        assert_matches(results, lambda *qkv: packed_reference(*qkv, q_lengths, k_lengths, **options)[0], *states)


class ChoiceTest(unittest.TestCase):
    """The choice on GPUs that this machine may not have."""

    variant = triton.Variant(torch.device("cuda", 7), torch.float16, 128, 128, 4, packed=True)

    def pose_as(self, capability, triton_failure=None, launch_failure=None):
        for patcher in (
            mock.patch.object(availability, "capability", return_value=capability),
            mock.patch("transformers_fa2.kernels.devices.capability", return_value=capability),
            mock.patch("torch.cuda.get_device_name", return_value="Tesla T4"),
            mock.patch.object(choice, "triton_obstacle", return_value=triton_failure),
            mock.patch.object(triton, "launch_obstacle", return_value=launch_failure),
        ):
            self.enterContext(patcher)
        availability.report_fallback.cache_clear()

    def choose(self, backend="auto", sequences=1, suits_hopper=True, **changes):
        traits = choice.Traits(self.variant._replace(**changes), sequences, suits_hopper)
        chosen = choice.choose_implementation(backend, traits).implementation
        return {True: "hopper", False: "portable", None: chosen}[getattr(chosen, "hopper", None)]

    @parameterized.expand(
        [
            ((9, 0), {}, "hopper"),
            ((9, 0), {"features": ("dropout", "softcap", "sinks")}, "hopper"),
            ((9, 0), {"features": ("alibi_slopes",)}, "portable"),
            ((9, 0), {"head_dim": 256}, "hopper"),
            ((9, 0), {"value_dim": 512}, "portable"),
            ((9, 0), {"suits_hopper": False}, "portable"),
            ((8, 0), {}, aten_flash),
            ((8, 0), {"features": ("sinks",)}, aten_flash),
            ((8, 0), {"features": ("softcap",)}, "portable"),
            ((8, 0), {"features": ("block_table",)}, "portable"),
            ((8, 0), {"features": ("deterministic",)}, "portable"),
            ((8, 0), {"head_dim": 512}, "portable"),
            ((8, 9), {"sequences": 80_000}, "portable"),
            ((9, 0), {"dtype": torch.float32}, per_document),
        ]
    )
    def test_auto(self, capability, change, implementation):
        self.pose_as(capability)
        with self.assertNoLogs(availability.logger):
            self.assertEqual(self.choose(**change), implementation)

    @parameterized.expand(
        [
            ((9, 0), {"triton_failure": "Triton does not import"}, aten_flash, "does not import"),
            ((9, 0), {"launch_failure": "Failed to find C compiler"}, aten_flash, "C compiler"),
            ((7, 5), {"triton_failure": "the device is Tesla T4"}, per_document, "Tesla T4"),
        ]
    )
    def test_auto_falls_back_once_and_a_named_back_end_raises(self, capability, failure, implementation, reason):
        self.pose_as(capability, **failure)
        with self.assertLogs(availability.logger) as logs:
            self.assertEqual([self.choose() for _ in range(3)], [implementation] * 3)
        self.assertEqual(len(logs.output), 1)
        self.assertIn(reason, logs.output[0])
        with self.assertRaisesRegex(BackendUnavailableError, reason):
            self.choose("triton")

    def test_an_uncompilable_hopper_kernel_gives_way_to_the_portable_ones(self):
        self.pose_as((9, 0))
        triton.launch_obstacle.side_effect = lambda hopper, *_: "no Gluon" if hopper else None
        with self.assertLogs(availability.logger) as logs:
            self.assertEqual([self.choose("auto"), self.choose("triton")], ["portable"] * 2)
        self.assertEqual(["no Gluon" in line for line in logs.output], [True])


@require_triton
class PreparedLaunchTest(unittest.TestCase):
    """Calls of one shape share a launcher, whatever else differs. On Hopper these sizes reach its kernels."""

    lengths = [300, 724] if ON_GPU else [9, 14]

    def setUp(self):
        self.states = random_states([sum(self.lengths)], [sum(self.lengths)], torch.float16, 2, 2, 64)

    def attend(self, *qkv, ends=None):
        ends = offsets(self.lengths) if ends is None else ends
        return flash_attn_varlen_func(*qkv, ends, ends, 724, 724, causal=True, backend="triton")

    def reference(self, *qkv):
        return packed_reference(*qkv, self.lengths, self.lengths, causal=True)[0]

    def test_odd_other_strides_addresses_and_offsets(self):
        heads_first = [it.transpose(0, 1).contiguous().transpose(0, 1) for it in self.states]
        shifted = [torch.cat((it.new_zeros(1), it.flatten()))[1:].view(it.shape) for it in self.states]
        for states in (self.states, heads_first, shifted, self.states):
            self.lengths = self.lengths[::-1]
            ends = offsets([0, *self.lengths])[1:]
            results = with_gradients(functools.partial(self.attend, ends=ends), *states)
            assert_matches(results, self.reference, *self.states)

    def test_saved_tensors_that_come_back_with_other_strides(self):
        *qkv, grad = self.states
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
            results = with_gradients(self.attend, *torch.stack(qkv, dim=1).unbind(1), grad)
        assert_matches(results, self.reference, *self.states)

    def test_it_keeps_no_tensor_alive(self):
        states = [it.clone() for it in self.states]
        with_gradients(self.attend, *states)
        storages = [weakref.ref(it.untyped_storage()) for it in states]
        del states
        gc.collect()  # Triton's interpreter leaves cycles
        self.assertEqual([storage() is None for storage in storages], [True] * 4)

    def test_offsets_that_change_before_the_backward_pass_raise(self):
        ends = offsets(self.lengths)
        out = self.attend(*(it.requires_grad_() for it in self.states[:3]), ends=ends)
        ends[1] += 1
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            out.sum().backward()


class UnavailableTest(unittest.TestCase):
    @require_triton
    def test_a_kernel_that_does_not_compile_is_named(self):
        q = torch.zeros(1, 4, 5, 48, dtype=torch.float16, device=DEVICE)
        self.addCleanup(triton.launch_obstacle.cache_clear)
        broken = mock.patch(
            "transformers_fa2.kernels.attention.portable.Attention.forward", side_effect=RuntimeError("no cc")
        )
        with broken, self.assertRaisesRegex(BackendUnavailableError, "RuntimeError: no cc"):
            flash_attn_func(q, q, q, backend="triton")

    @require_triton
    def test_head_size_past_the_limit(self):
        q = torch.ones(1, 4, 1, 528, dtype=torch.float16, device=DEVICE)
        with self.assertRaisesRegex(BackendUnavailableError, "528"):
            flash_attn_func(q, q, q, backend="triton")
        torch.testing.assert_close(flash_attn_func(q, q, q, window_size=(1, 0)), q)

    @unittest.skipIf(HAS_FLASH_ATTN, "needs flash-attn to be absent")
    def test_flash_attn_is_missing(self):
        q = torch.zeros(1, 4, 1, 16, dtype=torch.float16, device=DEVICE)
        with self.assertRaisesRegex(BackendUnavailableError, "flash-attn does not import"):
            flash_attn_func(q, q, q, backend="flash_attn")

    def test_the_package_runs_without_triton(self):
        script = (
            "import sys; sys.modules['triton'] = None; import torch, transformers_fa2 as fa2\n"
            "q = torch.ones(1, 4, 1, 16)\n"
            "print(fa2.flash_attn_func(q, q, q, window_size=(1, 0)).mean().item())\n"
            "fa2.flash_attn_func(q, q, q, backend='triton')"
        )
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        self.assertEqual(result.stdout, "1.0\n")
        self.assertIn("The triton back end cannot run: Triton does not import", result.stderr)


@on_every_backend
class IntegerTypesTest(unittest.TestCase):
    @parameterized.expand([("tensor", torch.tensor), ("numpy", np.array)])
    def test_a_window_and_lengths_that_are_not_python_integers(self, _, convert):
        skip_in_reference_mode(self)
        q, k, v, _ = random_states([12], [12], self.dtype)

        def attend(window_size, longest):
            ends = offsets([5, 7])
            return flash_attn_varlen_func(q, k, v, ends, ends, *longest, window_size=window_size, backend=self.backend)

        self.assertTrue(torch.equal(attend(convert([3, 2]), convert([7, 7])), attend((3, 2), (7, 7))))
        with self.assertRaisesRegex(ValueError, "window_size takes integers"):
            attend(convert([2.5, 0]), (7, 7))
