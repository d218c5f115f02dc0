"""What mkdocstrings cannot tell from the source alone."""

from typing import Any

import griffe


class Reference(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        """Only a section with the plural title is set as code."""
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_class_instance(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """linen makes each module a dataclass, whose fields then give its signature."""
        if cls.path.startswith("jaxdeform.linen."):
            dataclass = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(dataclass, lineno=None, endlineno=None))
