"""Giving a class methods that are written in a higher package, which it cannot import."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_OF_EVERY_CLASS = {
    *vars(type("", (), {})),
    "__slots__",
    "__annotations__",
    "__annotate_func__",
    "__firstlineno__",
    "__static_attributes__",
}


def extend(target: type) -> Callable[[type[T]], type[T]]:
    """Copy the decorated class's members to `target`, whose base it is only for type checkers."""

    def copy_members(methods: type[T]) -> type[T]:
        for name in vars(methods).keys() - _OF_EVERY_CLASS:
            setattr(target, name, member := vars(methods)[name])
            if hasattr(member, "__code__"):
                member.__qualname__ = f"{target.__name__}.{name}"
        return methods

    return copy_members


class Extended:
    """Stands, at run time, for the base whose members `extend` is going to supply."""

    __slots__ = ()
