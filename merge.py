"""Merge an adapter into its base, and write a plain model folder.

    python merge.py runs/lora/LATEST merged/
    python merge.py runs/lora/LATEST merged/ --dtype bfloat16

AutoModelForCausalLM.from_pretrained and servers such as llama.cpp then open it without peft.
"""

from pathlib import Path

from leandpo.cli import one_line_errors, parser_for


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("adapter", help="an adapter run's checkpoint folder")
    parser.add_argument("output", type=Path)
    parser.add_argument("--base", help="where the base model is now, if it has moved")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--allow-other-base", action="store_true", help="even if it is not the adapter's own")
    given = parser.parse_args()
    import torch  # only now, so that --help takes no time

    from leandpo.runtime.merging import merge

    dtype = getattr(torch, given.dtype)
    with one_line_errors():
        merge(given.adapter, given.output, given.base, dtype, given.trust_remote_code, given.allow_other_base)


if __name__ == "__main__":
    main()
