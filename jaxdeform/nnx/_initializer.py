"""Keeps a layer's initialisers, most of which are closures, from stopping `pickle`."""

from typing import Any

from flax.typing import Initializer


class HeldInitializer:
    """An initialiser that a layer has used. A pickle leaves it out, as Flax's own layers do.

    It no longer bears on what the layer computes, so any two are equal: a layer has the same pytree
    structure before and after a pickle.
    """

    def __init__(self, init: Initializer | None = None) -> None:
        self._init = init

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._init is None:
            raise ValueError("A layer's initialisers are not pickled with it. Pass them again.")
        return self._init(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeldInitializer) or other is self._init

    def __hash__(self) -> int:
        return hash(HeldInitializer)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return HeldInitializer, ()

    def __deepcopy__(self, memo: Any) -> "HeldInitializer":
        return self

    def __repr__(self) -> str:
        return "<not pickled>" if self._init is None else repr(self._init)
