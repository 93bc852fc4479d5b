"""What every section of the recipe has in common."""

import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    field_validator,
    model_validator,
)

from hybridrl.core import plugins
from hybridrl.core.errors import InputError

Named = Annotated[
    str | Callable[..., Any],
    PlainSerializer(lambda x: x if isinstance(x, str) else plugins.name_of(x), when_used="json"),
]
"""A built-in's name, `file.py:name` or `module:name`. From Python, the object itself too."""

Auto = Literal["auto"]
TopP = Annotated[float, Field(gt=0, le=1)]
Size = Annotated[ByteSize, Field(gt=0)]
Location = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda x: str(x) if isinstance(x, Path | int) else x)
]

OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Section(BaseModel):
    """Immutable settings that refuse unknown keys. A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    def __setattr__(self, name: str, value: Any) -> None:
        raise InputError(
            f"A recipe cannot be changed, so {name} cannot be set. Make another, as in "
            "hybridrl.Recipe.load(recipe, {'train.lr': 1e-5})."
        )

    @model_validator(mode="before")
    @classmethod
    def _empty_is_the_default(cls, values: Any) -> Any:
        """YAML reads a section whose keys are all commented out as null."""
        if not isinstance(values, dict):
            return {} if values is None else values
        mappings = {k for k, field in cls.model_fields.items() if field.default_factory is dict}
        return {k: v for k, v in values.items() if v is not None or k not in mappings}

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads `no` and `on` as booleans, which pydantic would take for 0 and 1."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and not {bool, Any} & {kind, *typing.get_args(kind)}:
            raise ValueError(f"this is not a switch, so it cannot be {str(value).lower()}")
        return value
