"""The heads and the `Trainer`, which must know where padding and documents are."""

import dataclasses
import functools
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput, logging

from ..attention.from_hf_cache import last_real_token
from ..attention.from_inputs import describe_batch
from ..attention.metadata import AttentionMetadata
from ..attention.settings import is_flash, settings_of
from ..compat import CACHE, is_continuous_batching, kept_columns
from ..layers.decoder import decoder_of
from ..layers.spec import DecoderSpec
from ..ops.host_copy import upload
from ..ops.loss import cross_entropy, head_cross_entropy, standing_for
from ..runtime.support import FastPath, decide
from .decode_step import plain_decode_step
from .forward import HEAD_REQUEST, HeadRequest, describe_inputs, wants_router_logits
from .labels import drop_loss_terms, ignored_label, mask_labels, targets_of, term_count
from .swapping import has_flash_decoder, is_family_language_model
from .wrapping import Change, Method, wrap, wrap_flash

logger = logging.get_logger(__name__)


def family_changes(spec: DecoderSpec) -> Iterator[Change]:
    for cls in spec.causal_lms:
        yield wrap_flash(cls, "forward", functools.partial(_language_model, spec), has_flash_decoder)
    for classifier in (spec.sequence_classifier, spec.multimodal and spec.multimodal.sequence_classifier):
        if classifier:
            yield wrap_flash(classifier, "forward", _sequence_classifier, has_flash_decoder)


def trainer_changes(trainer: Any) -> Iterator[Change]:
    yield wrap(trainer.Trainer, "_get_num_items_in_batch", _count_labels)


