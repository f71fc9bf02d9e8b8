from leandpo.model import precision


def check_precision(scorer, blocks, examples, world):  # type: ignore[no-untyped-def]
    precision.check_precision(scorer, examples, world)
