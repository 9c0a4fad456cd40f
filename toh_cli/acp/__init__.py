"""The Agent Client Protocol, which editors speak."""

from importlib import import_module

import pydantic


def _import_protocol_library() -> None:
    """Import it in a third of the time.

    Pydantic would parse the source of each of its 350 models for docstrings, and build a validator for each,
    though toh uses few. The library has no setting for that, so Pydantic's are changed while it loads.
    """
    config_type, root_config = pydantic.ConfigDict, pydantic.RootModel.model_config
    lazy = pydantic.ConfigDict(defer_build=True, use_attribute_docstrings=False)
    vars(pydantic)["ConfigDict"] = lambda **own: own | lazy
    pydantic.RootModel.model_config = lazy
    try:
        import_module("acp")
    finally:
        vars(pydantic)["ConfigDict"], pydantic.RootModel.model_config = config_type, root_config


_import_protocol_library()
