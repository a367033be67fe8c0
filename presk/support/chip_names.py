"""What a chip's name says, for those that must not import the chips to know."""


def is_engine(chip: str | None) -> bool:
    return chip is not None and chip.partition(":")[0] == "engine"
