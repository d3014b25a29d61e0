"""What a run says about its data before it trains."""


class Notes:
    """Counts each remark, and remembers where it first applied.

    Examples:
        >>> notes = Notes()
        >>> notes.add("Cut", "line 3"), notes.add("Cut", "line 8")
        (None, None)
        >>> notes.lines()
        ['Cut: 2, the first at line 3']
    """

    def __init__(self) -> None:
        self._found: dict[str, tuple[int, str]] = {}

    def add(self, remark: str, place: str) -> None:
        count, first = self._found.get(remark, (0, place))
        self._found[remark] = count + 1, first

    def lines(self) -> list[str]:
        return [
            f"{remark}: {count:,}, the first at {first}"
            for remark, (count, first) in self._found.items()
        ]
