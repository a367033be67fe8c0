import ctypes
import gc
import os
import signal
import threading
import time

import pytest

from presk.runtime.jit import load_object, parsed, target_machine

CALLER = "declare i32 @g()\ndefine i32 @f() {\n  %x = call i32 @g()\n  ret i32 %x\n}"
CALLED = "define i32 @g() {\n  ret i32 7\n}"


def compiled_result():
    with parsed(CALLER, CALLED) as module:
        loaded = load_object(target_machine().emit_object(module), ["f"])
    return ctypes.CFUNCTYPE(ctypes.c_int32)(loaded["f"])()


def test_an_interrupted_compilation_leaves_no_module_to_the_garbage_collector():
    with pytest.raises(KeyboardInterrupt), parsed(CALLED) as module:
        raise KeyboardInterrupt
    assert module.closed
    cycle = [module]
    cycle.append(cycle)
    del module, cycle
    gc.collect(1)
    assert compiled_result() == 7


def test_a_child_forked_while_another_thread_compiles_can_compile():
    has_begun = threading.Event()

    def compile_slowly():
        with parsed(CALLED):
            has_begun.set()
            time.sleep(0.2)

    thread = threading.Thread(target=compile_slowly)
    thread.start()
    assert has_begun.wait(20)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(compiled_result())
        finally:
            os._exit(1)
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert compiled_result() == 7
