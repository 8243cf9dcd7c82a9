import pytest
from serving import Server, write_scripted_folder
from tiny_chat import write_chat_folder


@pytest.fixture(scope="package", autouse=True)
def direct():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("PACKDOT_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return write_scripted_folder(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def letters_folder(tmp_path_factory):
    """A model that writes letters for ever."""
    folder = tmp_path_factory.mktemp("letters")
    return write_chat_folder(folder, script=(), max_position_embeddings=2**18)


@pytest.fixture(scope="module")
def scripted(packdot, scripted_folder):
    with Server(packdot, scripted_folder, "-t", 1, "--device", "cpu") as server:
        yield server


@pytest.fixture(scope="module")
def real(packdot, real_model):
    with Server(packdot, real_model, "--type", "f32", "--name", "org/small") as server:
        yield server


@pytest.fixture
def openai_for(need):
    return lambda server: need("openai").OpenAI(
        base_url=f"{server.url}/v1", api_key="-", max_retries=0
    )


@pytest.fixture
def anthropic_for(need):
    return lambda server: need("anthropic").Anthropic(
        base_url=server.url, api_key="-", max_retries=0
    )
