"""Every family with rounded weights, against transformers given the same rounded values."""

import pytest
import torch

from endstop.worker.weights.rounding import ROUNDINGS, round_int8
from tests.worker.engines import BYTES, core_for, greedy, run
from tests.worker.model.agreement import (
    check_agreement,
    random_prompts,
    reference_logprobs,
    reference_model,
)
from tests.worker.model.families import ONE_OF_EACH_KIND, mostly_slow

KEPT = ("router.proj", "shared_expert_gate", "in_proj_a", "in_proj_b")


@torch.no_grad()
def rounded_reference(folder, quantization):
    def rounded(weight, transposed=False):
        result = ROUNDINGS[quantization].layers(weight.T if transposed else weight).dequantise()
        return result.T if transposed else result

    model = reference_model(folder)
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(round_int8(head.weight).dequantise())
    for name, module in model.named_modules():
        kind = type(module).__name__
        if kind in ("Linear", "Conv1D") and module is not head and not name.endswith(KEPT):
            module.weight.copy_(rounded(module.weight, kind == "Conv1D"))
        elif kind.endswith("Experts"):
            for weight in (*module.gate_up_proj, *module.down_proj):
                weight.copy_(rounded(weight, kind == "GptOssExperts"))
    return model


@pytest.mark.parametrize("name", mostly_slow())
def test_int8_agrees_on_the_kernels(name, tiny_model):
    folder, options = tiny_model(name), {"cpu_kernels": "on", "quantization": "int8"}
    reference = rounded_reference(folder, "int8")
    # Inputs are rounded to 16 bits, which is a few hundred times finer than the weights.
    check_agreement(folder, BYTES, random_prompts(5, 40), 10, options, reference, error=5e-3)


@pytest.mark.parametrize(("kernels", "error"), [("off", 1e-4), ("on", 0.2)])
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_int4_scores_a_text_as_its_rounded_weights_do(name, kernels, error, tiny_model):
    folder, [prompt] = tiny_model(name), random_prompts(60)
    core = core_for(folder, cpu_kernels=kernels, quantization="int4", drafts=False)
    [scored] = run(core, greedy(prompt, 0, score_prompt=True))
    values = torch.tensor([each.value for each in scored.prompt_scores])
    rounded, whole = (
        reference_logprobs(model, prompt)[range(len(prompt) - 1), prompt[1:]]
        for model in (rounded_reference(folder, "int4"), reference_model(folder))
    )
    # The kernels also round their inputs to 8 bits, and that can change a token's experts.
    assert (values - rounded).abs().median() < min(error, (whole - rounded).abs().median() / 2)
