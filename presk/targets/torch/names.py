"""Python's names for a program's files, definitions and fields."""

from __future__ import annotations

import keyword
import os
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import count

from presk.frontend.program import File, Function, Module, Program
from presk.targets.torch import helpers

RESERVED = frozenset(
    {"torch", "nn", "math", "functools", "collections", "self", "super", "range", "float", "_"}
    | helpers.reserved_names()
)
"""What the printed code reads, besides the program's own names."""

MODULE_ATTRIBUTES = frozenset(
    """T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda
    double dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half ipu load_state_dict modules mtia named_buffers named_children named_modules
    named_parameters parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook requires_grad_
    set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad smart_apply""".split()  # noqa: SIM905
)
"""The public ones of `nn.Module`, and one that transformers adds. See `_attribute` for others."""

_PYTHONS = RESERVED | MODULE_ATTRIBUTES

_TAKEN_STEMS = frozenset(
    """train serve export pskd conformance test_conformance conftest sitecustomize usercustomize
    torch functorch torchgen numpy sympy mpmath networkx jinja2 markupsafe fsspec filelock
    typing_extensions packaging setuptools tqdm yaml onnx onnxruntime onnxscript onnx_ir ml_dtypes
    google pytest pluggy iniconfig pygments py triton optree opt_einsum dill einops scipy pandas
    psutil transformers safetensors""".split()  # noqa: SIM905
)
"""A script's folder comes first on Python's path, so a file of such a name would hide a module."""


def identifier(text: str) -> str:
    """Python compares names in NFKC, and gives two leading underscores a meaning."""
    letters = unicodedata.normalize("NFKC", text)
    name = "".join(c if f"_{c}".isidentifier() else "_" for c in letters)
    name = name if name.isidentifier() else f"_{name}"
    return f"v{name}" if name.startswith("__") else name


class Namespace:
    def __init__(self, *taken: Iterable[str]) -> None:
        self.taken = {name for names in taken for name in names}
        self._numbers: dict[str, count[int]] = {}

    def claim(self, wanted: str) -> str:
        """`wanted` as nearly as possible: then with an underscore, then with a number."""
        name = base = identifier(wanted)
        if keyword.iskeyword(name) or (name in self.taken and name in _PYTHONS):
            name = base.strip("_") + "_" if base.strip("_") else "v"
        while name in self.taken or keyword.iskeyword(name):
            name = f"{base.rstrip('_') or 'v'}_{next(self._numbers.setdefault(base, count(2)))}"
        self.taken.add(name)
        return name

    def claim_all(self, wanted: Iterable[str]) -> dict[str, str]:
        """Those that Python can keep as they are come first, so that no other takes their name."""
        names = list(dict.fromkeys(wanted))
        order = sorted(names, key=lambda name: not self._is_free(name))
        claimed = {name: self.claim(name) for name in order}
        return {name: claimed[name] for name in names}

    def _is_free(self, name: str) -> bool:
        return name == identifier(name) and name not in self.taken and not keyword.iskeyword(name)


def _attribute(name: str) -> str:
    return f"v{name}" if name.startswith("_") and not name[1:].isdigit() else name


class Names:
    """A global is a `Module`, a top-level `Function`, or a constant as `(file, name)`."""

    def __init__(self, program: Program, greedy: Function | None = None) -> None:
        self.stems = _stems(program)
        fields = [name for module in program.modules for name in (*module.params, *module.uses)]
        attributes = Namespace(MODULE_ATTRIBUTES)
        plain = attributes.claim_all(name for name in fields if name == _attribute(name))
        self.fields = plain | {
            name: attributes.claim(_attribute(name))
            for name in dict.fromkeys(fields)
            if name not in plain
        }
        """A field has one name in all modules, so that paths map to keys without their types."""
        self.spaces = {file: Namespace(RESERVED) for file in program.files}
        self.members: dict[Module, Namespace] = {}
        self.of: dict[object, str] = {}
        for file in program.files:
            self._name_globals(file)
        for module in program.modules:
            self._name_members(module)
        for variant in program.variants:
            assert variant.original is not None
            space = self.members[variant.module] if variant.module else self.spaces[variant.file]
            self.of[variant] = space.claim(self.of[variant.original])
        self.greedy = self.spaces[greedy.file].claim(f"{greedy.name}_greedy") if greedy else ""
        self._uses = Counter(name for space in self.spaces.values() for name in space.taken)
        aliases = Namespace(self._uses)
        self.aliases = {file: aliases.claim(f"{stem}_psk") for file, stem in self.stems.items()}
        self.functional = "nn.functional" if "F" in self._uses else "F"

    def _name_globals(self, file: File) -> None:
        named: list[tuple[object, str]] = [(m, name) for name, m in file.modules.items()]
        named += [(function, name) for name, function in file.functions.items()]
        named += [((file, name), name) for name in file.constants]
        first = self.spaces[file].claim_all(name for _, name in named)
        for owner, name in named:
            self.of[owner] = first.pop(name, None) or self.spaces[file].claim(name)

    def _name_members(self, module: Module) -> None:
        fields = (self.fields[name] for name in (*module.params, *module.uses))
        space = self.members[module] = Namespace(MODULE_ATTRIBUTES, fields)
        main = module.functions.get("apply") or module.functions.get("forward")
        for name, function in module.functions.items():
            self.of[function] = "forward" if function is main else space.claim(_attribute(name))
        for name, variable in module.dims.items():
            self.of[variable] = space.claim(_attribute(name))

    def field(self, name: str) -> str:
        """The parts of a composition, `_0` and so on, keep their names."""
        return self.fields.get(name, name)

    def is_shared(self, name: str) -> bool:
        """Whether `import *` cannot be trusted to bring it."""
        return self._uses[name] > 1 or name.startswith("_")


def _stems(program: Program) -> dict[File, str]:
    """They differ in more than case, which some file systems ignore."""
    stems, taken = dict[File, str](), set[str]()
    for file in reversed(program.files):
        base = identifier(os.path.basename(file.path).removesuffix(".psk")[:60])
        if keyword.iskeyword(base) or base.casefold() in _TAKEN_STEMS | sys.stdlib_module_names:
            base += "_"
        numbered = (f"{base}_{n}" if n > 1 else base for n in count(1))
        stems[file] = next(stem for stem in numbered if stem.casefold() not in taken)
        taken.add(stems[file].casefold())
    return stems


def home_of(owner: object) -> File:
    if isinstance(owner, Module | Function):
        return owner.file
    assert isinstance(owner, tuple)
    return owner[0]
