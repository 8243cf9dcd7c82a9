import pytest
from serving import Server


def test_drafts_show_in_the_metrics_and_not_in_the_answer(packdot, letters_folder):
    choices = []
    for draft in ("none", letters_folder):
        options = ("--device", "reference", "-c", 256, "--draft", draft, "--draft-tokens")
        with Server(packdot, letters_folder, *options, 0 if draft == "none" else 3) as server:
            body = {"prompt": "a", "max_tokens": 41, "temperature": 0, "logprobs": 1}
            choices += server.post("/v1/completions", **body)["choices"]
            server.wait_for("output_tokens_total", 41)
            for name in ("draft_tokens_total", "draft_accepted_tokens_total"):
                assert server.metric(name) == (0 if draft == "none" else 30)
    assert choices[0]["text"] == choices[1]["text"]
    plain, drafted = (choice["logprobs"]["token_logprobs"] for choice in choices)
    assert drafted == pytest.approx(plain, abs=1e-4)
