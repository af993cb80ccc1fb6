"""Replies about images against transformers' whole model, on every path through the engine."""

import pytest
import torch

from endstop.contract.request import BeamOptions, Query
from endstop.images.families import VISION_FAMILIES
from endstop.worker.cpu.program import ProgramModel
from endstop.worker.weights.rounding import round_int8
from tests.vision_models import FAMILIES, VOCABULARY, noise, tiny_vision_model
from tests.worker.engines import BYTES, empty_cache, loaded_for, run
from tests.worker.model.agreement import ASCII, PASS_TOKENS, PATHS, KnownDrafts, reference_model
from tests.worker.model.families import mostly_slow
from tests.worker.vision.reference import Prompt

NEW_TOKENS = 8
NAMES = mostly_slow(FAMILIES, quick=["qwen3_vl", "gemma3"])


def prompts_for(folder):
    """The first two differ only in their pixels."""
    return [
        Prompt(folder, "Look at this, please: ", noise(seed=1), "What does it say, in a word?"),
        Prompt(folder, "Look at this, please: ", noise(seed=2), "What does it say, in a word?"),
        Prompt(folder, "A", noise(30, 70, seed=3), " and B ", noise(seed=1), "?"),
        Prompt(folder, "This prompt has no image at all."),
    ]


def assert_close(choice, expected, error):
    values = torch.tensor([each.value for each in choice.logprobs])
    torch.testing.assert_close(values, expected, atol=error, rtol=0)


def test_every_family_that_reads_images_is_tested():
    assert {make()[0] for make in FAMILIES.values()} == set(VISION_FAMILIES)


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize("name", NAMES)
def test_tiny_models_agree_with_transformers(name, options):
    folder, error = tiny_vision_model(name), 3e-4
    loaded = loaded_for(
        folder, max_num_batched_tokens=PASS_TOKENS, max_num_seqs=6, drafts=False, **options
    )
    core, prompts, reference = loaded.core, prompts_for(folder), reference_model(folder)
    assert isinstance(core.model, ProgramModel) == (options.get("cpu_kernels") == "on")

    def ask(prompts, tokens=NEW_TOKENS, **fields):
        requests = (each.request(tokens, **fields) for each in prompts)
        return run(core, *requests, images=loaded.images)

    alone = []
    for prompt in prompts:
        empty_cache(core, 256)
        alone += ask([prompt])
    empty_cache(core, 256)
    mixed = ask(prompts)
    core._backend.asynchronous = True  # From here on, passes are launched ahead, as on a GPU.
    cached = ask(prompts)
    for result, prompt in zip(cached, prompts, strict=True):
        assert result.choices[0].end.cached_tokens >= (len(prompt.tokens) - 1) // 16 * 16

    replies = [each.choices[0].tokens for each in alone]
    core.sampling.drafter = drafter = KnownDrafts(
        {
            tuple(prompt.tokens): reply
            for prompt, reply in zip(prompts[1:], replies[1:], strict=True)
        }
    )
    drafted = ask(prompts[1:])
    assert {0, 3} < drafter.accepted
    core.sampling.drafter = None
    longest = max(len(each.tokens) for each in prompts) + NEW_TOKENS
    empty_cache(core, core.model.state.layout.pages_needed(longest, core._backend.max_tokens))
    forked = ask(prompts, choices=(0, 1, 2))
    assert core.scheduler.preemptions
    assert core.stats.encoded_images == 3

    for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        best = prompt.logprobs(reference, reply)[:, : len(BYTES)].max(1)
        assert reply == best.indices.tolist()
        for result in (
            *(way[index] for way in (alone, mixed, cached, forked)),
            *drafted[index - 1 : index],
        ):
            for choice in result.choices.values():
                assert choice.tokens == reply
                assert_close(choice, best.values, error)
    assert alone[0].choices[0].logprobs != alone[1].choices[0].logprobs

    empty_cache(core, 256)
    prompt = prompts[2]
    [search] = ask([prompt], 4, choices=(0, 1, 2), beam_search=BeamOptions(), sampling=ASCII)
    assert len({tuple(beam.tokens) for beam in search.choices.values()}) == 3
    for beam in search.choices.values():
        assert_close(beam, prompt.logprobs(reference, beam.tokens)[range(4), beam.tokens], error)

    [scored] = ask([prompt], 0, queries=(Query((65, 66), ((67, 68), (69,))),))
    rows = prompt.logprobs(reference, [65, 66, 67, 68])
    expected = [float(rows[2, 67] + rows[3, 68]), float(rows[2, 69])]
    assert list(scored.choices[0].end.options) == pytest.approx(expected, abs=error)

    # `generate` builds its own positions and masks, a token at a time.
    banned = list(range(len(BYTES), VOCABULARY))
    settings = {"max_new_tokens": NEW_TOKENS, "suppress_tokens": banned, "eos_token_id": None}
    generated = reference.generate(**prompt.inputs(reference), do_sample=False, **settings)
    assert generated[0, len(prompt.tokens) :].tolist() == replies[2]


@pytest.mark.parametrize("name", NAMES)
def test_int8_rounds_the_text_model_and_leaves_the_tower(name):
    folder = tiny_vision_model(name)
    reference, prompt = reference_model(folder), prompts_for(folder)[2]
    decoder, kept = (
        reference.get_decoder(),
        ("router.proj", "shared_expert_gate", "proj_a", "proj_b"),
    )
    with torch.no_grad():
        head = reference.get_output_embeddings()
        head.weight = torch.nn.Parameter(round_int8(head.weight).dequantise())
        for path, module in decoder.named_modules():
            weights = ()
            if isinstance(module, torch.nn.Linear) and not path.endswith(kept):
                weights = (module.weight,)
            elif type(module).__name__.endswith("Experts"):
                weights = (*module.gate_up_proj, *module.down_proj)
            for weight in weights:
                weight.copy_(round_int8(weight).dequantise())
    loaded = loaded_for(folder, cpu_kernels="on", quantization="int8", drafts=False)
    [result] = run(loaded.core, prompt.request(), images=loaded.images)
    choice = result.choices[0]
    best = prompt.logprobs(reference, choice.tokens)[:, : len(BYTES)].max(1)
    assert choice.tokens == best.indices.tolist()
    assert_close(choice, best.values, 5e-3)
