"""Trains a LoRA adapter on 4-bit weights, on the CPU: python fine_tune.py FOLDER

The model learns to turn an order into a line for a warehouse. The script makes up its examples, and
writes model.gguf and the adapter into FOLDER.
"""

import argparse
import itertools
import random
import time
from pathlib import Path

import peft
import torch

import packdot
from packdot.torch.transformers import load_model

COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "ten": 10, "twelve": 12}
COLOURS = ["red", "green", "blue", "white", "black", "yellow"]
THINGS = ["lamps", "chairs", "kettles", "ladders", "blankets", "buckets", "candles"]
CITIES = ["Oslo", "Lima", "Cairo", "Dublin", "Osaka", "Perth", "Quebec"]
WORDINGS = [
    "Please send {count} {colour} {things} to {city}.",
    "Our shop in {city} needs {count} {colour} {things}.",
    "Can I get {count} {things} in {colour}? I live in {city}.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a SmolLM2")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--tests", type=int, default=10, help="the orders that it is not trained on")
options = parser.parse_args()

base, adapter = options.folder / "model.gguf", options.folder / "adapter"
options.folder.mkdir(parents=True, exist_ok=True)
packdot.Checkpoint(options.model, type="q4_k_m").save(base)
tokenizer = packdot.Tokenizer(base)

random.seed(0)
torch.manual_seed(0)
orders = [
    (
        random.choice(WORDINGS).format(count=count, colour=colour, things=things, city=city),
        f"ORDER {COUNTS[count]} x {things} ({colour}) -> {city}",
    )
    for count, colour, things, city in itertools.product(COUNTS, COLOURS, THINGS, CITIES)
]
random.shuffle(orders)
tests, lessons = orders[: options.tests], orders[options.tests :]


def batch_of(pairs: list[tuple[str, str]]) -> dict[str, torch.Tensor]:
    """Only the answers count towards the loss. Padding follows them, so it needs no mask."""
    ids, labels = [], []
    for order, line in pairs:
        prompt = tokenizer.encode_chat([{"role": "user", "content": order}])
        answer = tokenizer.encode(line + "<|im_end|>", control=True)
        ids.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([-100] * len(prompt) + answer))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(ids, True), "labels": pad(labels, True, -100)}


def report(when: str) -> None:
    batch = batch_of(tests)
    with torch.no_grad():
        result, wanted = model.eval()(**batch), batch["labels"][:, 1:]
    right = ((result.logits[:, :-1].argmax(-1) == wanted) | (wanted < 0)).all(1).sum()
    print(f"{when}: loss {result.loss:.3f} on {len(tests)} unseen orders, {right} exactly right")


settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
model = peft.get_peft_model(load_model(base), settings)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)

report("before")
model.train()
start = time.monotonic()
for step in range(1, options.steps + 1):
    loss = model(**batch_of(random.sample(lessons, 4))).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 5 == 0:
        print(f"step {step}: loss {loss.item():.3f}, {time.monotonic() - start:.0f} s", flush=True)
report("after")

model.save_pretrained(adapter)
print(f'Try it: packdot run {base} --lora {adapter} --temp 0 -p "{tests[0][0]}"')
