"""Holds a conversation, a line of input at a time: python chat.py [MODEL]"""

import sys

import packdot

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = packdot.LanguageModel(source, kv="compact")
messages: list[dict[str, str]] = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    stream = model.stream(messages, max_tokens=100, temperature=0)
    for text in stream:
        print(text, end="", flush=True)
    print()
    messages.append({"role": "assistant", "content": stream.finish().text})
