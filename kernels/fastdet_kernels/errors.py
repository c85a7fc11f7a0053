"""The one exception for bad input."""

from collections.abc import Callable
from typing import ClassVar


class FastdetError(Exception):
    """Bad input. The message says where it is, what was expected and what was found."""

    hide_secrets: ClassVar[Callable[[str], str]] = str
    """Every message passes this filter. `fastdet.addresses` sets it, since it knows addresses."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(FastdetError.hide_secrets(x) if isinstance(x, str) else x for x in args))
