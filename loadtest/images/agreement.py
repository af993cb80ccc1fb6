"""A server's greedy replies about the receipts in a folder, against transformers in float32.

    python -m loadtest.images.agreement receipts/ URL MODEL

Each receipt is compared up to the first token that differs, if there is one.
"""

import argparse
from pathlib import Path
from typing import Any

import httpx
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from loadtest.images.receipts import FIRST, image_part


def _ask(url: str, path: Path, tokens: int) -> Any:
    content = [image_part(path.read_bytes()), {"type": "text", "text": FIRST.text}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens}
    body |= {"temperature": 0, "logprobs": True}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None).raise_for_status()
    return reply.json()["choices"][0]["logprobs"]["content"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m loadtest.images.agreement",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=4, help="images, in order of name (4)")
    parser.add_argument("--tokens", type=int, default=64, help="the longest reply (64)")
    args = parser.parse_args(argv)
    processor: Any = AutoProcessor.from_pretrained(args.model)
    model: Any = AutoModelForImageTextToText.from_pretrained(args.model, dtype="float32")
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": FIRST.text}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)

    print("| Image | Tokens | The same up to | Median gap in logprob | Largest |")
    print("| --- | --- | --- | --- | --- |")
    for path in sorted(args.folder.glob("*.jpg"))[: args.count]:
        ours = _ask(args.url, path, args.tokens)
        inputs = processor(text=prompt, images=[Image.open(path)], return_tensors="pt")
        logits = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=len(ours),
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        best, gaps = torch.cat(logits).log_softmax(1).max(1), []
        for entry, token, value in zip(ours, best.indices, best.values, strict=False):
            if entry["token"] != processor.decode(token):
                break
            gaps.append(abs(entry["logprob"] - float(value)))
        median, largest = torch.tensor(gaps or [torch.nan]).quantile(torch.tensor([0.5, 1.0]))
        print(f"| {path.name} | {len(ours)} | {len(gaps)} | {median:.4f} | {largest:.4f} |")


if __name__ == "__main__":
    main()
