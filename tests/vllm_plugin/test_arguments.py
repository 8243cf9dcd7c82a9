"""What vLLM makes of a GGUF file's name, once it has found the plugin. No GPU is needed."""

import pytest
from availability import require

import packdot as pd

EngineArgs = require("vllm.engine.arg_utils").EngineArgs


def test_vllm_takes_the_settings_and_the_tokenizer_from_the_file(need, real_gguf):
    config = EngineArgs(model=real_gguf).create_model_config()
    assert (config.architecture, config.served_model_name) == ("PackdotForCausalLM", real_gguf)
    assert (config.max_model_len, config.get_head_size(), config.is_moe) == (8192, 64, False)
    assert config.registry.is_pp_supported_model(config.architectures, config)
    tokenizer = need("vllm.tokenizers").cached_tokenizer_from_config(config)
    chat = [{"role": "user", "content": "What is 1234 + 5?"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert tokenizer.encode(text) == pd.Tokenizer(real_gguf).encode_chat(chat)


def test_other_models_are_left_alone(tmp_path):
    folder = str(require("tiny_folder").write_folder(tmp_path, architectures=["LlamaForCausalLM"]))
    arguments = EngineArgs(model=folder, skip_tokenizer_init=True)
    assert arguments.create_model_config().architecture == "LlamaForCausalLM"
    assert (arguments.model, arguments.load_format) == (folder, "auto")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_lora": True}, "--enable-lora"),
        ({"quantization": "fp8"}, "--quantization"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"decode_context_parallel_size": 2}, "--decode-context-parallel-size"),
        ({"hf_overrides": {"rope_theta": 1e6}}, "--hf-overrides"),
        ({"runner": "pooling"}, "only generates"),
        ({"speculative_config": {"model": "draft"}}, "speculative"),
        ({"compilation_config": {"pass_config": {"enable_sp": True}}}, "sequence parallelism"),
        ({"additional_config": {"packdot_prompts": "int4"}}, "int8 or bf16, not 'int4'"),
    ],
)
def test_what_the_plugin_would_not_follow_is_refused(real_gguf, settings, cause):
    with pytest.raises(ValueError, match=cause):
        EngineArgs(model=real_gguf, **settings).create_model_config()


def test_a_missing_file_is_named():
    with pytest.raises(FileNotFoundError, match="there is no file absent.gguf"):
        EngineArgs(model="absent.gguf").create_model_config()
