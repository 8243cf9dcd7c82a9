import importlib
import os

import pytest


def unavailable(reason):
    if os.environ.get("PACKDOT_REQUIRE_ALL") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        return unavailable(f"{module} cannot be imported: {error}")
