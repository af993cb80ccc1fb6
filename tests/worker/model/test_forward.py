"""One model's forward passes against transformers, with no scheduler."""

import numpy as np
import pytest
import torch

from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.schedule.recurrence import NO_STATE, Recurrence
from tests.worker.engines import core_for, save_random_model, tiny_config
from tests.worker.model.agreement import random_prompts, reference_model
from tests.worker.model.families import EXPERTS

[PROMPT] = random_prompts(30)
# Shifted and stretched, and shared by pairs of tokens, as an image's patches share theirs.
ROPE_POSITIONS = [5 + 7 * (index // 2) for index in range(30)]


@torch.inference_mode()
def check_logits(model, folder, rope_positions=range(30)):
    """Runs `PROMPT` in two chunks, so that the second reads the KV cache."""
    tables, found = [[2 * n + 1, 2 * n] for n in range(len(model.state.layout.groups))], []
    for start, end in ((0, 27), (27, 30)):
        recurrence = Recurrence(0 if start else NO_STATE)
        batch = Batch.of([TokenSpan(PROMPT[start:end], start, tables, end - start, 0, recurrence)])
        batch = batch._replace(rope_positions=np.array(rope_positions[start:end]))
        found.append(model.forward(batch).cpu())
    ids, positions = torch.tensor([PROMPT]), torch.tensor([rope_positions])
    # With no mask, transformers takes a jump in the positions for the start of another sequence.
    [expected] = reference_model(folder)(
        input_ids=ids, position_ids=positions, attention_mask=torch.ones_like(ids)
    ).logits
    torch.testing.assert_close(torch.cat(found), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("qwen3_moe", {"mlp_only_layers": [1], "decoder_sparse_step": 2, **EXPERTS}),
        ("glm4_moe", {"first_k_dense_replace": 2, "n_routed_experts": 8, "head_dim": 16}),
    ],
)
def test_the_config_chooses_which_layers_have_experts(model_type, fields, tmp_path):
    config = tiny_config(model_type, num_hidden_layers=4, **{"moe_intermediate_size": 32} | fields)
    folder = save_random_model(tmp_path, config)
    check_logits(core_for(folder, cpu_kernels="on", drafts=False).model, folder)


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize("name", ["mistral", "ministral3", "qwen3_5", "gpt_neox"])
def test_rope_positions_move_neither_the_causal_mask_nor_the_pages(name, kernels, tiny_model):
    model = core_for(tiny_model(name), cpu_kernels=kernels, drafts=False).model
    check_logits(model, tiny_model(name), ROPE_POSITIONS)
