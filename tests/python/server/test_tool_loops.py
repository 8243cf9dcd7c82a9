"""Whole tool loops in each API, whole and streamed, on a scripted model."""

import json

import pytest
from serving import ANSWER, END, FUNCTION, IT_IS, SCHEMA

ASKED = {"role": "user", "content": "Weather?"}
ARGUMENTS = {"city": "Köln"}
TOOLS = [{"type": "function", "function": FUNCTION}]
both_ways = pytest.mark.parametrize("streams", [False, True])


@both_ways
def test_chat_completions(scripted, openai_for, streams):
    def ask(messages):
        completions = openai_for(scripted).chat.completions
        if not streams:
            return completions.create(model="any", messages=messages, tools=TOOLS).choices[0]
        with completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
            return stream.get_final_completion().choices[0]

    first = ask([ASKED])
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content) == (
        "tool_calls",
        "I should look.",
    )
    assert not first.message.content
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
    second = ask(
        [ASKED, first.message, {"role": "tool", "tool_call_id": call.id, "content": "sun"}]
    )
    assert (second.finish_reason, second.message.content) == ("stop", ANSWER)


@both_ways
def test_responses(scripted, openai_for, streams):
    def ask(items):
        responses = openai_for(scripted).responses
        settings = {
            "model": "any",
            "input": items,
            "tools": [{"type": "function", **FUNCTION}],
            "instructions": "Help.",
        }
        if not streams:
            return responses.create(**settings)
        with responses.stream(**settings) as stream:
            return stream.get_final_response()

    first = ask([ASKED])
    reasoning, call = first.output
    assert reasoning.content[0].text == "I should look."
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    second = ask([ASKED, *first.output, result])
    assert (second.status, second.output_text) == ("completed", ANSWER)


@both_ways
def test_messages(scripted, anthropic_for, streams):
    def ask(messages, **more):
        api = anthropic_for(scripted).messages
        tools = [{"name": "weather", "input_schema": SCHEMA}]
        settings = {"model": "any", "messages": messages, "tools": tools, "max_tokens": 99, **more}
        if not streams:
            return api.create(**settings)
        with api.stream(**settings) as stream:
            return stream.get_final_message()

    assert [block.type for block in ask([ASKED]).content] == ["tool_use"]
    first = ask([ASKED], thinking={"type": "adaptive"}, system=[{"type": "text", "text": "Help."}])
    thinking, call = first.content
    assert (first.stop_reason, thinking.thinking) == ("tool_use", "I should look.")
    assert (call.name, call.input) == ("weather", ARGUMENTS)
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "sun"}],
    }
    second = ask(
        [
            ASKED,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
        ]
    )
    assert (second.stop_reason, second.content[0].text) == ("end_turn", ANSWER)


def test_settings_reach_the_template(scripted):
    def message(messages=(ASKED,), **settings):
        return scripted.post("/v1/chat/completions", messages=messages, tools=TOOLS, **settings)[
            "choices"
        ][0]["message"]

    assert "reasoning_content" in message(reasoning_effort="high", tool_choice="required")
    for direct in (
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert message(**direct).keys() == {"role", "content", "tool_calls"}
    assert message(tool_choice="none")["content"] == ANSWER
    assert message([ASKED, {"role": "system", "content": "A reminder"}])["tool_calls"]
    # A stop string is about the text alone.
    assert message(stop=["look", "city"])["tool_calls"]


def test_completions_keep_the_end_token_among_their_logprobs(scripted):
    choice = scripted.post(
        "/v1/completions", prompt=[65, IT_IS + 1], echo=True, logprobs=1, max_tokens=1
    )["choices"][0]
    assert choice["logprobs"]["tokens"] == ["A", "<b>sunny</b>.", "<|im_end|>"]
    banned = scripted.post(
        "/v1/completions", prompt=[65], max_tokens=2, logit_bias={END: -100, 66: 50}
    )
    assert banned["choices"][0]["text"] == "BB"
    assert (
        scripted.post("/v1/completions", prompt=[65], ignore_eos=True)["usage"]["completion_tokens"]
        == 16
    )
