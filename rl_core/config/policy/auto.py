"""Keys that take `auto` or a value."""

from typing import Any

from pydantic import (
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)


def or_auto(expected: str) -> WrapValidator:
    """Refuses a value in one sentence, where pydantic would have one for each member of the union."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"it should be `auto` or {expected}, not {value!r}.") from None

    return WrapValidator(check)
