"""Takes a Core module through the back end, verifying after every pass."""

from core_cases import context

from presk.driver.options import Options
from presk.driver.pipelines import stage_passes
from presk.runtime.executable import Executable
from presk.targets.llvm import compile_artifact


def lowered(module, stages=("core", "realize", "kernel"), **options):
    module = module.clone()
    for stage in stages:
        for step in stage_passes(stage, Options(**options)):
            step.apply(context(), module)
            module.verify()
    return module


def executable(module, threads=2, **options):
    return Executable(compile_artifact(lowered(module, **options)), threads)
