"""The built site's API reference shows what Python itself finds. `make docs` builds it first."""

import ast
import html
import inspect
import re

import pytest

from tests.tooling.test_docs import PUBLIC, ROOT

CALLS = {
    f"{name}.__call__": public.__call__
    for name, public in PUBLIC.items()
    if inspect.isclass(public) and "__call__" in vars(public) and public.__call__.__doc__
}


@pytest.fixture(scope="module")
def entries():
    """The HTML under each heading, by its anchor."""
    page = (ROOT / "build" / "site" / "docs" / "api.html").read_text()
    return dict(re.findall(r'(?s)<h\d id="([^"]+)".*?</h\d>(.*?)(?=<h\d|</article>)', page))


def text(markup):
    return html.unescape(re.sub(r"<[^>]+>", "", markup))


def parameters(function):
    """Without `self` or linen's own two fields. A callable default reads as an ellipsis."""
    if inspect.isclass(function):  # NNX's metaclass hides the constructor's signature
        function = function.__init__
    return [
        (p.name, p.kind, ... if callable(p.default) and p.default is not p.empty else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "parent", "name")
    ]


def as_function(signature):
    """A function with this signature, but an ellipsis for each default that is a name."""
    tree = ast.parse(f"def {signature.strip()}: pass")
    arguments = tree.body[0].args
    for defaults in (arguments.defaults, arguments.kw_defaults):
        named = (ast.Name, ast.Attribute)
        defaults[:] = [ast.Constant(...) if isinstance(d, named) else d for d in defaults]
    namespace = {}
    exec(ast.unparse(tree), namespace)
    return namespace[tree.body[0].name]


def test_only_public_names_are_shown(entries):
    members = {"jaxdeform.points.SamplingPoints.outside", *CALLS}
    assert {name for name in entries if name.startswith("jaxdeform.")} == {*PUBLIC, *members}


@pytest.mark.parametrize("name", PUBLIC | CALLS)
def test_signature(entries, name):
    shown = text(re.search(r'(?s)<div class="doc-signature.*?</div>', entries[name])[0])
    assert parameters(as_function(shown)) == parameters((PUBLIC | CALLS)[name])


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(entries, name):
    """All of its words are there, and its code is set as code."""
    docstring = re.sub(r"(?m)^(Args|Example):$", "", inspect.getdoc(PUBLIC[name]))
    shown = iter(re.findall(r"\w+", text(entries[name])))
    assert [word for word in re.findall(r"\w+", docstring) if word not in shown] == []
    prose = text(re.sub(r"(?s)<pre>.*?</pre>", "", entries[name]))
    assert "`" not in prose and "<blockquote>" not in entries[name]
