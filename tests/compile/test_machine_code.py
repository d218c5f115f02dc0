"""Every route becomes machine code for every kind of card, with no GPU: `make test-compile`."""

import pathlib
import re
import shutil
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.mosaic.gpu import core

import jaxdeform as jd
from jaxdeform._mosaic import grid, memory, ptx, shared_memory, target
from tests.compile.cards import CARDS, gpus, on_card
from tests.support.launches import launched
from tests.support.programs import EVERY_KERNEL, PROGRAMS
from tests.support.routes import kernel_names


def marked(name):
    on_t4, on_hopper = (PROGRAMS[name].route_on(CARDS[card]) for card in ("T4", "H100"))
    marks = [pytest.mark.thorough] * (name not in EVERY_KERNEL)
    return pytest.param(name, marks=marks + [pytest.mark.tensor_cores] * (on_t4 != on_hopper))


@pytest.mark.parametrize("name", list(map(marked, PROGRAMS)))
def test_both_passes_compile(name, card):
    lowered = PROGRAMS[name].lowered(lambda types: on_card(card, types))
    assert set(kernel_names(lowered.as_text())) == PROGRAMS[name].route_on(CARDS[card])
    assert "mosaic_gpu" in lowered.compile().as_text()


def test_every_kernel_in_the_source_is_among_them():
    source = "".join(path.read_text() for path in pathlib.Path(jd.__file__).parent.rglob("*.py"))
    bodies = set(re.findall(r"def (\w+)\(\s*(?:thread|block|number): Array,", source))
    kernels = {
        name for name in bodies if re.search(rf"run(_blocks|_resident|_warps)?\(\s*{name},", source)
    }
    programs = map(PROGRAMS.get, EVERY_KERNEL)
    compiled = set().union(*(program.route_on(CARDS["H100"]) for program in programs))
    assert kernels - {"numbered", "together", "take_turns"} == compiled


def test_a_misspelt_instruction_fails(card, capfd):
    def compile_with(instruction):
        def body(thread, x, out):
            def emit(register):
                code = f"{instruction} $0, $1;"
                operands = ptx.elements(register)
                return ptx.to_register(ptx.asm(code, results=[ptx.integer(32)], operands=operands))

            memory.store(out, thread, ptx.per_thread(emit, [memory.load(x, thread)], jnp.int32))

        x = jax.ShapeDtypeStruct((128,), jnp.int32)
        program = jax.jit(lambda y: grid.run(body, (y,), x, threads=128))
        with target.building_for(gpus(card)[0], CARDS[card].capability):
            return program.lower(on_card(card, x)).compile()

    compile_with("popc.b32")
    with pytest.raises(jax.errors.JaxRuntimeError):
        compile_with("pocp.b32")
    assert "Not a name of any known instruction: 'pocp'" in capfd.readouterr().err


def test_a_kernel_that_is_too_large_for_the_card_fails(card):
    def lower(count):
        def body(thread, out, scratch):
            memory.store(out, thread, shared_memory.load(scratch, thread, thread >= 0))

        out, scratch = (
            jax.ShapeDtypeStruct((128,), jnp.int32),
            shared_memory.array(count, jnp.int32),
        )
        program = jax.jit(lambda x: x + grid.run(body, (), out, threads=128, scratch=[scratch]))
        with target.building_for(gpus(card)[0], CARDS[card].capability):
            return program.lower(on_card(card, out))

    lower(CARDS[card].shared_memory // 4).compile()
    with pytest.raises(ValueError, match="exceeds available shared memory"):
        lower(CARDS[card].shared_memory // 4 + 1)


@pytest.mark.thorough
@pytest.mark.tensor_cores
@pytest.mark.parametrize("name", ["conv", "conv-edvr", "attention"])
def test_a_route_states_what_mosaic_allocates(name, card, monkeypatch):
    def counted(buffers, count=core._smem_tree_size):
        sizes.append(count(buffers))
        return sizes[-1]

    program, sizes = PROGRAMS[name], []
    kernels = launched(lambda arrays: program.op(**arrays), program.types, CARDS[card])
    monkeypatch.setattr(core, "_smem_tree_size", counted)
    program.lowered(lambda types: on_card(card, types))
    assert max(sizes) > 0 and set(sizes) == {shared_memory.size(k.scratch) for k in kernels}


def test_the_assembler_is_the_one_that_was_installed_for_this():
    """Another on the machine could hide that CUDA 12's refuses something."""
    assert pathlib.Path(shutil.which("ptxas")).is_relative_to(sys.prefix)
