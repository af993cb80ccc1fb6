"""Runs a prompt with images through `Model.forward`, and through transformers' multimodal model.

The embeddings are random, so no tower runs, and an image has as few tokens as a test wants.
"""

import inspect
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from endstop.images.families import VISION_FAMILIES
from endstop.worker.loading import open_weights
from endstop.worker.model.batch import Batch, SpanImages, TokenSpan
from endstop.worker.model.configs.reading import read_config
from endstop.worker.model.images import ImageInputs
from endstop.worker.model.inspection import state_layout
from endstop.worker.schedule.recurrence import NO_STATE, Recurrence
from tests.vision_models import FAMILIES, IMAGE_TOKEN
from tests.worker.engines import save_random_model
from tests.worker.model.agreement import random_prompts, reference_model

# Each image's first position, rows and columns. The first is longer than the sliding windows.
IMAGES = ((3, 4, 6), (29, 3, 2))
LENGTH = 40
# A span is its sequence, its start and its end. Sequence 1 is text, and 2 is the same as 0.
PASSES = (
    [(1, 0, 2), (0, 0, 28)],
    [(0, 28, 37), (1, 2, 3), (2, 0, 3)],
    [(0, 37, 39), (2, 3, 27)],
    [(0, 39, 40), (1, 3, 4)],
)


class Prompt(NamedTuple):
    tokens: list[int]
    images: SpanImages
    logits: torch.Tensor


def in_images(batch, length):
    """Give a batch the `last_seen` that it would have if it were all images of this length."""
    ends = np.repeat(batch.positions[batch.bounds[1:] - 1], np.diff(batch.bounds))
    last_seen = np.minimum((batch.positions // length + 1) * length - 1, ends)
    rows, rope_positions = np.empty(0, np.int64), np.tile(batch.positions, (3, 1))
    return batch._replace(images=SpanImages(rows, torch.empty(0, 1, 0), rope_positions, last_seen))


def image_inputs(config):
    return ImageInputs.of(VISION_FAMILIES[config.model_type], config)


def save_variant(name, folder, **text_fields):
    """Save a tiny model with another text config, and no tokenizer, which would need downloads."""
    kind, text, vision, fields, *_ = FAMILIES[name]()
    parts = {"text_config": text | text_fields, "vision_config": dict(vision)}
    config = AutoConfig.for_model(kind, **parts, **fields)
    config.image_token_id = IMAGE_TOKEN
    return save_random_model(folder, config)


def read_into(backend, folder, dtype=torch.float32, **changes):
    """Return the model's layout. `changes` replace fields of its `ImageInputs`."""
    config = read_config(folder, "auto", None)
    weights = open_weights(folder, config, dtype, backend)
    layout = state_layout(weights.module)
    backend.read_weights(weights, image_inputs(config)._replace(**changes))
    return layout


@cache
@torch.inference_mode()
def prompts(folder):
    """Return a prompt with `IMAGES` and one of text, with transformers' logits for each."""
    model, [text, tokens] = reference_model(folder), random_prompts(4, LENGTH)
    config, ids, last_seen = model.config, torch.tensor([tokens]), np.arange(LENGTH)
    for start, rows, columns in IMAGES:
        end = start + rows * columns
        ids[0, start:end] = IMAGE_TOKEN
        if image_inputs(config).bidirectional != "none":
            last_seen[start:end] = end - 1
    types, inputs = (ids == IMAGE_TOKEN).long(), image_inputs(config)
    shape = (int(types.sum()), inputs.depth, config.text_config.hidden_size)
    embeddings = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    first, *stacked = ([level] for level in embeddings.unbind(1))
    is_listed = config.model_type not in ("gemma3", "idefics3", "smolvlm")
    encoded = BaseModelOutputWithDeepstackFeatures(
        pooler_output=first if is_listed else first[0][None], deepstack_features=stacked
    )
    grids = torch.tensor([(1, 2 * rows, 2 * columns) for _, rows, columns in IMAGES])
    given = {"token_type_ids": types, "mm_token_type_ids": types, "image_grid_thw": grids}
    given = {k: v for k, v in given.items() if k in inspect.signature(model.forward).parameters}
    if config.model_type == "gemma4_unified":
        # Its `forward` has not had the correction to the masks that this method has.
        blank = torch.empty(1, LENGTH, 0)
        masks = model.create_masks_for_generate(config, blank, None, None, None, types)
        given["attention_mask"] = masks
    positions = torch.arange(LENGTH).expand(3, 1, -1)
    if inputs.mrope_section:
        positions, _ = model.model.get_rope_index(ids, **given)
    [plain] = model(input_ids=torch.tensor([text])).logits
    [logits] = model(input_ids=ids, mm_encoder_outputs={"image": encoded}, **given).logits
    images = SpanImages(np.flatnonzero(types), embeddings, positions[:, 0].numpy(), last_seen)
    tokens = ids.masked_fill(types.bool(), config.text_config.pad_token_id or 0)[0].tolist()
    return Prompt(tokens, images, logits), Prompt(text, None, plain)


def span_of(prompt, sequence, start, end, groups, outputs):
    tables = [[9 * group + 3 * sequence + page for page in (2, 0, 1)] for group in range(groups)]
    recurrence = Recurrence(sequence if start else NO_STATE, target=sequence)
    span = TokenSpan(prompt.tokens[start:end], start, tables, outputs, 0, recurrence)
    if not prompt.images:
        return span
    rows, embeddings, positions, last_seen = prompt.images
    if not (inside := (rows >= start) & (rows < end)).any():
        return span._replace(rope_shift=int(positions[0, start]) - start)
    parts = (
        rows[inside] - start,
        embeddings[inside],
        positions[:, start:end],
        last_seen[start:end],
    )
    return span._replace(images=SpanImages(*parts))


@torch.inference_mode()
def largest_error(model, folder, passes=PASSES, outputs=4):
    """The model needs 9 pages for each group of layers, and 3 slots."""
    (seen, text), groups, errors = prompts(folder), len(model.state.layout.groups), []
    for shapes in passes:
        spans, expected = [], []
        for sequence, start, end in shapes:
            prompt, count = text if sequence == 1 else seen, min(outputs, end - start)
            spans.append(span_of(prompt, sequence, start, end, groups, count))
            expected.append(prompt.logits[end - count : end])
        errors.append((model.forward(Batch.of(spans)).cpu() - torch.cat(expected)).abs().max())
    return float(torch.stack(errors).max())
