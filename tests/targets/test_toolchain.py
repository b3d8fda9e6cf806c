"""LLVM's objects are freed safely."""

from processes import run_script

SCRIPT = """
from gridwork.targets.llvm import toolchain

machine = toolchain.machine(toolchain.binding().get_process_triple(), "", "")
module = toolchain.optimise("define i32 @f() { ret i32 1 }", machine, 1)
module._context.close()
module.close()
print("alive")
"""


def test_a_context_may_be_freed_before_its_module(tmp_path):
    """The collector frees them in any order if a traceback holds both, as after Ctrl-C."""
    assert "alive" in run_script(tmp_path, SCRIPT, MALLOC_PERTURB_="165").stdout
