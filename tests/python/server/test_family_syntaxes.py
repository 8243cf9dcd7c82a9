"""Each family's reasoning and calls, through the command and every API of the server."""

import json

import pytest
from family_chats import FAMILIES, REASONING, TEXT, write_family_folder
from serving import FUNCTION, SCHEMA, Server

ASKED = {"role": "user", "content": "Weather?"}
ARGUMENTS = {"city": "Köln"}
TOOLS = [{"type": "function", "function": FUNCTION}]
pytestmark = pytest.mark.parametrize("name", FAMILIES)


def serve(packdot, folder):
    return Server(packdot, folder, "-t", 1, "--device", "cpu")


def chat(server, messages=(ASKED,), **settings):
    settings = {"reasoning_effort": "high", "max_tokens": 99, "temperature": 0, **settings}
    return server.post("/v1/chat/completions", messages=messages, **settings)["choices"][0]


def test_calls(packdot, tmp_path, openai_for, anthropic_for, name):
    with serve(packdot, write_family_folder(tmp_path / "model", name, "call")) as server:
        for settings in ({}, {"tool_choice": "required"}, {"parallel_tool_calls": False}):
            choice = chat(server, tools=TOOLS, **settings)
            message = choice["message"]
            (call,) = message["tool_calls"]
            assert (choice["finish_reason"], message["reasoning_content"]) == (
                "tool_calls",
                REASONING,
            )
            assert not message["content"]
            assert call["function"]["name"] == "weather"
            assert json.loads(call["function"]["arguments"]) == ARGUMENTS

        result = {"role": "tool", "tool_call_id": call["id"], "content": "drizzle"}
        tokens = server.post("/tokenize", messages=[ASKED, message, result], tools=TOOLS)["tokens"]
        prompt = bytes(token for token in tokens if token < 256).decode()
        assert prompt.index(REASONING) < prompt.index("Köln") < prompt.index("drizzle")

        common = {"model": "any", "tools": [{"type": "function", **FUNCTION}], "input": [ASKED]}
        with openai_for(server).responses.stream(reasoning={"effort": "low"}, **common) as stream:
            reasoning, call = stream.get_final_response().output
        assert (reasoning.content[0].text, json.loads(call.arguments)) == (REASONING, ARGUMENTS)

        tools = [{"name": "weather", "input_schema": SCHEMA}]
        common = {"model": "any", "tools": tools, "messages": [ASKED], "max_tokens": 99}
        with anthropic_for(server).messages.stream(
            thinking={"type": "adaptive"}, **common
        ) as stream:
            thinking, call = stream.get_final_message().content
        assert (thinking.thinking, call.input) == (REASONING, ARGUMENTS)


def test_text(packdot, tmp_path, name):
    folder = write_family_folder(tmp_path / "model", name, "text")
    packdot("quantize", folder, tmp_path / "model.gguf", "--type", "f32")
    with serve(packdot, tmp_path / "model.gguf") as server:
        choice = chat(server)
        assert choice["finish_reason"] == "stop"
        assert choice["message"] == {
            "role": "assistant",
            "content": TEXT,
            "reasoning_content": REASONING,
        }
        assert chat(server, reasoning_effort="none")["message"] == {
            "role": "assistant",
            "content": TEXT,
        }
        forced = chat(server, response_format={"type": "regex", "pattern": "Rain"})["message"]
        assert (forced["reasoning_content"], forced["content"]) == (REASONING, "Rain")


def test_the_command(packdot, tmp_path, name):
    folder = write_family_folder(tmp_path / "model", name, "text")
    shown = f"{REASONING}</think>" if name == "glm" else f"<think>\n{REASONING}\n</think>\n\n"
    options = ["-t", 1, "-n", 99, "--device", "cpu"]
    talk = packdot("chat", folder, *options, "--reasoning-effort", "low", input="a\nb\n")
    assert talk.stdout == f"{shown}{TEXT}\n" * 2
    direct = packdot("run", folder, *options, "-p", "a", "--no-think")
    assert direct.stdout == f"{TEXT}\n"
    assert "does nothing" not in talk.stderr + direct.stderr
    assert packdot("run", folder, *options, "-p", "a", "--regex", "Rain").stdout == "Rain\n"
