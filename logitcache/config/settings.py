"""The base of every group of settings."""

from typing import Any

from pydantic import ConfigDict, ValidationError

from logitcache.config.fields import MAY_CHANGE, Stored
from logitcache.errors import ConfigError, suggestion, without_secrets


class Settings(Stored):
    """Frozen, validated when built, and failing with a ConfigError."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise ConfigError("\n".join(self._explain(problem) for problem in error.errors())) from None

    @classmethod
    def changeable_keys(cls) -> set[str]:
        """The keys that may get another value when a run is resumed."""
        return {key for key, field in cls.model_fields.items() if MAY_CHANGE in field.metadata}

    @classmethod
    def _explain(cls, problem: Any) -> str:
        key = str(problem["loc"][0]) if problem["loc"] else ""
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            return f"Unknown key '{key}'.{suggestion(key, cls.model_fields)}"
        if problem["type"] == "missing" and len(problem["loc"]) == 1:
            return f"'{key}' is required: pass --{key.replace('_', '-')}."
        return (
            f"Bad value for '{key}': {without_secrets(str(problem['input']))[:80]}. {reason}." if key else f"{reason}."
        )