def _sequence_classifier(model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> Any:
    return stock(**kwargs, **{HEAD_REQUEST: HeadRequest(finish=_fill_padding_for_pooling)})


def _fill_padding_for_pooling(outputs: ModelOutput, metadata: AttentionMetadata | None) -> None:
    """The stock head picks its position by the config's pad id. Whichever padding it lands on holds the last token."""
    if metadata is not None and metadata.token_mask is not None:
        states = outputs["last_hidden_state"]
        real = upload(metadata.real_queries(), states.device)
        outputs["last_hidden_state"] = states.where(
            real[..., None], states.take_along_dim(last_real_token(real)[..., None], 1)
        )


def _language_model(spec: DecoderSpec, model: PreTrainedModel, stock: Method, kwargs: dict[str, Any]) -> Any:
    if (outputs := plain_decode_step(spec, model, kwargs)) is not None:
        return outputs
    if spec.experts is not None and wants_router_logits(spec, model.config, kwargs):
        _mask_for_the_router_loss(spec, model.config, kwargs)
    has_labels, keep = kwargs.get("labels") is not None, kwargs.get("logits_to_keep", 0)
    keeps_all = isinstance(keep, int) and keep == 0
    is_cached = kwargs.get(CACHE) is not None or is_continuous_batching(kwargs)
    if not has_labels and (is_cached or not keeps_all or kwargs.get("attention_mask") is None):
        return stock(**kwargs, **{HEAD_REQUEST: HeadRequest(keep=keep if isinstance(keep, int) else 0)})

    decoder = decoder_of(model)
    metadata = describe_inputs(spec, decoder.config, kwargs)
    if has_labels and metadata is not None and metadata.document_ids is not None:
        drop_loss_terms(metadata.document_ids, kwargs)
    # In eval mode, callers such as `Trainer.evaluate` read the logits beside the loss.
    wants_fused_loss = has_labels and model.training and settings_of(decoder).fused_loss
    decision = decide(decoder, spec, FastPath.HEAD_SKIPS_PADDING, *[FastPath.FUSED_LOSS] * wants_fused_loss, head=model)
    if (obstacle := decision.get(FastPath.FUSED_LOSS)) and not torch.compiler.is_compiling():
        logger.warning_once("fused_loss is off, because %s. All the logits are computed at once.", obstacle.reason)
    if decision[FastPath.HEAD_SKIPS_PADDING]:
        return stock(**kwargs)
    if not has_labels and (metadata is None or metadata.token_indices is None):
        return stock(**kwargs, **{HEAD_REQUEST: HeadRequest(metadata)})
    return _run_own_head(spec, model, stock, kwargs, metadata, wants_fused_loss and obstacle is None)


def _mask_for_the_router_loss(spec: DecoderSpec, config: Any, kwargs: dict[str, Any]) -> None:
    """Stock weighs each token by its value in the mask, so a mask that numbers documents hands those to offsets."""
    mask = kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.dtype == torch.bool:
        return
    metadata = describe_inputs(spec, config, kwargs)
    if metadata is None or metadata.is_traced:
        return
    kwargs["attention_mask"] = mask != 0
    if metadata.is_numbered and metadata.cu_seqlens_q is not None:
        kwargs["cu_seq_lens_q"] = kwargs["cu_seq_lens_k"] = metadata.cu_seqlens_q.cu_seqlens


def _run_own_head(
    spec: DecoderSpec,
    model: PreTrainedModel,
    stock: Method,
    kwargs: dict[str, Any],
    metadata: AttentionMetadata | None,
    is_fused: bool,
) -> Any:
    """Run the stock forward without labels and with only the real tokens in its head, and compute the loss."""
    return_dict, keep = kwargs.pop("return_dict", None), kwargs.get("logits_to_keep", 0)
    padded = metadata if metadata is not None and metadata.token_indices is not None else None
    padded = padded if isinstance(keep, int) and keep == 0 else None

    def finish(outputs: ModelOutput, _: Any) -> None:
        states = outputs["last_hidden_state"] if padded is None else padded.unpad(outputs["last_hidden_state"])
        if is_fused:  # the stock head gets no tokens, and the stock forward passes `hidden_states` on
            outputs["hidden_states"] = (*outputs.get("hidden_states", ()), kept_columns(states, keep))
            states = states[:, :0].detach()
        outputs["last_hidden_state"] = states

    def logits_of(states: Tensor) -> Tensor:
        return spec.finish_logits(model.config, model.lm_head(states))

    changes = {"labels": None, "return_dict": True, HEAD_REQUEST: HeadRequest(metadata, finish=finish)}
    outputs = stock(**kwargs | changes | ({"logits_to_keep": 0} if is_fused else {}))
    if is_fused:
        scored = outputs.hidden_states[-1]
        results = {"logits": None, "hidden_states": outputs.hidden_states[:-1] or None}
    elif padded is not None:
        logits = padded.pad(outputs.logits)
        scored, results = standing_for(outputs.logits, logits, padded.pad), {"logits": logits}
    else:
        scored, results = outputs.logits, {}
    if kwargs.get("labels") is not None:
        targets = targets_of(kwargs, scored.shape[:-1] if padded is None else (padded.batch_size, padded.query_length))
        targets = targets if padded is None else padded.unpad(targets)
        inputs = scored.flatten(0, -2), targets.flatten(), ignored_label(kwargs), settings_of(decoder_of(model)).backend
        total = head_cross_entropy(logits_of, *inputs) if is_fused else cross_entropy(*inputs)
        count = term_count(kwargs)
        results["loss"] = total / (count.to(total.device) if isinstance(count, Tensor) else count)
        if (router_loss := outputs.get("aux_loss")) is not None:
            results["loss"] = results["loss"] + model.router_aux_loss_coef * router_loss.to(total.device)
    outputs = dataclasses.replace(outputs, **results)
    return outputs if (model.config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()


def _count_labels(trainer: Any, stock: Method, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
    """`Trainer` divides the summed loss by its own count of the labels, so it must count by the loss rule too.

    The batches get the masked labels, so label smoothing, `compute_loss_func` and TRL's head follow the rule as well.
    """
    model = trainer.model
    for wrapped in ("_orig_mod", "module"):  # by `torch.compile`, and by FSDP
        model = getattr(model, wrapped, model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if is_family_language_model(model) and is_flash(model.config):
        for batch in batch_samples:
            if isinstance(batch, MutableMapping):
                _mask_batch(batch)
    return stock(batch_samples, *args, **kwargs)


def _mask_batch(batch: MutableMapping[str, Any]) -> None:
    """A batch that a subclass of `Trainer` has laid out in its own way is left alone."""
    inputs = batch.get("input_ids", batch.get("inputs_embeds"))
    names = [name for name in ("labels", "shift_labels") if batch.get(name) is not None]
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    if not names or not isinstance(inputs, Tensor) or inputs.ndim < 2:
        return
    shape = inputs.shape[0], inputs.shape[1]
    shaped_alike = [batch[name] for name in names] + ([] if mask is None else [mask])
    if not all(isinstance(tensor, Tensor) and tensor.shape == shape for tensor in shaped_alike):
        return
    offsets = batch.get("cu_seq_lens_q"), batch.get("cu_seq_lens_k")
    documents = describe_batch(shape, inputs.device, mask, positions, *offsets).document_ids
    if documents is not None:
        batch.update({name: mask_labels(documents, name, batch) for name in names})
