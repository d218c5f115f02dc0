"""Every route becomes machine code for every kind of card, with no GPU: `make test-compile`."""

import pathlib
import re

import jax
import jax.numpy as jnp
import pytest

import jaxdeform as jd
from jaxdeform._mosaic import compat, grid, memory, ptx
from tests.compile.cards import CARDS, gpus, on_card
from tests.support.programs import PROGRAMS
from tests.support.routes import kernel_names


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_both_passes_compile(program, card):
    lowered = program.traced(lambda types: on_card(card, types)).lower()
    assert set(kernel_names(lowered.as_text())) == program.route_on(CARDS[card])
    assert "mosaic_gpu" in lowered.compile().as_text()


def test_every_kernel_in_the_source_is_among_them():
    source = "".join(path.read_text() for path in pathlib.Path(jd.__file__).parent.rglob("*.py"))
    bodies = set(re.findall(r"def (\w+)\(\s*(?:thread|block): Array,", source))
    launched = {
        name for name in bodies if re.search(rf"run(_blocks|_resident)?\(\s*{name},", source)
    }
    compiled = set().union(*(program.route_on(CARDS["H100"]) for program in PROGRAMS.values()))
    assert launched - {"numbered", "together"} == compiled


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
        with compat.compiling_for(gpus(card)[0]):
            return program.lower(on_card(card, x)).compile()

    compile_with("popc.b32")
    with pytest.raises(jax.errors.JaxRuntimeError):
        compile_with("pocp.b32")
    assert "Not a name of any known instruction: 'pocp'" in capfd.readouterr().err
