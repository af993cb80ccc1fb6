import asyncio
import json
from io import BytesIO
from random import Random

import httpx
import pytest
from PIL import Image

from loadtest.images import files, speed
from loadtest.soak.run import Soak, mix_for
from tests.servers import serve, tiny_server
from tests.vision_models import tiny_vision_model


@pytest.fixture(scope="module")
def url():
    with serve(tiny_vision_model("idefics3"), "--cpu-threads", 1) as server:
        yield server.url


@pytest.mark.parametrize(
    "data",
    [files.bomb(64), files.many_chunks(100), files.many_scans((64, 64), 100)],
    ids=["bomb", "chunks", "scans"],
)
def test_a_costly_file_is_still_a_valid_image(data):
    image = Image.open(BytesIO(data)).convert("L")
    assert (image.size, image.getextrema()) == ((64, 64), (0, 0))


def test_each_server_is_compared_with_the_fastest_of_the_others():
    seconds = {"a": 1, "b": 8, "c": 4}
    results = {name: speed.Result(own, 1, [600, 700], [9, 8]) for name, own in seconds.items()}
    assert speed.table(results).splitlines()[2:] == [
        "| a | 1 of 2 | 1.0 | 1,300 | 17 | 2.0000 | 4.00 |",
        "| b | 1 of 2 | 8.0 | 1,300 | 17 | 0.2500 | 0.12 |",
        "| c | 1 of 2 | 4.0 | 1,300 | 17 | 0.5000 | 0.25 |",
    ]


@pytest.mark.slow
def test_the_race_adds_each_server_to_its_results(url, tmp_path, capsys):
    for at in range(3):
        (tmp_path / f"{at}.jpg").write_bytes(files.picture(Random(at), (60, 40)))
    for name in "ab":
        flags = ["--count=2", f"--results={tmp_path / 'results.json'}"]
        speed.main([str(tmp_path), f"{name}={url}", *flags])
    a, b = (speed.Result(*x) for x in json.loads((tmp_path / "results.json").read_text()).values())
    assert (a.valid, a.prompt_tokens) == (b.valid, b.prompt_tokens)
    assert min(a.prompt_tokens) > 5 * 16  # Five tiles.
    assert capsys.readouterr().out.count("and a second") == 2


@pytest.mark.slow
def test_the_soak_sends_images_only_to_a_model_that_reads_them(url):
    async def outcomes(url):
        async with httpx.AsyncClient(base_url=url, timeout=60) as client:
            run, random = Soak(client, 0, await mix_for(client)), Random(0)
            asks = {ask.kind: ask for ask in (run.mix.draw(random) for _ in range(100))}
            return {kind: await run.outcome(ask) for kind, ask in asks.items() if "image" in kind}

    assert asyncio.run(outcomes(tiny_server().url)) == {}
    assert asyncio.run(outcomes(url)) == {
        "new images": "ok",
        "repeated image": "ok",
        "image decision": "ok",
        "broken image": "refused as expected",
    }
