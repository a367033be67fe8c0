"""Sections 7 to 11 of an explanation: from fusion to measurements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from presk.reports.document import Block, Section, attach, prose, section, table
from presk.reports.words import duration, number, scaled, share
from presk.reports.writer import COMPILED, Writer
from presk.support.wording import counted
from presk.tune.machine.planner import Priced


class MachineSections(Writer):
    def _fusion(self) -> Section:
        rows = (
            (
                x.group.key,
                f"{x.op.kind.data}: {x.group.facts['nests']}",
                x.group.facts["call"],
                x.runs,
                x.runs * (len(x.nests) - 1),
                link.details["stop"] if link else "",
            )
            for x in self.launched
            for link in [self.elements.links.get(x.group.id)]
        )
        blocks = list(
            self.tabled(
                "groups.tsv", "Group|Members|Call|Runs>|Launches saved>|Why it ends", rows, "groups"
            )
        )
        report = "\n".join(map(str, self.trace.candidates))
        blocks += (
            self.listed("fusion.txt", report, "what each rule found, and its outcome")
            if report
            else [prose("No rule found anything to fuse.")]
        )
        return section(
            "7",
            "Fusion",
            "The nests that run together, tile by tile.",
            blocks,
            [self.command("dump", COMPILED, "--stage", "realize")],
        )

    def _plan(self) -> Section:
        def priced(others: Sequence[Priced]) -> str:
            return "; ".join(f"{x.layout}: {duration(x.seconds * 1e6)}" for x in others)

        rows = (
            (
                *(x.site, str(x.layout), duration(x.microseconds)),
                ", ".join(f"{name} {duration(term)}" for name, term in x.terms.items()),
                priced(x.others[:2]),
                priced([other for other in x.others if other.layout.split][:1]),
            )
            for x in self.explained.choices
        )
        profile = self.explained.request.profile
        threads = counted(profile.workers, "thread")
        rates = f"{scaled(profile.pi, 'FLOP/s')} and {scaled(profile.beta, 'B/s')}"
        blocks = [
            prose(
                f"The chip is {self._chip}. Times are the planner's estimates, for {rates} on"
                f" {threads}. --measure gives this machine's."
            )
        ]
        header = "Site|Layout|Time>|Terms|Runners-up|Best split"
        blocks += self.tabled("layouts.tsv", header, rows, "layouts")
        reasons = (
            f"{x.key} {x.facts['site']}: {x.facts['order']}: {x.facts['why']}"
            for x in self.elements.of("layout")
        )
        blocks += self.listed(
            "plan-reasons.txt", "\n".join(reasons), "why each nest has its layout", False
        )
        return section(
            "8",
            "Machine and plan",
            "How each nest's loops run. No layout changes a bit.",
            blocks,
            [self.command("dump", COMPILED, "--stage", "realize")],
        )

    def _kernels(self) -> Section:
        kernels, texts = self.elements.of("kernel"), []
        for kernel in kernels:
            nests = self.elements.links[kernel.id].parents
            sites = dict.fromkeys(self.elements[nest].facts["site"] for nest in nests)
            texts.append(f"// {kernel.key}: {', '.join(sites)}\n{kernel.facts['text']}\n")
        rows = (
            (
                x.launch.key,
                x.kernel.label,
                x.kernel.facts["dtype"],
                x.runs,
                ", ".join(dict.fromkeys(n.facts["site"] for n in x.nests)),
                x.launch.facts["live_bytes"],
            )
            for x in self.launched
        )
        blocks = [
            prose(f"There are {len(self.launched)} launches of {len(kernels)} distinct kernels.")
        ]
        blocks += self.tabled(
            "launches.tsv", "Launch|Kernel|Computes in|Runs>|Sites|Live bytes>", rows, "launches"
        )
        blocks += self.listed("kernels.txt", "\n".join(texts), "each kernel, under its sites")
        return section(
            "9",
            "Kernels",
            "Loops, loads, stores and vector arithmetic.",
            blocks,
            [self.command("dump", COMPILED, "--stage", "kernel")],
        )

    def _targets(self) -> Section:
        explained, blocks, commands = self.explained, list[Block](), list[str]()
        for target in explained.request.targets:
            if target == "native":
                own = f"machine code for {self._chip}, which explain.json and the page list"
                blocks.append(prose(f"native: {explained.not_native or own}."))
                if not explained.not_native:
                    commands.append(self.command("dump", COMPILED, "--stage", "llvm"))
            else:
                blocks.append(
                    attach(f"artifacts/{target}/", f"what presk export --target {target} writes")
                )
                flags = (
                    f"{COMPILED} --seed --threads"
                    if target == "c"
                    else "--dim --const --weights --seed --remat"
                )
                commands.append(self.command("export", flags, "--target", target, "-o", target))
        blocks.append(
            attach(
                "artifacts/SHA256SUMS",
                "the realization and the other artifacts, each with its hash",
            )
        )
        return section("10", "Targets", "What runs the kernels.", blocks, commands)

    def _measurements(self) -> Iterator[Section]:
        if (timing := self.explained.timing) is None:
            return
        gap, inside = self.explained.errors.gap, sum(timing.launches)
        figures = [
            (sampled.name, number(sampled.measured) or "not measured")
            if (sampled := self.explained.errors.sampled)
            else ("gap to the reference", number(gap.size) if gap else "not measured"),
            ("a call: the median of 21, after 3", duration(timing.call)),
            (
                "the fastest and the slowest",
                f"{duration(timing.fastest)}, {duration(timing.slowest)}",
            ),
            ("outside the kernels", duration(max(timing.call - inside, 0))),
            *((name, duration(spent)) for name, spent in timing.phases.items()),
            ("threads", timing.threads),
            ("load average", f"{timing.load:.2f}"),
        ]
        rows = (
            (
                x.launch.key,
                x.kernel.label,
                x.group.facts["call"],
                duration(spent),
                share(spent, inside),
                duration(x.microseconds),
                f"{spent / (x.microseconds or 1):.2f}",
            )
            for x, spent in sorted(zip(self.launched, timing.launches), key=lambda pair: -pair[1])
        )
        blocks = [table("Figure|Value", figures)]
        blocks += self.tabled(
            "times.tsv", "Launch|Kernel|Call|Measured>|Share>|Predicted>|Ratio>", rows, "launches"
        )
        yield section("11", "Measurements", "On this machine, as it was loaded then.", blocks)
