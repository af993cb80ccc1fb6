"""Images in a running engine: what is encoded and when, and what other requests see meanwhile."""

import asyncio
import shutil
from contextlib import aclosing, contextmanager
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from endstop.contract.errors import BadRequest, EndstopError, StartupError, Unavailable
from endstop.contract.events import Delta
from endstop.worker.backend import TorchBackend
from endstop.worker.loading import load_engine
from endstop.worker.options import WorkerOptions
from endstop.worker.step import time_slices
from endstop.worker.vision.tower import Tower
from tests.vision_models import noise, tiny_vision_model
from tests.worker.engines import BYTES, Result, greedy, loaded_for, run
from tests.worker.model.agreement import ASCII, reference_model
from tests.worker.vision.reference import Prompt
from tests.worker.weights.formats.checkpoints import round_to_fp8, save_with_config


@pytest.fixture
def folder():
    return tiny_vision_model("idefics3")


def about(folder, *seeds, **fields):
    return Prompt(folder, "See ", *(noise(seed=seed) for seed in seeds), "Well?").request(**fields)


@contextmanager
def engine_for(folder, **options):
    options = {"device": "cpu", "cpu_threads": 1, "kv_cache_memory_bytes": 2**24} | options
    engine = load_engine(folder, BYTES, None, WorkerOptions(drafts=False, **options))
    try:
        yield engine
    finally:
        engine.close()


def replies(engine, *requests):
    async def one(request):
        result = Result()
        try:
            async for event in engine.generate(request):
                result.add(event)
        except EndstopError as error:
            result.add(error)
        return result

    async def together():
        return await asyncio.wait_for(asyncio.gather(*map(one, requests)), 60)

    return asyncio.run(together())


def hold_tower(monkeypatch, until):
    """Make each image take as many more slices as it needs for `until` to become true."""
    encode = Tower.encode

    def slow(tower, pixels, pause):
        while not until():
            pause()
        return encode(tower, pixels, pause)

    monkeypatch.setattr(Tower, "encode", slow)
    monkeypatch.setattr(time_slices, "_SLICE_SECONDS", 0.001)


def test_an_image_is_encoded_once_for_each_salt(folder):
    with engine_for(folder) as engine:
        first, *_ = replies(engine, about(folder, 1), about(folder, 1), about(folder, 1, 1))
        [again] = replies(engine, about(folder, 1))
        assert engine.stats().encoded_images == 1
        [stranger] = replies(engine, about(folder, 1, cache_salt="another key"))
        assert (engine.stats().images, engine.stats().encoded_images) == (6, 2)
    assert again.choices[0].end.cached_tokens > 80
    assert stranger.choices[0].end.cached_tokens == 0
    assert first.choices[0].tokens == again.choices[0].tokens == stranger.choices[0].tokens


def test_a_cache_too_small_for_one_image_serves_every_request_and_stays_small(folder):
    requests = [about(folder, *seeds) for seeds in ((1, 2, 3), (4, 5), (3,), (6, 1), (7,))]
    with engine_for(folder) as engine:
        expected = [each.choices[0].tokens for each in replies(engine, *requests)]
    with engine_for(folder, image_cache_bytes=1) as engine:
        cache, sizes = engine._loaded.images._cache, []
        add = cache.add
        cache.add = lambda *entry: add(*entry) or sizes.append(len(cache._entries))
        assert [each.choices[0].tokens for each in replies(engine, *requests)] == expected
    # The images that later requests share with the first are kept for them.
    assert max(sizes) <= 4


def test_a_request_with_many_images_takes_turns_with_one_that_has_few(folder):
    loaded, order = loaded_for(folder, drafts=False), []
    add = loaded.core.add
    loaded.core.add = lambda state: order.append(loaded.core.stats.encoded_images) or add(state)
    run(loaded.core, about(folder, 1, 2, 3, 4), about(folder, 5), images=loaded.images)
    assert order == [2, 5]


def test_a_stream_goes_on_while_an_image_is_encoded(folder, monkeypatch):
    started, ended = [], []
    hold_tower(monkeypatch, lambda: started.append(1) or ended)

    async def stream():
        while not started:
            await asyncio.sleep(0.001)
        request = greedy(b"Hi", 20, stream=True, sampling=ASCII)
        ended.append([event async for event in engine.generate(request)])

    async def image():
        return [event async for event in engine.generate(about(folder, 1))]

    async def both():
        return await asyncio.wait_for(asyncio.gather(image(), stream()), 60)

    with engine_for(folder) as engine:
        events, _ = asyncio.run(both())
    assert sum(isinstance(event, Delta) for event in ended[0]) == 20
    assert events[-1].completion_tokens == 8


def test_an_image_whose_caller_has_left_is_abandoned(folder, monkeypatch):
    started, released = [], []
    hold_tower(monkeypatch, lambda: started.append(1) or released)

    async def leave():
        async with aclosing(engine.generate(about(folder, 1))) as events:
            await anext(events)
            while not started:
                await asyncio.sleep(0.001)

    with engine_for(folder) as engine:
        asyncio.run(leave())
        replies(engine, greedy(b"Hi"))
        released.append(True)
        [after] = replies(engine, about(folder, 2))
        assert len(after.choices[0].tokens) == 8
        assert engine.stats().encoded_images == 1


