import pytest
from tiny_chat import write_chat_folder

import packdot as pd

SETTINGS = {"max_tokens": 60, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that writes letters for ever."""
    return write_chat_folder(tmp_path_factory.mktemp("letters"), script=())


def test_a_model_drafts_from_a_path_or_a_checkpoint(folder):
    expected = pd.LanguageModel(folder, device="reference", draft="none").generate("a", **SETTINGS)
    assert expected.drafted_tokens == 0
    for draft in (folder, pd.Checkpoint(folder)):
        model = pd.LanguageModel(folder, device="reference", draft=draft, draft_tokens=4)
        stream = model.stream("a", **SETTINGS)
        assert "".join(stream) == expected.text
        answer = stream.finish()
        assert answer.accepted_tokens == answer.drafted_tokens == 47


def test_an_engine_counts_its_drafts(folder):
    with pd.Engine(folder, device="cpu") as engine:
        response = engine.submit("a", allowed_tokens=[ord("x")], **SETTINGS).result()
        engine.submit("a", max_tokens=1).result()  # the status then covers the first
        assert response.text == "x" * 60
        assert response.accepted_tokens == engine.status.accepted_tokens > 40


def test_bad_drafts_are_refused(folder):
    with pytest.raises(TypeError, match="draft must be"):
        pd.Engine(folder, draft=None)
    with pytest.raises(pd.Error, match="0 to 15 drafts"):
        pd.LanguageModel(folder, draft_tokens=-1)
