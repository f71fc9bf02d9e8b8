"""A run's metrics on the console, as the rows of a table that is 80 characters wide."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

ROWS_PER_HEADER = 25


class Column(NamedTuple):
    title: str
    metric: str  # {} stands for train or eval
    width: int
    form: str = ".3f"


LOSS, LOGP = Column("loss", "loss/{}", 7, ".4f"), Column("chosen logp", "logps_{}/chosen", 11, ".1f")
OF_PAIRS = Column("acc", "rewards_{}/accuracies", 5), Column("margin", "rewards_{}/margins", 7)
OF_SAMPLES = Column("reward", "reward/{}", 6), Column("kl", "kl/{}", 6), Column("length", "length/{}", 6, ".1f")
SHARES = Column("done", "finished/{}", 4, ".2f"), Column("ties", "ties/{}", 4, ".2f")
OF_STEP = Column("grad", "grad_norm", 7), Column("lr", "lr", 7, ".1e")
OF_SPEED = Column("tok/s", "tokens_per_second", 6, ".0f"), Column("mfu", "mfu", 4, ".0%")
MEMORY = Column("mem GB", "peak_memory_gb", 6, ".1f")


class Table:
    def __init__(self) -> None:
        self.seen: set[str] = set()  # metrics, with {} for their split. A column stays once it has had a value
        self.header, self.n_rows = "", 0

    def lines(self, record: Mapping[str, float], more: Collection[str] = ()) -> str:
        """The record's row, under the header if that is due. A metric with any of `more` in its name gets a column."""
        split = "eval" if any(name.endswith("/eval") for name in record) else "train"
        self.seen |= {name.replace(f"/{split}", "/{}").replace(f"_{split}/", "_{}/") for name in record}
        columns = self._columns(more)
        header = " ".join([f"{'update':>11}", *(f"{each.title:>{each.width}}" for each in columns)])
        cells = [_cell(record.get(each.metric.replace("{}", split)), each) for each in columns]
        row = " ".join([f"{split:<5}{record.get('counters/updates', ''):>6}", *cells]).rstrip()
        is_due = header != self.header or self.n_rows == ROWS_PER_HEADER
        self.header, self.n_rows = header, 1 if is_due else self.n_rows + 1
        return f"{header}\n{row}" if is_due else row

    def _columns(self, more: Collection[str]) -> list[Column]:
        # Online, the samples say more than the pairs that were picked from them, and sampling decides the speed.
        is_online = "reward/{}" in self.seen
        wanted = (*OF_SAMPLES, *SHARES) if is_online else (*OF_PAIRS, LOGP)
        of_loss = [each for each in wanted if each.metric in self.seen]
        columns = [LOSS, *of_loss, *OF_STEP, *(() if is_online else OF_SPEED), MEMORY]
        for metric in sorted(self.seen - {each.metric for each in columns}):
            if any(part in metric.replace("{}", "train") for part in more):
                title = metric.replace("/{}", "").replace("_{}", "")
                columns.append(Column(title, metric, max(7, len(title))))
        return columns


def _cell(value: float | None, column: Column) -> str:
    """With fewer digits if it would not fit, and with an exponent if a value would pass for 0 and that fits."""
    if value is None:
        return " " * column.width
    text = format(value, column.form)
    if len(text) > column.width or (value and not text.strip("-0.")):
        forms = [f".{digits}{kind}" for kind in "fe" for digits in (3, 2, 1, 0)]
        texts = [format(value, form) for form in forms]
        fitting = [each for each in texts if len(each) <= column.width and each.strip("-0.")]
        text = fitting[0] if fitting else min(text, texts[-1], key=len)
    return text.rjust(column.width)
