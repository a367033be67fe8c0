"""The values that a step stores: their sizes, their functions and their magnitudes."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping

from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import only_function
from presk.dialects.syntax import site_of
from presk.numerics.realization import parse_realization, plain_record
from presk.tune.precision.calibrate import of_another_program
from presk.tune.precision.envelope import HUGE, Envelope, Measured
from presk.tune.precision.subject import Evaluator, largest
from presk.tune.precision.values import (
    executed,
    is_stored,
    set_results,
    size,
    surfaced,
    terms_of,
)
from presk.tune.step.subject import StepSubject

_SWEEPS = (".vjp", ".bwd")


def record(default: str, key: str = "functions", formats: Mapping[str, str] | None = None) -> str:
    """A realization that differs from the named one, `default`, only in the map `key`."""
    plain = plain_record(default)
    return json.dumps(plain | ({key: dict(sorted(formats.items()))} if formats else {}))


class StoredValues:
    def __init__(self, subject: StepSubject) -> None:
        self._subject, self.elements, self.operations = subject, Counter[str](), 0
        function = only_function(subject.compilation.core)
        for op, times in executed(function.block, {}):
            count = times * size(op.result, {})
            self.operations += count * (terms_of(op, {}) if isinstance(op, ContractOp) else 1)
            if is_stored(op):
                self.elements[site_of(op)] += count
        self._state = sum(size(value, {}) for value in function.block.args)
        self.optimizer = f"{subject.job.training.optimizer}.step"

    def function_of(self, site: str) -> str:
        """A sweep is `f.vjp` if it recomputes, and else `f.bwd`."""
        name = site.rpartition("/")[0]
        is_sweep = name.endswith(".vjp") and self._subject.job.request.remat == "store"
        return name.removesuffix(".vjp") + ".bwd" if is_sweep else name

    def by_function(self) -> Counter[str]:
        found = Counter[str]()
        for site, count in self.elements.items():
            found[self.function_of(site)] += count
        return found

    def by_value(self) -> Counter[str]:
        """The optimizer's are left out, since they become θ, m and v."""
        own = (
            item for item in self.elements.items() if self.function_of(item[0]) != self.optimizer
        )
        return Counter(dict(own))

    def mixed(self, master: str, others: str) -> str:
        """The weights, the moments and the optimizer in `master`."""
        names = (name for name in self.by_function() if name != self.optimizer)
        return record(master, "functions", dict.fromkeys(names, others))

    def cost(self, realize: str) -> int:
        """The bytes of the arguments and of every stored value."""
        realization = parse_realization(realize)
        return self._state * realization.default.width + sum(
            count * (realization.named_storage(site) or realization.default).width
            for site, count in self.elements.items()
        )

    def require_own(self, envelope: Envelope) -> None:
        """Only the forward sites are compared: other compilers number the rest otherwise."""
        for site, count in self.elements.items():
            if (name := self.function_of(site)) == self.optimizer or name.endswith(_SWEEPS):
                continue
            if (seen := envelope.sites.get(site)) is None:
                raise of_another_program(f"has no site `{site}`", " --step")
            if seen.elems not in (None, count):
                sign = f"has the size {seen.elems:,} at `{site}`, not {count:,}"
                raise of_another_program(sign, " --step")

    def magnitudes(self) -> dict[str, Measured]:
        subject, module = self._subject, self._subject.compilation.core.clone()
        block = only_function(module).block
        ops = [op for op, _ in executed(block, {}) if is_stored(op)]
        sites, found = [site_of(op) for op in ops], dict[str, float]()
        set_results(block, surfaced(block, [op.result for op in ops]))
        for site, value in zip(
            sites, Evaluator(subject, module, subject.bits)(subject.arguments())
        ):
            found[site] = max(found.get(site, 0), min(largest(value.nearest), HUGE))
        return {site: Measured(top, elems=self.elements[site]) for site, top in found.items()}
