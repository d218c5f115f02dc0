"""The usual causes of keys that do not fit, each with what to pass."""

import bisect
import re
from collections.abc import Iterator

from jaxdeform.convert._mismatches import Mismatches, few
from jaxdeform.convert._plan import Plan
from jaxdeform.convert._sources.nearest import advice
from jaxdeform.convert._state_dict import WHY_WRAPPED, WRAPPERS, StateDict, some
from jaxdeform.convert._weights import qualified

_FUSED = re.compile(r"(.*\.|)(?:(\w*qkv\w*)\.weight|in_proj_weight)")


def hints(mismatches: Mismatches, state_dict: StateDict, plan: Plan) -> Iterator[str]:
    missing, unused = mismatches.missing, [k for k in mismatches.unused if isinstance(k, str)]
    wrappers = re.compile(rf"(?<![^.]){WRAPPERS}")
    within = [*_fused_projections(missing, unused), *_unknown_sources(missing, state_dict, plan)]
    if {wrappers.sub("", key) for key in unused} & {*missing}:
        yield f"{WHY_WRAPPED} Try rename={{'module': '', '_orig_mod': ''}}."
    elif not within:
        yield from _wrong_prefix(missing, unused, state_dict)
    if missing and (nests := sorted({"state_dict", "model", "params", "params_ema"} & {*unused})):
        yield f"If the weights are under {nests[0]!r}, pass that entry."
    biased = (key.removesuffix("bias") for key in missing if key.endswith("bias"))
    if any(f"{module}weight" in state_dict for module in biased):
        yield "Where the original has no bias, build the layer with use_bias=False."
    yield from within


def _wrong_prefix(missing: list[str], unused: list[str], state_dict: StateDict) -> Iterator[str]:
    """The best change to the start of the keys, if it would make at least half of them fit."""
    starts: dict[str, list[str]] = {}
    for key in missing:
        for start, end in _cuts(key):
            starts.setdefault(end, []).append(start)
    # Each of a few keys proposes the changes that keep the most of its end.
    changes: dict[tuple[str, str], None] = {}
    for key in unused[:: len(unused) // 16 + 1]:
        old, end = next(((old, end) for old, end in _cuts(key) if end in starts), ("", ""))
        changes |= dict.fromkeys((old, new) for new in starts.get(end, [])[:4])
    wanted, spare = set(missing), set(unused)

    def gain(old: str, new: str) -> int:
        """The keys that it fits, less those that fit now."""
        under = [key for key in state_dict.names if key.startswith(old)]
        return sum((new + key.removeprefix(old) in wanted) - (key not in spare) for key in under)

    gains = {change: gain(*change) for change in changes}
    count = max(gains.values(), default=0)
    best = [change for change in gains if gains[change] == count]
    if len(best) == 1 and count > 1 and 2 * count >= min(len(missing), len(unused)):
        ((old, new),) = best
        rename = {f"^{old.removesuffix('.')}": new.removesuffix(".")}
        is_renamed = any(state_dict.originals[key] != key for key in unused)
        remedy = f"After your rename, they still need {rename}" if is_renamed else f"Try {rename=}"
        yield f"{count} keys would fit under another prefix. {remedy}."


def _cuts(key: str) -> list[tuple[str, str]]:
    """Each way to cut a key before one of its names, the shortest start first."""
    return [(key[: name.start()], key[name.start() :]) for name in re.finditer(r"[^.]+", key)]


def _fused_projections(missing: list[str], unused: list[str]) -> Iterator[str]:
    """A key that holds three projections, beside three layers that lack their weights."""
    for match in filter(None, map(_FUSED.fullmatch, unused)):
        stems = [key.removeprefix(match[1]) for key in _under(match[1], missing)]
        layers = [stem.removesuffix(".weight") for stem in stems if stem.endswith(".weight")]
        found = [n for role in "qkv" for n in layers if re.fullmatch(rf"(to_)?{role}\w*", n)]
        if len(found) == 3:
            packed = {f"in_proj_{p}": tuple(f"{n}.{p}" for n in found) for p in ("weight", "bias")}
            rename = {match[2]: tuple(found)} if match[2] else packed
            yield (
                f"If {match[0]!r} holds all rows of the queries, then of the keys, then of the "
                f"values, split it with {rename=}."
            )
            return


def _unknown_sources(missing: list[str], state_dict: StateDict, plan: Plan) -> list[str]:
    """The deformable layers that have keys, but not those of any source."""
    layers: dict[tuple[type, str], list[str]] = {}
    for name, (layer, tried) in plan.layers.items():
        lacks = any(key.endswith("weight") for key in _under(qualified(name, ""), missing))
        if lacks and (text := advice(state_dict, name, type(layer), tried)):
            layers.setdefault((type(layer), text), []).append(name or "the model")
    return few(
        [
            f"The keys of {some(names, 3)} do not fit a {layer.__name__}. {text}"
            for (layer, text), names in layers.items()
        ]
    )


def _under(start: str, keys: list[str]) -> list[str]:
    """Those of some sorted keys that have this start."""

    def head(key: str) -> str:
        return key[: len(start)]

    return keys[bisect.bisect_left(keys, start, key=head) : bisect.bisect(keys, start, key=head)]