def test_closing_the_engine_interrupts_the_tower(folder, monkeypatch):
    with engine_for(folder) as engine:
        hold_tower(monkeypatch, lambda: engine._commands.put(None))
        [result] = replies(engine, about(folder, 1))
    assert isinstance(result.error, Unavailable)
    assert "shutting down" in str(result.error)


def test_a_bad_image_fails_only_its_own_request(folder):
    good = about(folder, 1)
    [image] = good.images
    broken = replace(good, images=(replace(image, data=image.data[:200], digest=b"broken"),))
    short = replace(good, images=(replace(image, end=image.end - 1),))
    outside = replace(good, images=(replace(image, end=10_000),))
    with engine_for(folder) as engine:
        *bad, result = replies(
            engine, broken, short, outside, replace(good, score_prompt=True), good
        )
    assert all(each.error for each in bad)
    assert len(result.choices[0].tokens) == 8


def test_a_model_with_no_tower_serves_text_and_says_why_it_refuses_images(folder, tmp_path):
    blind = shutil.copytree(folder, tmp_path / "blind")
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if "vision" not in k}, blind / "model.safetensors")
    for source, options, cause in (
        (blind, {}, "lacks the vision tower's vision_model"),
        (folder, {"language_model_only": True}, "--language-model-only"),
    ):
        with engine_for(source, **options) as engine:
            text, image = replies(engine, greedy(b"Hi"), about(folder, 1))
        assert len(text.choices[0].tokens) == 8
        assert isinstance(image.error, BadRequest)
        assert cause in str(image.error)


def test_the_tower_s_memory_comes_out_of_the_kv_cache(folder, monkeypatch):
    def pages(free, **options):
        monkeypatch.setattr(TorchBackend, "free_memory", lambda _: free)
        options |= {"cpu_kernels": "off", "kv_cache_memory_bytes": None, "drafts": False}
        return loaded_for(folder, image_cache_bytes=2**24, **options).core.scheduler.cache.pool.size

    assert pages(90 * 2**20) < pages(12 * 2**20, language_model_only=True)
    with pytest.raises(StartupError, match="pass --language-model-only, since images take 8"):
        pages(80 * 2**20)


def test_a_quantised_tower_under_its_published_names_is_read(tmp_path):
    source = tiny_vision_model("gemma3")
    reference, tensors = reference_model(source), {}
    for name, weight in reference.state_dict().items():
        published = name.removeprefix("model.").replace("_tower.", "_tower.vision_model.")
        if "vision_tower" in name and name.endswith("proj.weight"):
            tensors |= round_to_fp8(published, weight, [16, 16])
            values, scales = (tensors[published + end] for end in ("", "_scale_inv"))
            weight.copy_(values.float() * torch.kron(scales, torch.ones(16, 16)))
        else:
            tensors[published] = weight.clone()
    fields = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    folder = save_with_config(source, tmp_path / "fp8", tensors, fields)
    shutil.copy(source / "preprocessor_config.json", folder)
    loaded, prompt = loaded_for(folder, drafts=False), Prompt(source, "See ", noise(), "Well?")
    [result] = run(loaded.core, prompt.request(), images=loaded.images)
    choice = result.choices[0]
    expected = prompt.logprobs(reference, choice.tokens)[range(8), choice.tokens]
    assert [each.value for each in choice.logprobs] == pytest.approx(expected.tolist(), abs=3e-4)


def test_dummy_weights_include_a_tower(folder):
    loaded = loaded_for(folder, load_format="dummy", drafts=False)
    one, other = run(loaded.core, about(folder, 1), about(folder, 2), images=loaded.images)
    assert one.choices[0].logprobs != other.choices[0].logprobs


def test_an_adapter_works_with_images_unless_it_has_changed_the_tower(folder, tmp_path):
    model = get_peft_model(reference_model(folder), LoraConfig(target_modules=["q_proj"], r=4))
    prompt, adapters = Prompt(folder, "See ", noise(), "Well?"), {}
    for part in ("text_model", "vision_model"):
        for name, weight in model.named_parameters():
            if part in name and "lora_B" in name:
                weight.data.normal_(std=0.3)
        model.save_pretrained(adapters.setdefault(part, tmp_path / part))
    with engine_for(folder, adapters=tuple(adapters.items())) as engine:
        served, refused, text = replies(
            engine,
            prompt.request(adapter="text_model"),
            prompt.request(adapter="vision_model"),
            greedy(b"Hi", adapter="vision_model"),
        )
    assert "changes the vision tower" in str(refused.error)
    assert len(text.choices[0].tokens) == 8
    theirs = PeftModel.from_pretrained(reference_model(folder), adapters["text_model"])
    choice = served.choices[0]
    expected = prompt.logprobs(theirs.get_base_model(), choice.tokens)[range(8), choice.tokens]
    assert [each.value for each in choice.logprobs] == pytest.approx(expected.tolist(), abs=3e-4)
