"""The source that a module's keys are most like, for an error that says what to pass."""

import difflib

from jaxdeform.convert._sources import SOURCES
from jaxdeform.convert._sources.base import Source
from jaxdeform.convert._state_dict import StateDict
from jaxdeform.convert._weights import SIBLING, qualified


def advice(state_dict: StateDict, module: str, layer: type, tried: Source | None) -> str:
    """It is empty if the module has no keys, or if they have every part of the `tried` source."""
    names = _parts(state_dict, module)
    sources = {source: name for name in SOURCES for source in SOURCES[name]}

    def likeness(source: Source) -> tuple[float, bool, bool, bool]:
        # A name that is only similar is no reason to think of another kind of layer.
        is_own = issubclass(layer, source.layer)
        pairs = [(p, n) for p, n in _paired(source, names).items() if is_own or p == n]
        share = sum(_similarity(*pair) for pair in pairs) / (len(source.parts) + len(names))
        return share, source is tried, is_own, bool(source.remedy)

    source = max(sources, key=likeness)
    paired = _paired(source, names)
    rename = {name: part for part, name in paired.items() if name != part}
    lacking = [part for part in source.parts if part not in paired]
    if not names or (source is tried and not rename and not lacking):
        return ""
    parts, kind = ", ".join(source.parts), source.layer.__name__
    sentences = [f"The nearest source is {sources[source]!r}, a {kind} with the parts {parts}."]
    if tried not in (None, source):
        sentences.append(f"Pass source={sources[source]!r}.")
    if not issubclass(layer, source.layer):
        sentences.append(f"The layer has to be a {kind} then.")
    if rename:
        sentences.append(f"If the original is such a layer, try {rename=}.")
    if lacking:
        sentences.append(f"The keys have no {' or '.join(lacking)}. {source.remedy}".rstrip())
    return " ".join(sentences).replace(SIBLING, module.rpartition(".")[2])


def _parts(state_dict: StateDict, module: str) -> list[str]:
    """The names of a module's children, and of its own weight."""
    start = qualified(module, "")
    keys = [key.removeprefix(start) for key in state_dict.names if key.startswith(start)]
    names = {key.partition(".")[0] for key in keys if "." in key or key == "weight"}
    sibling = f"{SIBLING}_offset"
    return sorted(names | {sibling} if state_dict.has(qualified(module, f"{sibling}.")) else names)


def _paired(source: Source, names: list[str]) -> dict[str, str]:
    """For each part of the source that has one, the name that is most like it."""
    pairs = sorted(((_similarity(p, n), p, n) for p in source.parts for n in names), reverse=True)
    paired: dict[str, str] = {}
    for similarity, part, name in pairs:
        if similarity and part not in paired and name not in paired.values():
            paired[part] = name
    return paired


def _similarity(part: str, name: str) -> float:
    """From 0 to 1. No rename of a child gives a module its own weight, or a sibling."""
    if "weight" in (part, name) or SIBLING in part + name:
        return float(part == name)
    ratio = difflib.SequenceMatcher(None, part, name).ratio()
    return ratio if ratio >= 0.65 else 0
