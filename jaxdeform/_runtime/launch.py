"""Chooses between an op's kernels and XLA, and carries the kernels through JAX's transformations.

A pass of an op is one `launch` primitive, which stays opaque until it is lowered. Only then is
the platform known, so a CPU never traces a kernel. Until then its leading axes stay apart, which
keeps their sharding in its types: `vmap` adds an axis and reshapes nothing.
"""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import config
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AbstractMesh, PartitionSpec

from jaxdeform._kernels import lanes
from jaxdeform._runtime import sharding as _partition
from jaxdeform._runtime.chunks import apart, in_pieces
from jaxdeform._runtime.op import Implementation, Op

# Kernels count in int32, and their scratch arrays may be a few times as long as their operands.
_MOST_ELEMENTS = 2**29


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def call(
    op: Op, implementation: Implementation, batch_axes: int, *operands: Array | None
) -> list[Array]:
    """Applies an op. Optional operands come last, and may be None."""
    arrays = [operand for operand in operands if operand is not None]
    if implementation == "xla":
        return op.batched_xla(batch_axes, *arrays)
    launch = Launch(op, required=implementation == "pallas", batch_axes=batch_axes)
    return _differentiable(launch, *_vary_together(arrays))


def obstacle(platform: str, dtypes: Sequence[jnp.dtype]) -> str | None:
    """Why the kernels cannot run, if they cannot."""
    if platform != "cuda":
        return f"they need an NVIDIA GPU, and this program is for {platform}"
    if lanes.capability() < lanes.OLDEST_GPU:
        needed, found = ("{}.{}".format(*c) for c in (lanes.OLDEST_GPU, lanes.capability()))
        return f"on JAX {jax.__version__} they need compute capability {needed}, not {found}"
    for dtype in dtypes:
        if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"they take float32, bfloat16 and float16, not {dtype}"
    return None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Launch:
    """A forward or backward pass of an op. The backward pass takes operands, then cotangents.

    Every array starts with `mapped_axes`, along which the calls are independent. All but the
    weights and their gradients go on with `batch_axes`.
    """

    op: Op
    required: bool  # whether to raise where the kernels cannot run
    batch_axes: int
    mapped_axes: int = 0
    wanted: tuple[bool, ...] | None = None  # in a backward pass, whose gradients to return

    def __call__(self, *arrays: Array) -> list[Array]:
        return _launch_p.bind(*arrays, launch=self)

    @property
    def chosen(self) -> list[int]:
        """The positions of the operands whose gradients are returned."""
        return [i for i, wanted in enumerate(self.wanted or ()) if wanted]

    def is_weight(self, position: int) -> bool:
        """Whether an input is a weight, and not an example or a cotangent."""
        return position in self.op.weights and not (self.wanted and position >= len(self.wanted))

    def xla(self, *arrays: Array) -> list[Array]:
        function = self._xla_backward if self.wanted else self._xla_forward
        for _ in range(self.mapped_axes):
            function = jax.vmap(function)
        return function(*arrays)

    def kernels(self, *arrays: Array) -> list[Array]:
        def run(arrays: Sequence[Array]) -> list[Array]:
            return apart(self._kernels(*apart(arrays)))

        if not self.mapped_axes:
            return run(arrays)
        mapped = arrays[0].shape[: self.mapped_axes]
        results = lax.map(run, [lax.collapse(array, 0, self.mapped_axes) for array in arrays])
        return [result.reshape(*mapped, *result.shape[1:]) for result in results]

    def shardable(self, inputs: int, outputs: int) -> _partition.Shardable:
        def leading(is_weight: bool) -> int:
            return self.mapped_axes + (0 if is_weight else self.batch_axes)

        returned = map(self.is_weight, self.chosen) if self.wanted else [False] * outputs
        given = map(self.is_weight, range(inputs))
        return _partition.Shardable(self, list(map(leading, given)), list(map(leading, returned)))

    def _xla_forward(self, *operands: Array) -> list[Array]:
        return self.op.batched_xla(self.batch_axes, *operands)

    def _xla_backward(self, *arrays: Array) -> list[Array]:
        count = len(self.wanted or ())
        forward, chosen = _restrict(self._xla_forward, arrays[:count], self.chosen)
        return list(jax.vjp(forward, *chosen)[1](list(arrays[count:])))

    def _kernels(self, *arrays: Array) -> list[Array]:
        weights, batch = self.op.weights, arrays[0].shape[: self.batch_axes]
        examples = {
            i: array.reshape(math.prod(batch), *array.shape[len(batch) :])
            for i, array in enumerate(arrays)
            if not self.is_weight(i)
        }

        def run(_: Any, piece: dict[int, Array]) -> tuple[dict[int, Any], dict[int, Any]]:
            inputs = [piece.get(i, array) for i, array in enumerate(arrays)]
            if not self.wanted:
                return dict(enumerate(self.op.forward(*inputs))), {}
            count = len(self.wanted)
            gradients = self.op.backward(self.wanted, inputs[:count], inputs[count:])
            return (
                {i: gradients[i] for i in self.chosen if i not in weights},
                {i: gradients[i] for i in self.chosen if i in weights},
            )

        plain = dataclasses.replace(self, mapped_axes=0)
        types = _abstract_eval(*map(jax.typeof, arrays), launch=plain)
        outputs = [] if self.wanted else types
        largest = max(a.size for a in (*examples.values(), *outputs)) // math.prod(batch)
        joined, summed = in_pieces(run, examples, 0, max(_MOST_ELEMENTS // largest, 1))
        results = [result for _, result in sorted((joined | summed).items())]
        return [r.reshape(t.shape).astype(t.dtype) for r, t in zip(results, types, strict=True)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(launch: Launch, *operands: Array) -> list[Array]:
    return launch(*operands)


def _forward(launch: Launch, *primals: Any) -> tuple[list[Array], Any]:
    operands = [primal.value for primal in primals]
    backward = dataclasses.replace(launch, wanted=tuple(primal.perturbed for primal in primals))
    return launch(*operands), (backward, operands)


def _backward(_: Launch, residuals: Any, cotangents: Sequence[Any]) -> tuple[Array | None, ...]:
    launch, operands = residuals
    cotangents = [
        ad.zeros_like_aval(c.aval) if isinstance(c, SymbolicZero) else c for c in cotangents
    ]
    gradients = iter(launch(*operands, *cotangents))
    return tuple(next(gradients) if wanted else None for wanted in launch.wanted)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _vary_together(arrays: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, makes weights vary as the batch does, so JAX sums their gradients."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    return [lax.pcast(a, m, to="varying") if m else a for a, m in zip(arrays, missing, strict=True)]


def _restrict(
    function: Callable[..., Any], arguments: Sequence[Array], positions: Sequence[int]
) -> tuple[Callable[..., Any], list[Array]]:
    """`function` of only the arguments at these positions, and those arguments."""

    def restricted(*chosen: Array) -> Any:
        changed = dict(zip(positions, chosen, strict=True))
        return function(*(changed.get(i, argument) for i, argument in enumerate(arguments)))

    return restricted, [arguments[i] for i in positions]


@contextlib.contextmanager
def _without_mesh() -> Iterator[None]:
    """For tracing on plain arrays, whatever mesh or `shard_map` the caller is in."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), config._check_vma(False):
        yield


def _abstract_eval(*avals: Any, launch: Launch) -> list[Any]:
    if launch.wanted:
        return [avals[i].update(weak_type=False) for i in launch.chosen]
    with _without_mesh():
        outputs = jax.eval_shape(launch.xla, *(ShapedArray(a.shape, a.dtype) for a in avals))
    first, leading = avals[0], launch.mapped_axes + launch.batch_axes
    sharding = first.sharding.update(spec=PartitionSpec(*first.sharding.spec[:leading]))
    return [
        first.update(shape=out.shape, dtype=out.dtype, weak_type=False, sharding=sharding)
        for out in outputs
    ]


def _jvp(primals: Any, tangents: Any, *, launch: Launch) -> tuple[Any, Any]:
    """Only derivatives of gradients get here, and they come from the XLA definition."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    function, chosen = _restrict(launch.xla, primals, moving)
    return launch(*primals), jax.jvp(function, chosen, [tangents[i] for i in moving])[1]


def _vmap(axis: Any, arrays: Any, dims: Any, *, launch: Launch) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        results = launch(*arrays)
        return results, [None] * len(results)
    weights = list(filter(launch.is_weight, range(len(arrays))))
    # A weight's gradient sums over the batch, which the new axis therefore must not join.
    joins_batch = not launch.mapped_axes and all(
        dims[i] is None and i not in launch.chosen for i in weights
    )
    if joins_batch:
        launch = dataclasses.replace(launch, batch_axes=launch.batch_axes + 1)
    else:
        launch = dataclasses.replace(launch, mapped_axes=launch.mapped_axes + 1)
    arrays = [
        array
        if joins_batch and i in weights
        else batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
        for i, (array, dim) in enumerate(zip(arrays, dims, strict=True))
    ]
    results = launch(*arrays)
    return results, [0] * len(results)


def _lower(ctx: Any, *values: Any, launch: Launch, platform: str | None) -> Any:
    platform = platform or next(p for p in ctx.module_context.platforms if p != "cuda")
    reason = obstacle(platform, [aval.dtype for aval in ctx.avals_in])
    if reason and launch.required:
        raise ValueError(
            f'{launch.op.name} got implementation="pallas", but the kernels cannot run: {reason}.'
        )
    if reason and platform in ("cuda", "rocm"):
        _warn_once(f"jaxdeform is using XLA, since its kernels cannot run: {reason}.")

    def plain(avals: Sequence[Any]) -> list[ShapedArray]:
        return [ShapedArray(aval.shape, aval.dtype) for aval in avals]

    takes_xla = reason or any(aval.size == 0 for aval in ctx.avals_in)
    shardable = launch.shardable(len(ctx.avals_in), len(ctx.avals_out))
    meshes = [aval.sharding.mesh for aval in ctx.avals_in if aval.sharding.mesh.explicit_axes]
    if meshes and not takes_xla:
        with jax.sharding.use_abstract_mesh(meshes[0]):
            return mlir.lower_fun(shardable.on_explicit_mesh)(ctx, *values)

    ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
    with _without_mesh():
        if takes_xla:
            return mlir.lower_fun(launch.xla)(ctx, *values)
        if _partition.spans_devices(ctx):
            return mlir.lower_fun(shardable.on_automatic_mesh)(ctx, *values)
        with jax.enable_x64(False):
            return mlir.lower_fun(launch.kernels)(ctx, *values)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


_launch_p = Primitive("jaxdeform_launch")
_launch_p.multiple_results = True
_launch_p.def_impl(functools.partial(xla.apply_primitive, _launch_p))
_launch_p.def_abstract_eval(_abstract_eval)
_partition.needs_devices(_launch_p)
ad.primitive_jvps[_launch_p] = _jvp
batching.fancy_primitive_batchers[_launch_p] = _vmap
for _platform in ("cuda", None):
    mlir.register_lowering(_launch_p, functools.partial(_lower, platform=_platform), _platform)
