"""A plugin with which vLLM runs GGUF files on packdot's kernels: `vllm serve model.gguf`.

vLLM finds `register` through its entry points. Importing this package imports neither vLLM nor
PyTorch.
"""

import warnings

__all__ = ["register"]


def register() -> None:
    """Makes vLLM take GGUF files, and leaves its other models alone. It may be called again."""
    try:
        from packdot.vllm._adapter import install

        install()
    except (ImportError, AttributeError) as error:
        # vLLM calls this whatever it is to run, so a release that differs must still start.
        warnings.warn(f"packdot's plugin does not fit this vLLM: {error}", stacklevel=2)
